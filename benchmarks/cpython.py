"""CPython's own tests must pass under ptlaunch wherever they pass without it. It needs Python's `test` package."""

import re
import sys

from benchmarks import harness

MODULES = ("sys", "os", "signal", "threading", "atexit", "gc", "subprocess")


def passed(module, *launcher):
    """The names of its tests that did not fail."""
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
        print(f"test_{module}: {len(plain) - len(lost)} of {len(plain)}", flush=True)
        broken |= lost
    sys.exit("\n".join(sorted(broken)) or 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
