"""Start, restart, step time and footprint, against torchrun: `python -m benchmarks.startup [REPEATS] [PART...]`."""

import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import time

from benchmarks import harness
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


def loops(job, since, until):
    found = [(float(a), float(b)) for a, b in re.findall(r"^loop (\S+) (\S+)\n", job.out, re.MULTILINE)]
    return statistics.mean((b - a) / 200 * 1e6 for a, b in found if since < a and b < until)


def step_time(launcher):
    with harness.lab() as lab:
        job = solo(lab, launcher, 2, "all-reduce")
        job.says("^loop", 3)
        since = time.monotonic()
        time.sleep(5)
        return loops(job, since, time.monotonic())


def thread_seconds(pid, thread):
    with open(f"/proc/{pid}/task/{thread}/schedstat") as counters:
        return int(counters.read().split()[0]) / 1e9


def probe_cost(windows=40):
    """A stopped launcher asks the probes nothing, so one job can be compared with itself, window by window."""
    with harness.lab() as lab:
        job = solo(lab, ["ptlaunch", "--node-timeout=1h"], 2, "all-reduce")
        job.says("^loop", 3)
        worker = next(
            p
            for p in job.main.children()
            if p.cmdline()[-2:] == [str(WORKER), "all-reduce"] and "-S" not in p.cmdline()
        )
        probe = sorted(thread.id for thread in worker.threads())[1]  # the first thread after the main one
        spans, before = [], thread_seconds(worker.pid, probe)
        for window in range(2 * windows):
            job.signal(signal.SIGSTOP if window % 2 else signal.SIGCONT)
            since = time.monotonic()
            time.sleep(1)
            spans.append((since, time.monotonic()))
        share = (thread_seconds(worker.pid, probe) - before) / windows
        times = [loops(job, *span) for span in spans]
    ratios = [probed / quiet for probed, quiet in zip(times[::2], times[1::2], strict=True)]
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    print(f"\nAll-reduce time, probed against not, in {windows} pairs: {statistics.mean(ratios):.3f} +- {error:.3f}")
    print(f"The probe's thread runs for {share:.3%} of the time")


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
        "probe": probe_cost,
        "footprint": lambda: [footprint(workers) for workers in (2, 8)],
    }
    for name in chosen or parts:
        parts[name]()


if __name__ == "__main__":
    main(*sys.argv[1:])
