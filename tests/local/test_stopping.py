"""Only an exit status is a failure, and no rank is killed while it may be saving."""

import signal

import pytest

from tests.lab import scripts
from tests.lab.processes import is_gone, until

SAVES_UNTIL_TOLD = """
def save():
    with open("saved", "w", buffering=1) as file:
        while not os.path.exists("finish"): file.write("part\\n"); time.sleep(0.1)
        file.write("end\\n")
"""


def has_saved_for_seconds(tmp_path, seconds):
    until(lambda: (tmp_path / "saved").exists() and (tmp_path / "saved").read_text().count("part") > 10 * seconds)


@pytest.mark.quick
def test_a_rank_that_has_raised_finishes_its_save_and_its_peer_is_left_alone(start, script, touch, tmp_path):
    body = """
        import threading
        if rank: wait_for("finish"); say("undisturbed"); sys.exit(0)
        threading.Thread(target=save).start()
        raise ValueError("bad batch")
    """
    job = start(
        "ptlaunch", "--nproc-per-node=2", "--shutdown-timeout=1", script(body, scripts.PLAIN + SAVES_UNTIL_TOLD)
    )
    job.says("rank 0 has raised ValueError: bad batch; waiting for its threads")
    has_saved_for_seconds(tmp_path, 6)
    assert "stopping" not in job.err
    touch("finish")
    assert "incomplete" not in job.fails(1, "worker-exception", "bad batch")
    assert (tmp_path / "saved").read_text().endswith("end\n")


def test_one_that_writes_nothing_is_killed_and_the_verdict_says_so(start, script):
    path = script("import threading; threading.Thread(target=time.sleep, args=[600]).start(); 1 / 0")
    job = start("ptlaunch", "--per-node", "--shutdown-timeout=1", path)
    job.fails(1, "worker-exception", "ZeroDivisionError", "written nothing for 1 s", "may be incomplete")
    assert "killing rank 0" in job.err


@pytest.mark.quick
def test_after_a_peers_failure_a_handler_has_all_its_time(start, script, touch, tmp_path):
    body = """
        if rank: wait_for("up"); raise ValueError("bad batch")
        signal.signal(15, lambda *_: sys.exit(save())); touch("up"); time.sleep(600)
    """
    path = script(body, scripts.PLAIN + SAVES_UNTIL_TOLD)
    job = start("ptlaunch", "--nproc-per-node=2", "--shutdown-timeout=1h", path)
    has_saved_for_seconds(tmp_path, 7)
    touch("finish")
    job.fails(1, "worker-exception", "rank 1")
    assert (tmp_path / "saved").read_text().endswith("end\n") and "killing" not in job.err


def test_a_save_that_runs_out_of_time_after_a_failure_is_in_the_verdict(start, script):
    body = """
        if rank: wait_for("up"); sys.exit(3)
        signal.signal(15, lambda *_: time.sleep(600)); touch("up"); time.sleep(600)
    """
    job = start("ptlaunch", "--nproc-per-node=2", "--shutdown-timeout=1", script(body))
    job.fails(3, "worker-exit", "]: rank 1", "while stopping, rank 0", "had not ended within 1 s", "may be incomplete")


# A child keeps rank 1's sockets open, so that rank 0 goes on waiting, as it would on NCCL.
FAILS_UNNOTICED = """
dist.barrier()
if rank:
    if not os.fork(): wait_for("finish"); os._exit(0)
    wait_for("up"); os._exit(3)
"""


@pytest.mark.quick
def test_a_rank_that_stands_in_a_dead_collective_is_ended_sooner(start, script):
    body = FAILS_UNNOTICED + 'signal.signal(15, lambda *_: None); touch("up"); dist.all_reduce(x)'
    job = start("ptlaunch", "--warm", "--nproc-per-node=2", "--shutdown-timeout=1h", script(body, scripts.GROUP))
    assert "incomplete" not in job.fails(3, "worker-exit", "rank 1")
    assert "killing rank 0, since it had stood in a collective for 5 s" in job.err


