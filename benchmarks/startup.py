"""Start, restart, step time and footprint, against torchrun: `python -m benchmarks.startup [REPEATS] [PART...]`."""

import os
import shutil
import subprocess
import sys
import time

from benchmarks import harness, hooks, output, probe
from benchmarks.harness import WORKER, compare, first_step

LAUNCHERS = {"torchrun": ["torchrun"], "ptlaunch": ["ptlaunch"], "ptlaunch --warm": ["ptlaunch", "--warm"]}
FT_OPTIONS = ["--ignore-missing-fault-tol-cfg", "--ft-enable-nic-monitor", "false", "--standalone"]


def solo(lab, launcher, workers, mode="ddp"):
    return lab.pod("solo").run(*launcher, f"--nproc-per-node={workers}", WORKER, mode, OMP_NUM_THREADS=1)


def node(pod, launcher, rank):
    shape = ["--nnodes=2", f"--node-rank={rank}", "--master-addr=bert-master-0", "--max-restarts=10"]
    return pod.run(*launcher, *shape, WORKER, "ddp", OMP_NUM_THREADS=1)


def start(launcher, workers):
    with harness.lab() as lab:
        job = solo(lab, launcher, workers)
        return first_step([job], time.monotonic(), workers)


def late_master(launcher):
    with harness.lab() as lab:
        master, worker = lab.job_pods(2)
        node(worker, launcher, 1)
        time.sleep(8)
        return first_step([node(master, launcher, 0)], time.monotonic(), 2)


def crash(launcher):
    with harness.lab() as lab:
        nodes = [node(pod, launcher, rank) for rank, pod in enumerate(lab.job_pods(2))]
        nodes[0].says("^first")
        (pid,) = nodes[1].says(r"^pid (\d+)")
        nodes[1].pod.exec("sh", "-c", f"kill -9 {pid}")
        return first_step(nodes, time.monotonic(), 2, limit=45)


def step_time(launcher):
    with harness.lab() as lab:
        job = solo(lab, launcher, 2, "all-reduce")
        job.says("^loop", 30)
        since = time.monotonic()
        time.sleep(5)
        return harness.all_reduce_times(job, [(since, time.monotonic())])[0]


def footprint(workers):
    print(f"\nWhile {workers} workers train")
    for name, launcher in LAUNCHERS.items():
        with harness.lab() as lab:
            job = solo(lab, launcher, workers)
            job.says("^first")
            before = sum(job.main.cpu_times()[:2])
            time.sleep(10)
            cpu = (sum(job.main.cpu_times()[:2]) - before) / 10
            total = sum(process.memory_full_info().pss for process in (job.main, *job.descendants()))
            print(
                f"  {name:20} launcher {job.main.memory_info().rss / 1e6:.0f} MB, {cpu:.1%} of a core; node"
                f" {total / 1e6:.0f} MB PSS"
            )


def wall_time(argv):
    began = time.monotonic()
    subprocess.run(argv, check=True, capture_output=True)
    return time.monotonic() - began


def main(repeats="5", *chosen):
    harness.begin()
    n, ft = int(repeats), os.environ.get("FT_LAUNCHER") or shutil.which("ft_launcher")
    starters = LAUNCHERS | ({"ft_launcher": [ft, *FT_OPTIONS]} if ft else {})
    planners = {"torchrun": ["torchrun", "--help"], "ptlaunch": ["ptlaunch", "plan"]}
    parts = {
        "plan": lambda: compare("`torchrun --help` and `ptlaunch plan`, s", wall_time, planners, n),
        "start2": lambda: compare("Start to first step, 2 workers, s", lambda words: start(words, 2), starters, n),
        "start8": lambda: compare("Start to first step, 8 workers, s", lambda words: start(words, 8), starters, n),
        "late": lambda: compare("A late master's arrival to the first step, s", late_master, LAUNCHERS, n),
        "crash": lambda: compare("Worker crash to next step, 2 nodes, s", crash, LAUNCHERS, n),
        "step": lambda: compare("One all-reduce in a tight loop, us", step_time, LAUNCHERS, n),
        "probe": probe.cost,
        "hooks": hooks.cost,
        "output": lambda: output.cost(n),
        "footprint": lambda: [footprint(workers) for workers in (2, 8)],
    }
    for name in chosen or parts:
        parts[name]()


if __name__ == "__main__":
    main(*sys.argv[1:])
