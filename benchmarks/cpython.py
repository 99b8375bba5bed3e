"""CPython's own tests must pass under ptlaunch wherever they pass without it. It needs Python's `test` package."""

import re
import sys

from benchmarks import harness

MODULES = ("sys", "os", "signal", "threading", "atexit", "gc", "subprocess")
COUNT_IN_THE_RANK = {}
"""Tests that count the threads or the descriptors of their own process, which has the probe's."""


def passed(module, *launcher):
    """Its tests that passed, and those that did not."""
    with harness.lab() as lab:
        job = lab.pod("solo").run(
            "sh", "-c", '"$@"; exit', "-", *launcher, "python", "-m", "test", "-v", f"test_{module}"
        )
        job.popen.wait()
        assert "== Tests result" in job.out, repr(job)
        run = set(re.findall(r"^\w+ \((test\.[\w.]+)\)", job.out, re.MULTILINE))
        failed = set(re.findall(r"^(?:FAIL|ERROR): \w+ \((test\.[\w.]+)\)", job.out, re.MULTILINE))
        return run - failed


def main(*modules):
    harness.begin()
    broken = set()
    for module in modules or MODULES:
        plain = passed(module)
        lost = plain - passed(module, "ptlaunch", "--")
        excused = {test for test in lost if test.rpartition(".")[2] in COUNT_IN_THE_RANK}
        print(f"test_{module}: {len(plain) - len(lost)} of {len(plain)}; {len(excused)} count the probe", flush=True)
        broken |= lost - excused
    sys.exit("\n".join(sorted(broken)) or 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