def test_its_twin_that_waits_inside_its_handler_is_not(start, script):
    body = FAILS_UNNOTICED + 'signal.signal(15, lambda *_: dist.all_reduce(x)); touch("up"); time.sleep(600)'
    job = start("ptlaunch", "--warm", "--nproc-per-node=2", "--shutdown-timeout=10", script(body, scripts.GROUP))
    job.fails(3, "worker-exit", "rank 0 (node 0", "had not ended within 10 s")


def test_an_exit_that_a_rank_caught_is_no_failure(start, script, touch, tmp_path):
    script("try: sys.exit(1)\nexcept SystemExit: pass\nif rank == 0: save()", scripts.PLAIN + SAVES_UNTIL_TOLD)
    job = start("ptlaunch", "--shutdown-timeout=1", "--", "sh", "-c", "torchrun --nproc-per-node 4 job.py")
    has_saved_for_seconds(tmp_path, 6)
    touch("finish")
    job.succeeds()


def test_a_launch_that_the_script_gets_over_costs_its_other_launch_nothing(lab, script, touch, tmp_path):
    body = """
        import torch.multiprocessing as mp
        def train(_): dist.init_process_group("gloo", "tcp://127.0.0.1:23456", rank=0, world_size=1); save()
        def test(_): dist.init_process_group("gloo", "tcp://127.0.0.1:23457", rank=0, world_size=1); 1 / 0
        training = mp.start_processes(train, join=False, start_method="fork")
        try: mp.start_processes(test, start_method="fork")
        except Exception: say("skipped")
        while not training.join(): pass
    """
    job = lab.pod("solo").run("ptlaunch", "--shutdown-timeout=1", script(body, scripts.TORCH + SAVES_UNTIL_TOLD))
    job.says("^skipped")
    has_saved_for_seconds(tmp_path, 7)
    touch("finish")
    job.succeeds()


@pytest.mark.parametrize("is_paused", [False, True], ids=["seen", "taken-by-its-parent"])
def test_an_inner_launchers_rank_is_named_by_its_real_exit_code(start, script, touch, is_paused):
    script('say("up"); wait_for("go"); sys.exit(7) if rank else time.sleep(600)')
    job = start("ptlaunch", "--", "sh", "-c", "torchrun --nproc-per-node 2 job.py")
    job.says("^up", 2)
    if is_paused:
        job.main.suspend()
    touch("go")
    job.says("ChildFailedError")
    job.main.resume()
    assert job.wait() == 7 and job.report["cause"]["rank"] == 1, job


def test_a_rank_in_a_pid_namespace_is_signalled_and_its_namesake_is_not(lab, script):
    """The ids inside are used up until the rank's is that of the bystander outside."""
    body = """
        dist.init_process_group("gloo", "tcp://127.0.0.1:23456", rank=0, world_size=1)
        signal.signal(15, lambda *_: sys.exit(say("saved"))); say("up", os.getpid()); time.sleep(600)
    """
    script(body, scripts.TORCH)
    inside = "until [ $(sh -c 'echo $$') -ge $(($1 - 1)) ]; do :; done; python job.py; true"
    outside = 'sleep 600 & echo bystander $!; exec ptlaunch --per-node -- unshare -pf sh -c "$0" - $!'
    job = lab.pod("solo").run("sh", "-c", f'sh -c "sleep 600 & wait" & {outside}', inside)
    assert job.says(r"^up (\d+)") == job.says(r"^bystander (\d+)")
    bystander = next(child for child in job.main.children() if child.name() == "sleep")
    job.signal(signal.SIGTERM)
    until(lambda: "saved" in job.out or is_gone(bystander))
    assert "saved" in job.out
    job.fails(143, "terminated")


def test_a_script_that_is_killed_after_its_spawned_ranks_have_ended_may_not_have_saved(start, script):
    body = """
        import signal, time, torch.distributed as dist, torch.multiprocessing as mp
        def work(index):
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1); dist.destroy_process_group()
        if __name__ == "__main__":
            mp.spawn(work); signal.signal(signal.SIGTERM, signal.SIG_IGN); print("saving", flush=True); time.sleep(600)
    """
    job = start("ptlaunch", "--per-node", "--shutdown-timeout=1", script(body, ""))
    job.says("^saving")
    job.signal(signal.SIGTERM)
    job.fails(143, "terminated", "killed after its ranks had ended", "may be incomplete")
