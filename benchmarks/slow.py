"""Slow jobs and their healthy twins, at the default settings: `python -m benchmarks.slow [PART...]`.

The parts are `twins`, `noisy`, `faults`, `uneven` and `month`. Jobs run side by side. With `.venv-nccl`'s
interpreter they are on the simulator's NCCL.
"""

import random
import re
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import harness
from tests.lab import paces, pods, slow
from tests.nccl.conftest import simulator_variables

TEN_MINUTES = 600
LIMIT = 60
TWINS = ("healthy", "checkpoint", "evaluation", "warm-up", "pipeline", "pipeline-async")
IS_SIMULATED = (Path(sys.prefix) / "sim").exists()
HOG = """
import random, time
while True:
    until = time.monotonic() + random.uniform(0.2, 6)
    while time.monotonic() < until: pass
    time.sleep(random.uniform(0.2, 6))
"""


def start(lab, case):
    env = simulator_variables(lab.folder) if IS_SIMULATED else {}
    nodes = lab.job(2, "--warm", "--nproc-per-node=2", slow.JOB, case, STEP=0.2, **env)
    nodes[0].says("^second 1$")
    return nodes


def twin(lab, case):
    nodes = start(lab, case)
    time.sleep(LIMIT)
    (lab.folder / "trouble").touch()
    time.sleep(TEN_MINUTES - LIMIT)
    said = [code for node in nodes for code in node.warnings]
    print(f"{case}: {', '.join(said) or 'nothing'} in {TEN_MINUTES} s", nodes[0].err if said else "", flush=True)
    return all(node.running for node in nodes) and not said


def seconds_until(node, pattern, times):
    began = time.monotonic()
    while len(re.findall(pattern, node.err)) < times and time.monotonic() < began + 2 * LIMIT:
        time.sleep(0.2)
    return round(time.monotonic() - began)


def fault(lab, code, rounds=4):
    node, trouble, found, ended = start(lab, code)[1], lab.folder / "trouble", [], []
    for times in range(1, rounds + 1):
        time.sleep(random.uniform(30, 40))
        trouble.touch()
        found.append(seconds_until(node, rf"warning\[{code}\]", times))
        time.sleep(random.uniform(10, 20))
        trouble.unlink()
        ended.append(seconds_until(node, slow.ENDS[code], times))
    print(f"{code}: found after {found} s, and its end after {ended} s; said {node.warnings}", flush=True)
    return max(found + ended) <= LIMIT and node.warnings == [code] * rounds


def in_its_own_network(run, case):
    assert not pods.isolate()
    with harness.lab() as lab:
        return run(lab, case)


def side_by_side(run, cases):
    with ProcessPoolExecutor(len(cases)) as pool:
        return all(list(pool.map(in_its_own_network, [run] * len(cases), cases)))


def noisy():
    """Three processes take a core each and let it go, at random."""
    hogs = [subprocess.Popen([sys.executable, "-c", HOG]) for _ in range(3)]
    try:
        return side_by_side(twin, ["noisy"])
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()


def uneven():
    """Steps of 2 s that vary by 30%: thirty healthy jobs, and five in which one rank is 20% slower."""
    with harness.lab() as lab:
        (lab.folder / "trouble").touch()
        jobs, found_after = [], {}
        for number, case in enumerate(["healthy"] * 30 + ["straggler"] * 5):
            argv = ("ptlaunch", "--warm", f"--nproc-per-node={2 + 2 * (number % 2)}", slow.JOB, case)
            jobs.append(lab.pod(f"job-{number}").run(*argv, STEP=2, VARIES=0.3))
            jobs[-1].says("^second 1$")
        began = time.monotonic()
        while time.monotonic() < began + TEN_MINUTES:
            time.sleep(2)
            for job in (job for job in jobs if job not in found_after and "straggler" in job.warnings):
                found_after[job] = len(job.says(r"^second \d+$"))
        false = [job for job in jobs[:30] if job.warnings or not job.running]
        print(f"{len(false)} of 30 healthy jobs were warned of", *false)
        print(f"the slower rank was found after {[found_after.get(job) for job in jobs[30:]]} s", flush=True)
        return not false and all(job in found_after for job in jobs[30:])


def month():
    day = 24 * 360
    sizes = paces.memory_after([day, 31 * day])
    print(f"the rules hold {sizes[0]} bytes after a day of windows, and {sizes[1]} after a month")
    return sizes[1] < 1.25 * sizes[0]


def main(*names):
    harness.begin()
    parts = {
        "twins": lambda: side_by_side(twin, TWINS),
        "noisy": noisy,
        "faults": lambda: side_by_side(fault, slow.CODES),
        "uneven": uneven,
        "month": month,
    }
    missed = [name for name in names or parts if not parts[name]()]
    sys.exit(f"missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
