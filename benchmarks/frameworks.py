"""Seeded jobs give bit-identical losses under torchrun, and ptlaunch cold, warm and preloaded. Then `launchers`."""

import sys
from pathlib import Path

from benchmarks import harness, launchers, resuming_job
from tests.lab import steps

JOB = Path(__file__).with_name("framework_job.py")
PRELOADING = ("ptlaunch --warm --preload=transformers,accelerate", "ptlaunch --warm --preload=auto --max-restarts=1")


def losses(launcher, framework):
    """With `auto`, those of the attempt after one that has trained and then failed."""
    with harness.lab() as lab:
        env = {"OMP_NUM_THREADS": 1, "HF_HUB_OFFLINE": 1, "FAILS_ONCE": "1" if "auto" in launcher else ""}
        job = lab.pod("solo").run(*launcher.split(), "--nproc-per-node=2", JOB, framework, **env)
        job.succeeds(quietly="auto" not in launcher)
        assert "despite --warm" not in job.err and "bad-setting" not in job.warnings, repr(job)
        assert "not using the pre-imported template" not in job.err, repr(job)
        return sorted(job.says(r"losses of rank \d of 2: .+", 2))


def steps_and_redone_time(framework):
    with harness.lab() as lab:
        options = ("--nproc-per-node=2", "--max-restarts=1", "--shutdown-timeout=5", "--check-numerics")
        job = lab.pod("solo").run("ptlaunch", *options, resuming_job.__file__, framework, HF_HUB_OFFLINE=1)
        report = job.succeeds(quietly=False).report
        made = [(attempt["first_step"], attempt["steps"]) for attempt in report["attempts"]]
        print(f"{framework:12}first steps and steps {made}; {report['seconds_by_use']}", flush=True)
        assert made == [(0, 27), (20, 20)] and job.warnings == ["worker-signal"], repr(job)
        steps.assert_adds_up(report, redone=7 * resuming_job.STEP, useful=40 * resuming_job.STEP)


def main(*parts):
    """`losses` leaves out the launchers."""
    harness.begin()
    differing = []
    for framework in ("ddp", "trainer", "lightning", "accelerate"):
        wanted = losses("torchrun", framework)
        for launcher in ("ptlaunch", "ptlaunch --check-numerics", "ptlaunch --warm", *PRELOADING):
            same = losses(launcher, framework) == wanted
            print(
                f"{framework:12}{launcher:58}{wanted[0].count('0x')} losses a rank:"
                f" {'identical' if same else 'DIFFERENT'}",
                flush=True,
            )
            differing += [framework] * (not same)
    for framework in ("trainer", "lightning"):
        steps_and_redone_time(framework)
    if "losses" not in parts:
        launchers.main()
    sys.exit(bool(differing))


if __name__ == "__main__":
    main(*sys.argv[1:])
