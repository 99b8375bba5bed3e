"""Hangs in which nobody waits for anybody, and ranks that only look as if they hung."""

import json
import socket
import subprocess
import sys
import threading
import time

import pytest

from tests.lab import scripts
from tests.lab.processes import until
from tests.lab.scripts import GROUP, TORCH, line_of

QUICK = ("--stall-report=2", "--hang-timeout=3")
TRAINED = GROUP + "dist.barrier()\n"
LOADER = """
    class Data(torch.utils.data.Dataset):
        def __len__(self): return 100
        def __getitem__(self, index):
            if index == 3: {stuck}  # stuck
            return index
    if __name__ == "__main__":
        for batch in torch.utils.data.DataLoader(Data(), num_workers=2, multiprocessing_context="{method}"): pass
"""
LOCK = "import threading; lock = threading.Lock(); lock.acquire()\nlock.acquire()  # stuck"
HOLD_THE_GIL = "import ctypes; ctypes.PyDLL(None).pause()"


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (LOCK, "ranks 0-1 are at"),
        (f"{HOLD_THE_GIL}  # stuck", "ranks 0-1 are holding the GIL, at"),
        ("while True: time.sleep(0.01)  # stuck", "ranks 0-1 are at"),
        (LOADER.format(stuck="time.sleep(600)", method="fork"), "whose worker is at"),
    ],
    ids=["lock", "gil", "polling", "loader"],
)
@pytest.mark.quick
def test_every_rank_is_stuck(start, script, body, words):
    path = script(body, TRAINED)
    job = start("ptlaunch", "--warm", "--nproc-per-node=2", *QUICK, path)
    job.fails(203, "no-progress", f"{words} {line_of(path, '# stuck')}")
    assert "rank" not in job.report["cause"]


@pytest.mark.parametrize(("stuck", "method"), [(HOLD_THE_GIL, "fork"), ("time.sleep(600)", "spawn")])
def test_the_loader_of_one_worker_that_has_no_process_group(start, script, stuck, method):
    path = script(LOADER.format(stuck=stuck, method=method), TORCH)
    job = start("ptlaunch", "--stall-report=2", path)
    assert f"whose worker is at {line_of(path, '# stuck')} in __getitem__" in job.says(r"warning\[no-progress\].*")[0]
    stacks = start("ptlaunch", "stacks").succeeds().out
    assert f"rank 0, DataLoader worker\n  {path.parent}/{line_of(path, '# stuck')}" in stacks


def test_a_thread_keeps_one_rank_from_exiting(start, script):
    body = """
        import threading
        def upload(): threading.Event().wait()  # stuck
        if rank == 1: threading.Thread(target=upload, name="uploader").start()
        dist.destroy_process_group()
    """
    path = script(body, TRAINED)
    job = start("ptlaunch", "--warm", "--nproc-per-node=2", *QUICK, path)
    job.fails(203, "no-progress", f"cannot exit, because its thread uploader is at {line_of(path, '# stuck')}")
    assert job.report["cause"]["rank"] == 1


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (f"torch.optim.SGD([x], lr=1); {HOLD_THE_GIL}  # stuck", "holding the GIL, at {stuck}"),
        (
            "from concurrent.futures import ThreadPoolExecutor\ndef fetch(): time.sleep(600)  # stuck\n"
            "torch.optim.SGD([x], lr=1); ThreadPoolExecutor(1, 'fetcher').submit(fetch).result()",
            "while its thread fetcher_0 is at {stuck}",
        ),
        (
            "torch.optim.SGD([x], lr=1); time.sleep(2)\n"
            "torch.multiprocessing.get_context('fork').Process(target=time.sleep, args=[600]).start()  # stuck",
            "waits at its exit for a child process",
        ),
    ],
    ids=["gil", "future", "child-at-exit"],
)
def test_one_worker_that_has_no_process_group(start, script, body, words):
    path = script(body, TORCH)
    job = start("ptlaunch", "--warm", "--shutdown-timeout=1", *QUICK, path)
    job.fails(203, "no-progress", words.format(stuck=line_of(path, "# stuck")))


def test_a_wait_for_a_service_is_warned_of_and_is_not_a_stall(start, script, touch):
    body = 'wait_for("service")\nwhile not os.path.exists("finish"): sum(range(10**5)); time.sleep(0.01)'
    job = start("ptlaunch", "--stall-report=2", script(body + "\ndist.destroy_process_group()", TRAINED))
    job.says(r"warning\[no-progress\]")
    assert start("ptlaunch", "status", "--check").succeeds().out == "running\n"
    assert [f["code"] for f in json.loads(start("ptlaunch", "status", "--json").succeeds().out)["findings"]] == [
        "no-progress"
    ]
    touch("service")
    job.says("progress has resumed")
    touch("finish")
    assert job.succeeds(quietly=False).warnings == ["no-progress"]


@pytest.fixture(params=["tcp", "unix"])
def slow_server(request, start):
    """Sends 1 KiB ten times a second to its one client. Gives the line of Python that connects to it."""
    stop = threading.Event()

    def serve(server):
        with server.accept()[0] as client:
            while not stop.wait(0.1) and client.recv(1):
                client.sendall(bytes(1024))

    is_tcp = request.param == "tcp"
    family, address = (socket.AF_INET, ("127.0.0.1", 0)) if is_tcp else (socket.AF_UNIX, str(start.folder / "sidecar"))
    with socket.create_server(address, family=family) as server:
        threading.Thread(target=serve, args=[server], daemon=True).start()
        # With a time limit a socket is polled, so that only its bytes show the work.
        limit = "; server.settimeout(60)" if is_tcp else ""
        connect = f"server.connect({server.getsockname()!r})"
        yield f"import socket; server = socket.socket({family.value}); {connect}{limit}\n"
        stop.set()


