#!/bin/sh
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
# Add --gpus-per-node=8, and ptlaunch runs a worker for each. With more tasks per node, each task runs one worker.
# Submit from the repository's root: sbatch examples/train.sbatch

# Without srun this would run on the first node only. Slurm's KillWait, 30 s by default, bounds the time to save.
srun ptlaunch --shutdown-timeout 25 -- python examples/train.py "$@"
