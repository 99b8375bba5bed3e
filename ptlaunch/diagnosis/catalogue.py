"""A page for every finding's code. `ptlaunch explain CODE` and docs/findings.md are both made from it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Page:
    code: str
    stage: str
    exit_code: str
    meaning: str
    remedy: str


def _stage(stage: str, *pages: tuple[str, str, str, str]) -> dict[str, Page]:
    """Each page is a code, its exit code or "a warning", what it means, and what to do."""
    return {code: Page(code, stage, *rest) for code, *rest in pages}


_PLAN = _stage(
    "Plan",
    (
        "bad-setting",
        "2 for an option that cannot be read; 78 for a variable, and for settings that are missing or conflict",
        (
            "A setting cannot be read, contradicts another, or is missing. ptlaunch never guesses a rank or a size. "
            "As a warning, it is a setting that was ignored or looks unintended."
        ),
        "The message names the setting and where it came from. `ptlaunch plan` shows every value with its source.",
    ),
    (
        "loopback-master",
        "78",
        (
            "Inside Kubernetes, a node other than node 0 was given a loopback address for the master, so it would wait"
            " for itself. Where a scheduler lists several hosts it is a warning, since a tunnel may lead to the master."
        ),
        (
            "Remove the override and keep the operator's address. Pods that share a machine through hostNetwork need"
            " that machine's IP address."
        ),
    ),
    (
        "too-few-gpus",
        "78, the worker's own, or a warning",
        (
            "There are more workers than visible GPUs. That is a warning, since sharing can be deliberate. "
            "It is an error when `--nproc-per-node gpu` finds none, or when a worker fails for it."
        ),
        (
            "Request GPUs for the container, check CUDA_VISIBLE_DEVICES, or lower --nproc-per-node. Time-sliced"
            " replicas count as one GPU. Before driver R570 a process sees only one MIG instance."
        ),
    ),
    (
        "torch-without-cuda",
        "a warning",
        "The node has GPUs, but the torch beside ptlaunch is a CPU-only build.",
        "Install a CUDA build. A later `pip install` in the image may have replaced the original.",
    ),
    (
        "small-shm",
        "a warning",
        "/dev/shm has the container default of 64 MB. DataLoader workers and NCCL pass data through it.",
        "Mount an emptyDir with `medium: Memory` at /dev/shm, or give docker --shm-size.",
    ),
    (
        "bad-interface",
        "78, or a warning",
        (
            "GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME names no usable interface of this node, or the other nodes cannot"
            " reach the one that NCCL will pick. It is a warning for a backend that the job may not use, as NCCL"
            " always is."
        ),
        (
            "Unset the variable: ptlaunch sets gloo's when it is needed. Interface names in a pod differ from those of"
            " its machine."
        ),
    ),
    (
        "command-not-found",
        "127; 126 if it cannot be executed",
        "The command, its script, or the interpreter in its #! line does not exist or cannot be executed.",
        "Check the spelling, the working directory, the volume mounts, the executable bit and the line endings.",
    ),
)
_FORMING = _stage(
    "Forming",
    (
        "master-unresolvable",
        "200 after --join-timeout",
        "The master's name has no address. That is normal until its pod runs, and CoreDNS remembers a miss for 30 s.",
        (
            "In Kubernetes the pod needs a headless Service that selects it, named in its `subdomain`. A readiness"
            " probe hides the name unless the Service has `publishNotReadyAddresses: true`."
        ),
    ),
    (
        "master-refused",
        "200 after --join-timeout",
        "The master's address answers, but nothing listens on the port.",
        "Read node 0's log: it may be starting, may have exited, or may use another port.",
    ),
    (
        "master-unreachable",
        "200 after --join-timeout",
        "Connections to the master get no answer, or there is no route to it.",
        "Check the address, and that no firewall, security group or NetworkPolicy drops the port.",
    ),
    (
        "not-a-lead",
        "200 after --join-timeout",
        (
            "Something accepts connections on the master port, but it is not ptlaunch: a service mesh's sidecar,"
            " another program, or plain torchrun."
        ),
        (
            "Turn sidecar injection off, choose another port, or start all nodes the same way. With --no-roll-call,"
            " ptlaunch can join plain torchrun."
        ),
    ),
    (
        "port-in-use",
        "200 after --join-timeout",
        "Node 0 cannot open the master port or the store's. It keeps trying, since an earlier job may still be ending.",
        "End the process that the finding names, or choose another port.",
    ),
    (
        "missing-nodes",
        "200 after --join-timeout",
        "Some nodes have not reported to the lead.",
        (
            "See whether they are scheduled, and read their logs. An Indexed Job needs `parallelism` equal to"
            " `completions`, and a StatefulSet needs `podManagementPolicy: Parallel`."
        ),
    ),
    (
        "duplicate-rank",
        "78 on the refused node",
        (
            "Two live nodes claim the same rank. The later is refused. A node that replaces a dead or ending one is not"
            " a duplicate."
        ),
        "Give each node its own rank. The usual cause is a RANK or --node-rank that is fixed in the pod template.",
    ),
    (
        "size-mismatch",
        "78 on the refused node",
        "A node and the lead disagree on the number of nodes, or on whether ranks are fixed.",
        "Give all nodes the same value. WORLD_SIZE is read as a number of nodes; PET_NNODES wins over it.",
    ),
    (
        "wrong-job",
        "78 on the refused node",
        "A node reached the lead of another job, going by --rdzv-id or the platform's name for the job.",
        "Correct the master's address. Jobs that share a machine need different ports.",
    ),
    (
        "bad-token",
        "78 on the refused node",
        "A node and the lead do not have the same PTLAUNCH_TOKEN, or only one of them has one.",
        "Give every node the same value, from one Secret.",
    ),
    (
        "peer-unreachable",
        "200 after --join-timeout, or the worker's own",
        (
            "One node cannot connect to another on a port picked at run time, as torch's store, gloo and NCCL will"
            " have to. Or NCCL has found no route to a peer."
        ),
        (
            "Allow all TCP between the nodes, in both directions and without NAT. If the workers use another network,"
            " name it in NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME, or pass --no-network-check."
        ),
    ),
    (
        "mtu-black-hole",
        "200 after --join-timeout",
        (
            "A few bytes pass between two nodes, but full-size packets vanish. The job would connect, and hang at its"
            " first real tensor."
        ),
        "Lower the interfaces' MTU to what the network carries, or let ICMP's `packet too big` through.",
    ),
    (
        "version-skew",
        "a warning; 78 for releases that cannot share a job",
        "A node differs from the rest in torch, Python, ptlaunch, GPU driver or number of GPUs.",
        "If that is not meant, pin the image by digest, and look at the named node's driver and GPUs.",
    ),
)
_RUNNING = _stage(
    "Running",
    (
        "worker-exception",
        "the worker's own",
        "A Python exception ended a worker. Errors that only say that a peer went away are never chosen over it.",
        "The whole traceback is in the log of the named host.",
    ),
    (
        "worker-exit",
        "the worker's own",
        (
            "A worker, or torchrun, exited with a code other than 0, and no uncaught exception was seen. A script that"
            " catches one and calls sys.exit, as Hydra does, ends like this. A usage error of argparse or click is not"
            " retried, unless the log is a terminal."
        ),
        "The evidence has what it printed last. With --no-probe, every exception ends like this.",
    ),
    (
        "worker-signal",
        "128 + the signal",
        (
            "A signal that ptlaunch did not send killed a worker, or torchrun. After a crash, the evidence has the"
            " Python stack, and the reason that native code printed."
        ),
        (
            "SIGSEGV and SIGABRT come from native code: check that extensions were built for this torch. SIGKILL comes"
            " from another process."
        ),
    ),
    (
        "out-of-memory",
        "137 for the kernel's kill, else the worker's own",
        (
            "The kernel killed a process for host memory, as the cgroup's counter shows, or an allocation failed on the"
            " GPU or the host. The message says which."
        ),
        (
            "For the host, raise the limit or use fewer loader workers; a memory-backed /dev/shm counts toward the"
            " limit. For the GPU, shrink the batch or the model."
        ),
    ),
    (
        "low-memory",
        "a warning",
        (
            "A node uses over 90% of its memory limit, not counting cached files. Under cgroup v2, Kubernetes kills the"
            " whole container at the limit, launcher included, and the others can then only report `node-lost`."
        ),
        "Raise the limit or use fewer loader workers. A memory-backed /dev/shm counts toward the limit.",
    ),
    (
        "disk-full",
        "the worker's own",
        "A write failed for lack of space or quota. torch.save reports that as `unexpected pos`.",
        "Free some space where the script writes. A checkpoint that was being written is incomplete.",
    ),
    (
        "collective-mismatch",
        "the worker's own",
        "Ranks gave one collective tensors of unlike sizes. The rank that notices need not be the odd one.",
        "Look for a short last batch or a branch on the rank. TORCH_DISTRIBUTED_DEBUG=DETAIL prints each rank's shape.",
    ),
    (
        "shm-exhausted",
        "the worker's own",
        "/dev/shm filled up, usually with DataLoader batches.",
        "Mount a larger one, or lower num_workers and prefetch_factor.",
    ),
    (
        "nested-launcher",
        "78",
        (
            "The command ran once per worker, and then every worker began a launcher, or spawned ranks, of its own."
            " The text of the command did not show that, or it also reads LOCAL_RANK."
        ),
        (
            "Add --per-node. If each worker is meant to start them, add --per-worker. Where the scheduler starts one"
            " task per worker, start one per node."
        ),
    ),
    (
        "lone-rank",
        "78",
        (
            "The command ran once per node, since its text has a launcher. It began none, and set out to be the only"
            " rank on its node, or failed for want of a rank."
        ),
        "Add --per-worker. If one process on each node is meant, add --per-node.",
    ),
    (
        "not-distributed",
        "a warning",
        (
            "A job of several ranks that used torch has succeeded, but they were never in one world of its size: they"
            " joined none, or the script fixed its own, so the same work was probably done several times."
        ),
        (
            "Let the script take its rank, size and address from the environment. On CPUs, Accelerate needs cpu=True"
            " and Trainer use_cpu=True. If the ranks are meant to work apart, nothing is wrong."
        ),
    ),
    (
        "command-skew",
        "a warning",
        (
            "A node's script or arguments differ from the lead's, in more than its own rank, its host name and the"
            " master's address. The finding names the option and not its value, which may be a secret."
        ),
        "Give every node the same image and arguments.",
    ),
    (
        "swallowed-sigterm",
        "a warning",
        "The container's first process is a shell, which does not pass SIGTERM on. A deleted pod is killed unwarned.",
        "Put `exec` in front of the shell's last command, or leave the image's ENTRYPOINT in place.",
    ),
    (
        "other-python",
        "a warning",
        "The command calls `python`, and the one on the path is not ptlaunch's. It may have another torch, or none.",
        "Install ptlaunch in that environment, or name the interpreter by its full path.",
    ),
    (
        "node-lost",
        "202",
        (
            "A node's launcher is gone, or has been silent for --node-timeout while no collective completed. In an"
            " elastic job, or with restarts left, it is a warning."
        ),
        "Look at the scheduler's events for that node. With --max-restarts, the others wait for its replacement.",
    ),
    (
        "terminated",
        "128 + the signal",
        (
            "A node was told to stop. In a job of fixed size all ranks then get SIGTERM, and --shutdown-timeout to "
            "save. In an elastic job, or with --survive-eviction, it is only a warning on the other nodes."
        ),
        "The scheduler's events for the named node say why. Keep the pod's grace period above --shutdown-timeout.",
    ),
    (
        "init-stalled",
        "a warning; 203 with --hang-timeout",
        "Some ranks have waited in init_process_group for --stall-report, and nothing has moved.",
        "The finding says where the absent ranks are. Move slow work, such as downloads, after the call.",
    ),
    (
        "init-mismatch",
        "a warning; 78 if the job then fails",
        "The script gave init_process_group ranks, a world size or an address that cannot work.",
        "Call it with the backend alone. A script that spawns its own workers needs --per-node.",
    ),
    (
        "collective-stalled",
        "a warning; 203 with --hang-timeout",
        (
            "Some ranks have had a collective or a transfer unfinished for --stall-report, and nothing has moved. It is"
            " the cause when torch's own time-out or NCCL's watchdog ends the wait."
        ),
        (
            "Look at the odd rank's line. Unequal numbers of batches and rank-dependent branches are the usual reasons."
            " If no rank is absent, suspect the network or a GPU. A cycle means that ranks queue their operations in"
            " different orders."
        ),
    ),
    (
        "no-progress",
        "a warning; 203 with --hang-timeout",
        (
            "Training had begun, and for --stall-report no rank has moved, nor worked on the CPU, on I/O or on a GPU,"
            " its child processes included. No rank is seen to wait for another. `ptlaunch status --check` does not"
            " fail for it, since a job may rightly wait for a service."
        ),
        (
            "Look at the line that it names: in a data loader's worker, on a lock, in an extension that holds the GIL,"
            " or in a thread that keeps a rank from exiting. On gloo, a rank that holds the GIL as it ends may be in a"
            " deadlock of torch's: `del` the DDP model before `destroy_process_group`."
        ),
    ),
    (
        "spawn-failed",
        "201",
        (
            "A worker or torchrun could not be started for a reason that is the node's: it lacks descriptors, memory or"
            " processes, or the program's file is busy or unreadable. ptlaunch tries for 3 s, and then it costs a"
            " restart like any failure."
        ),
        "Raise the limit that the hint names, or find what uses it up.",
    ),
    (
        "unkillable-process",
        "a warning; 200 if it outlasts --join-timeout",
        (
            "A process of the job has not ended 5 s after SIGKILL, and may still hold a GPU. No attempt starts on its"
            " node until it has gone. An elastic job goes on without that node, unless it is the lead."
        ),
        "Read dmesg on that node. A hung GPU driver or network file system is usual, and may need a reboot.",
    ),
    (
        "log-unread",
        "a warning",
        (
            "The reader of the console took nothing for --shutdown-timeout (at least 10 s) after the workers had"
            " ended, or a signal ended the wait. Their last lines are lost, unless --tee has them in the log files."
        ),
        "Read the files that it names, or raise --shutdown-timeout.",
    ),
    (
        "internal-error",
        "204, or a warning",
        (
            "ptlaunch itself has a bug. In side work, such as `status` or a stall's diagnosis, it is a warning and the"
            " job goes on. Otherwise the workers get SIGTERM and --shutdown-timeout, and the report is written."
        ),
        "Report it with its evidence. Until it is mended, --exec runs the job under plain torchrun.",
    ),
    (
        "slow-node",
        "a warning",
        "In `ptlaunch doctor --job`, one node computes or transfers at under a third of the typical node's speed.",
        "Check that node's limits, its neighbours, GPU throttling and its link; or avoid it.",
    ),
)
SLOW = _stage(
    "Slow",
    (
        "straggler",
        "a warning",
        (
            "Step after step, one rank comes late to its collectives, and the others wait for it for a good part of"
            " the time. The finding has the line where it spends the extra time, and any throttling."
        ),
        "If only that rank runs the line, or it has more data, even out the work. If not, check or replace its node.",
    ),
    (
        "slow-input",
        "a warning",
        "Most ranks' DataLoaders cannot keep up, which takes a quarter of the time or more. It has the dataset's line.",
        "Raise num_workers and give the node the CPUs for them, or make that line cheaper.",
    ),
    (
        "slowdown",
        "a warning",
        "The job makes under 60% of the collectives a second that it made earlier in this attempt.",
        "Start with what the finding says has changed. `ptlaunch stacks --sample 10s` shows where the time goes now.",
    ),
)
_TRAINING = _stage(
    "Training",
    (
        "not-resumed",
        "a warning",
        (
            "An attempt began at step 0, or where the job had begun, though an earlier one had saved since. Its steps"
            " are done again, and it may overwrite that checkpoint."
        ),
        (
            "Copy the checkpoint. Have the script load it whenever it exists, with its optimizer's state, and keep it"
            " on storage that outlives a pod."
        ),
    ),
    (
        "non-finite",
        "a warning",
        (
            "With --check-numerics: a NaN or an infinity has come into the gradients or the weights. The steps that a"
            " GradScaler skips do not count."
        ),
        "Keep a checkpoint from before that step. Look at its batch, the learning rate and the precision.",
    ),
    (
        "replicas-diverged",
        "a warning",
        "With --check-numerics: weights that DDP should keep equal differ between ranks, so each trains its own model.",
        (
            "Call `model(x)`, since `model.module(x)` skips the all-reduce. Else look for code that changes weights or"
            " gradients on one rank, or for learning rates that differ."
        ),
    ),
)
_HARDWARE = _stage(
    "Hardware",
    (
        "gpu-driver",
        "201",
        (
            "The NVIDIA driver's library is there, but it fails, crashes or does not answer within --gpu-timeout, or"
            " CUDA says that the system is not ready. An unloaded driver counts only if the job asked for a GPU or was"
            " given one. ptlaunch does not fall back to the CPU by itself."
        ),
        (
            "Run nvidia-smi on the node. A version mismatch needs a reboot; an unknown error often needs a new"
            " container. To use the CPU, set CUDA_VISIBLE_DEVICES=-1."
        ),
    ),
    (
        "gpu-fault",
        "201, or a warning",
        (
            "A GPU is broken, going by a CUDA error of the hardware, the driver's own account, or an Xid. Its node is"
            " not used again. It is a warning while the job still trains, and for signs that need not harm it."
        ),
        "Take the node out of service, and read `nvidia-smi -q` and dmesg there. The GPU needs a reset or repair.",
    ),
    (
        "gpu-busy",
        "a warning",
        "Before any worker starts, over a tenth of a GPU's memory is in use, or its compute mode is in the job's way.",
        "Unless the GPU is shared on purpose (time-slicing, MPS), look for a process that an earlier job left behind.",
    ),
    (
        "cuda-mismatch",
        "78, or a warning",
        "The image and the node do not fit: the driver is too old for torch's CUDA, or there is no code for this GPU.",
        "Use another build of torch, or other nodes. A retry will not help.",
    ),
    (
        "fabric-fault",
        "201, or a warning",
        (
            "NCCL failed on InfiniBand or RoCE, and no peer's death explains it. As a warning: a port is down or slower"
            " than its peers', the container lacks /dev/infiniband, or locked memory is limited."
        ),
        "Check both ends with ibstat. The node is used again, since the fault may be the peer's or a switch's.",
    ),
    (
        "health-check",
        "201",
        "A command of --health-check failed, or outlasted --health-check-timeout. Its node is not used again.",
        "The evidence has its last lines. `ptlaunch doctor --health-check COMMAND` runs it by itself.",
    ),
)
PAGES = _PLAN | _FORMING | _RUNNING | SLOW | _TRAINING | _HARDWARE