# Here the seconds are the workload: each outlasts both limits.
FOR_A_WHILE = "until = time.monotonic() + 7\nwhile time.monotonic() < until: "
ALONE = {
    "computes-a-little": FOR_A_WHILE + "sum(range(2 * 10**6)); time.sleep(0.2)",
    "child-computes": "os.system('timeout 7 sh -c \"while :; do :; done\"')",
    "writes": "file = open('checkpoint', 'wb', buffering=0)\n"
    + FOR_A_WHILE
    + "file.write(bytes(1024)); time.sleep(0.1)",
    "light-steps": "model = torch.nn.Linear(4, 1)\n"
    + FOR_A_WHILE
    + "model(x).backward(); sum(range(10**5)); time.sleep(0.3)",
    "one-short-sleep": "time.sleep(7)",
}


@pytest.mark.parametrize("name", ALONE)
@pytest.mark.quick
def test_work_is_no_hang(start, script, name):
    if name == "one-short-sleep" and sys.version_info < (3, 11):
        pytest.skip("the end of a sleep cannot be read before Python 3.11")
    start("ptlaunch", *QUICK, script(ALONE[name] + "\ndist.destroy_process_group()", TRAINED)).succeeds()


def test_a_download_is_no_hang(start, script, slow_server):
    body = slow_server + FOR_A_WHILE + "server.send(b'?'); server.recv(1024)\ndist.destroy_process_group()"
    start("ptlaunch", *QUICK, script(body, TRAINED)).succeeds()


@pytest.mark.parametrize(("load", "exit_code"), [(40, 0), (0, 203)])
def test_a_busy_gpu_is_work(start, script, nvml, load, exit_code):
    path = script(FOR_A_WHILE.replace("7", "10") + "time.sleep(0.1)\ndist.destroy_process_group()", TRAINED)
    job = start("ptlaunch", *QUICK, path, FAKE_GPUS=1, FAKE_LOAD=load, **nvml)
    assert job.wait() == exit_code, repr(job)


@pytest.mark.quick
def test_a_hang_before_any_process_group(start, script):
    path = script(LOCK, TORCH)
    start("ptlaunch", *QUICK, path).fails(203, "no-progress", line_of(path, "# stuck"))


def test_a_stale_build_lock(start, script):
    """Later versions of torch take a lock that dies with its owner, so this waits on the baton itself."""
    body = """
        from torch.utils.file_baton import FileBaton
        touch("lock"); FileBaton("lock").wait()  # stuck
    """
    path = script(body, TORCH)
    start("ptlaunch", *QUICK, path).fails(203, "no-progress", line_of(path, "# stuck"))


def test_a_download_before_any_process_group_is_no_hang(start, script, slow_server):
    start(
        "ptlaunch", *QUICK, script(slow_server + FOR_A_WHILE + "server.send(b'?'); server.recv(1024)", TORCH)
    ).succeeds()


@pytest.mark.parametrize("workers", [1, 2], ids=["alone", "awaited"])
def test_a_prompt_is_no_hang(start, script, workers):
    body = """
        import threading
        if rank == 0:
            threading.Timer(12, say, ["patient"]).start()
            input("overwrite? ")
        dist.init_process_group("gloo"); dist.destroy_process_group()
    """
    limits = ("--stall-report=4", "--hang-timeout=6")
    job = start(
        "ptlaunch", "--warm", f"--nproc-per-node={workers}", *limits, script(body, TORCH), stdin=subprocess.PIPE
    )
    job.says("patient")
    job.popen.communicate(b"yes\n")
    job.succeeds()


def test_a_program_without_torch_may_stand_idle(start, script):
    start("ptlaunch", *QUICK, script(FOR_A_WHILE + "time.sleep(0.1)", scripts.PLAIN)).succeeds()


@pytest.mark.parametrize("others", ["dist.barrier()", "wait_for('continued')"], ids=["in-a-collective", "idle"])
def test_a_rank_at_a_debuggers_prompt_is_left_alone(start, script, others):
    body = f"""
        if rank == 0:
            breakpoint()
            touch("continued")
        {others}
        dist.destroy_process_group()
    """
    path = script(body, scripts.GROUP)
    job = start("ptlaunch", "--warm", "--nproc-per-node=2", *QUICK, path, stdin=subprocess.PIPE)
    job.says(r"\(Pdb\)")
    assert "in a debugger" in start("ptlaunch", "status").succeeds().out
    job.popen.communicate(b"import threading\n!threading.Event().wait(7)\ncontinue\n")
    job.succeeds()


def test_time_in_which_the_whole_node_was_frozen_is_no_hang(start, script, touch):
    """The sleep is the freeze. One rank waits for the other as it begins, and for a moment after it."""
    body = """
        dist.barrier(); say("up")
        if rank: wait_for("finish")
        dist.barrier(); dist.destroy_process_group()
    """
    job = start("ptlaunch", "--warm", "--nproc-per-node=2", "--hang-timeout=10", script(body, GROUP))
    job.says("^up", 2)
    until(lambda: "in barrier" in start("ptlaunch", "status").succeeds().out)
    processes = [job.main, *job.descendants()]
    for process in processes:
        process.suspend()
    time.sleep(10)
    for process in reversed(processes):
        process.resume()
    for _ in range(3):
        assert start("ptlaunch", "status", "--check").succeeds().out == "running\n"
    touch("finish")
    job.succeeds()
