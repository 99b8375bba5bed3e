"""Jobs that torch's own watchdog ends."""

import pytest

from tests.lab.scripts import line_of
from tests.nccl.conftest import HAS_NCCL2, JOB, PRELUDE, RECORDER_OFF

SHORT_TIME_OUT = {"TIMEOUT": 8, "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 250}
SLOW_ABORT = {"RIG_ABORT_MS": 6000}


@pytest.mark.parametrize("env", [{}, SLOW_ABORT, SLOW_ABORT | RECORDER_OFF], ids=["quick", "slow", "slow-no-recorder"])
@pytest.mark.parametrize("case", ["loader", "p2p"])
def test_the_absent_rank_is_named(launch, case, env):
    job = launch(JOB, case, **SHORT_TIME_OUT | env)
    job.fails(134, "collective-stalled", "2 of 3 ranks waited", "for rank 2", "in forever", "torch's watchdog")
    assert job.report["cause"]["rank"] == 2


def test_explain_reads_torchs_own_log_and_dumps(start, simulated, tmp_path):
    """Only a rank that hears of the time-out writes a dump, and on ProcessGroupNCCL2 the absent one does not."""
    dumps = {"TORCH_NCCL_DUMP_ON_TIMEOUT": 1, "TORCH_FR_DUMP_TEMP_FILE": tmp_path / "dumps/rank_"}
    (tmp_path / "dumps").mkdir()
    env = simulated | SHORT_TIME_OUT | dumps | {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 2000}
    job = start("torchrun", "--standalone", "--nproc-per-node=3", JOB, "loader", **env)
    assert job.wait() == 1
    of_the_log = start("ptlaunch", "explain", job.err_path).succeeds().out
    # On ProcessGroupNCCL2 the first abort may end the other waiting rank before it has logged its own time-out.
    told = ("rank 2 never entered", *["cannot tell which rank"] * HAS_NCCL2)
    assert "error[collective-stalled]" in of_the_log and any(words in of_the_log for words in told), job
    of_the_dumps = start("ptlaunch", "explain", "dumps").succeeds().out
    has_its_dump = (tmp_path / "dumps/rank_2").exists()
    assert ("in all_reduce for rank 2\n" if has_its_dump else "there is no dump of rank") in of_the_dumps


def test_a_waiting_rank_that_holds_the_gil_is_not_blamed_for_its_abort(launch):
    job = launch(JOB, "gil", **SHORT_TIME_OUT)
    job.fails(134, "collective-stalled", "for rank 2\n", "the data loader")


@pytest.mark.parametrize("env", [{}, RECORDER_OFF], ids=["recorder", "no-recorder"])
def test_nobody_is_named_if_the_network_is_down(launch, env):
    job = launch(JOB, "network_rank0_logs", **SHORT_TIME_OUT | SLOW_ABORT | env)
    job.fails(134, "collective-stalled", "the network or a GPU")
    assert "rank" not in job.report["cause"]


def test_a_rank_that_comes_between_the_time_out_and_the_abort(launch, script, touch):
    body = """
        rig.warm_up(x)
        while rig.IS_LAST and not os.path.exists("saved"): time.sleep(0.02)  # saves
        while True: dist.all_reduce(x); x.sum().item(); time.sleep(0.1)
    """
    path = script(body, PRELUDE)
    job = launch("--stall-report=3", path, TIMEOUT=8, TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC=2000)
    job.says("Watchdog caught collective operation timeout|Operation timed out after")
    touch("saved")
    job.fails(134, "collective-stalled", "for rank 2", line_of(path, "# saves"))
    assert "progress has resumed" not in job.err


def test_an_exception_over_the_rubbish_of_an_aborted_collective(launch, script):
    body = """
        rig.warm_up(x)
        if rig.IS_LAST: rig.forever()
        dist.all_reduce(x); x.sum().item()
        raise ValueError("the loss is nan")
    """
    job = launch(script(body, PRELUDE), **SHORT_TIME_OUT | SLOW_ABORT)
    job.wait()
    assert (job.report["cause"]["code"], job.report["cause"]["rank"]) == ("collective-stalled", 2), repr(job)


def test_a_crash_of_a_waiting_rank_is_its_own(launch, script, touch):
    body = """
        rig.warm_up(x)
        if rig.IS_LAST: rig.forever()
        dist.all_reduce(x)
        while not os.path.exists("crash"): time.sleep(0.02)
        rig.forever() if rank else os.abort()
    """
    job = launch("--stall-report=6", script(body, PRELUDE))
    job.says("collective-stalled")
    touch("crash")
    job.fails(134, "worker-signal", "]: rank 0")
