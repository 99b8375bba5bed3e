"""Real NCCL, CUDA and NVML, with all ranks on one GPU. They share it in time slices, so timings mean little."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.lab import steps
from tests.lab.processes import TRAIN
from tests.lab.scripts import line_of

JOB = Path(__file__).with_name("job.py")
ASLEEP = f"{line_of(JOB, 'time.sleep(10_000)')} in forever"
LIMITS = ("--stall-report=5", "--hang-timeout=9")
RANKS = ("--nproc-per-node=3", "--shutdown-timeout=8")
STORM = 12
"""Questions, one after another."""
EXPECTED_WARNINGS = {"too-few-gpus", "gpu-busy", "small-shm"}
"""The ranks share the GPU, and so do the cases."""


@dataclass(frozen=True)
class Case:
    name: str
    check: Callable
    needs_a_gpu: bool = False
    is_alone: bool = False
    """It causes an Xid, which every launcher hears."""


def healthy(case, *options, **facts):
    def check(machine):
        job = machine.ptlaunch(*RANKS, *options, JOB, case)
        job.says("^training")
        for number in range(STORM):
            machine.ptlaunch("stacks" if number % 2 else "status", f"--pid={job.popen.pid}").succeeds()
        (machine.folder / "finish").touch()
        assert job.succeeds(quietly=False).out.count("finished") == 3 and set(job.warnings) <= EXPECTED_WARNINGS, job
        assert "despite --warm" not in job.err and "does not know the backend" not in job.err, job

    return Case(f"{case}{'-warm' * ('--warm' in options)}", check, **facts)


def faulty(case, exit_code, code, *texts, limits=LIMITS, **facts):
    def check(machine):
        job = machine.ptlaunch("--warm", *RANKS, *limits, JOB, case)
        job.fails(exit_code, code, *texts)
        assert job.report["cause"].get("rank") == 2, job

    return Case(case, check, **facts)


def stepping(name, *script, options=(), warnings=(), says="^weights", **facts):
    def check(machine):
        device = "--device=cuda" if machine.has_a_gpu else "--device=cpu"
        job = machine.ptlaunch("--warm", *RANKS, "--check-numerics", *options, steps.JOB, device, *script)
        job.succeeds(quietly=False).says(says)
        assert set(job.warnings) - EXPECTED_WARNINGS == set(warnings), job

    return Case(name, check, **facts)


def nvml_agrees_with_torch(machine):
    plan = json.loads(machine.ptlaunch("plan", "--json").succeeds(quietly=False).out)
    assert plan["nproc_per_node"] == 1 and "GPUs" in plan["sources"]["nproc_per_node"], plan
    assert not [finding for finding in plan["findings"] if finding["code"] in ("gpu-fault", "gpu-driver")], plan
    job = machine.ptlaunch(JOB, "healthy")
    job.says("^training")
    (rank,) = json.loads(machine.ptlaunch("status", "--json", f"--pid={job.popen.pid}").succeeds().out)["ranks"]
    assert rank["gpu_memory_bytes"] > 2**20, rank


def doctor_sums(machine):
    backend = "nccl" if machine.has_a_gpu else "gloo"
    assert f"on {backend}: the sum is right" in machine.ptlaunch("doctor", "--job").succeeds(quietly=False).out


def the_example_trains(machine):
    job = machine.ptlaunch("--warm", TRAIN).succeeds(quietly=False)
    assert "training finished" in job.out and ("on cuda:0" in job.out) == machine.has_a_gpu, job


RESUMING = ("--optimizer=fused", "--step=0.1", "--save-every=10", "--fault=kill", "--at=29")
RESTART = ("--max-restarts=1",)
STALL = (203, "collective-stalled")
COMPILING = ("--stall-report=25", "--hang-timeout=30")
"""Ranks that compile may come to their first step far apart."""
CASES = [
    healthy("healthy_compiled", "--check-numerics", *COMPILING, needs_a_gpu=True),
    faulty("compiled_loader", *STALL, ASLEEP, limits=COMPILING, needs_a_gpu=True),
    healthy("healthy"),
    healthy("healthy_fsdp", "--warm", *LIMITS),
    healthy("healthy_long_work", "--warm", *LIMITS),
    healthy("healthy_long_kernel", "--warm", *LIMITS, needs_a_gpu=True),
    healthy("healthy_slow_capture", "--warm", "--check-numerics", *LIMITS, needs_a_gpu=True),
    faulty("loader", *STALL, f"is in the data loader at {ASLEEP}"),
    faulty("fsdp_loader", *STALL, ASLEEP),
    faulty("barrier", *STALL, "in barrier for rank 2"),
    faulty("transfers", *STALL, ASLEEP, needs_a_gpu=True),
    faulty("graph", *STALL, "in a replayed CUDA graph for rank 2", needs_a_gpu=True),
    faulty("frozen", *STALL, "is stopped (SIGSTOP)"),
    faulty("raise", 1, "worker-exception", "ValueError"),
    faulty("kill", 137, "worker-signal", "SIGKILL"),
    faulty("oom", 1, "out-of-memory", "GPU memory", needs_a_gpu=True),
    faulty("assert", 1, "worker-exception", "device-side assert", needs_a_gpu=True, is_alone=True),
    stepping("resumed", *RESUMING, options=RESTART, warnings=["worker-signal"], says="in steps that were done again"),
    stepping("not-resumed", *RESUMING, "--resume=nothing", options=RESTART, warnings=["worker-signal", "not-resumed"]),
    stepping("early-stall", "--fault=hang", "--pause=25", warnings=["collective-stalled"]),
    stepping("evaluation", "--fault=evaluate", "--pause=18"),
    stepping("nan", "--fault=nan", "--at=9", "--step=0.1", warnings=["non-finite"], says="in step 9, on rank 2"),
    stepping("nudge", "--fault=nudge", warnings=["replicas-diverged"], says="rank 2 .* is the odd one"),
    stepping("scaler", "--style=scaler", "--optimizer=fused"),
    stepping("sharded", "--style=sharded"),
    stepping("local-sgd", "--style=local-sgd"),
    Case("nvml", nvml_agrees_with_torch, needs_a_gpu=True),
    Case("doctor", doctor_sums),
    Case("example", the_example_trains),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(outcomes, case):
    outcomes[case].result()
