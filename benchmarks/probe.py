"""What the probe costs a tight all-reduce loop, whose stack is as deep as a framework's.

Its real cost is far below a machine's noise, so this plays the launcher and asks it many times more often than
ptlaunch does, in every other window of one job.
"""

import statistics
import time

from benchmarks import harness
from ptlaunch.probe import readings
from tests.lab import probes

EACH_SECOND = (readings.PULSE, *[readings.STACK_SAMPLE] * 3)
TIMES_AS_OFTEN = 25
WINDOW = 0.4


def window(lines, asking):
    since = time.monotonic()
    for question in EACH_SECOND * int(WINDOW * TIMES_AS_OFTEN):
        if asking:
            for line in lines:
                reading = line.ask(question)
                assert reading.get("stack_sample", reading)["counts"]
        time.sleep(1 / TIMES_AS_OFTEN / len(EACH_SECOND))
    return since, time.monotonic()


def cost(pairs=200):
    with harness.lab() as lab, probes.Launcher(lab.folder) as launcher:
        probed = ["env", *(f"{name}={value}" for name, value in launcher.variables.items()), "python"]
        argv = ["torchrun", "--nproc-per-node=2", "--no-python", *probed, harness.WORKER, "all-reduce"]
        job = lab.pod("solo").run(*argv, OMP_NUM_THREADS=1)
        lines = [launcher.accept() for _ in range(2)]
        job.says("^loop", 30)
        spans = [window(lines, asking) for _ in range(pairs) for asking in (True, False)]
        times = harness.all_reduce_times(job, spans)
    factor = pairs * WINDOW * TIMES_AS_OFTEN / sum(until - since for since, until in spans[::2])
    extra = [asked / quiet - 1 for asked, quiet in zip(times[::2], times[1::2], strict=True)]
    mean, error = statistics.mean(extra), statistics.stdev(extra) / pairs**0.5
    print(
        f"\nAsking each probe {factor:.0f} times as often slows the loop by {mean:.1%} +- {error:.1%} ({pairs} pairs)"
    )
    print(f"At ptlaunch's rate that makes {mean / factor:.2%} +- {error / factor:.2%}")
