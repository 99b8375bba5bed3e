"""From how a node's processes end to the verdict, with no process."""

import signal

import pytest

from ptlaunch.model.frames import Frame
from ptlaunch.model.host import MemoryState
from ptlaunch.model.readings import ChildEnd
from tests.lab.node import Node, raised

KILL, TERM, ABORT, SEGV = -signal.SIGKILL, -signal.SIGTERM, -signal.SIGABRT, -signal.SIGSEGV
BAD_BATCH = raised("ValueError", "bad batch")
LOST_PEER = raised("RuntimeError", "[gloo/transport/tcp/pair.cc:547] Connection closed by peer")
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
HYDRA = "\nSet the environment variable HYDRA_FULL_ERROR=1 for a complete stack trace.\n"
USAGE = "usage: job.py [-h] [--lr LR]\njob.py: error: argument --lr: invalid float value: 'fast'\n"


def printed(exception):
    return f'Traceback (most recent call last):\n  File "job.py", line 8, in <module>\n    f()\n{exception}\n'


ENDS = {
    "exception": (BAD_BATCH, 1, "", 1, "worker-exception", "ValueError: bad batch\n  at train.py:7 in step"),
    "hostile-text": (raised("ValueError", "a\x1b[2J\rb" * 5000), 1, "", 1, "worker-exception", r"a\x1b[2J\rb"),
    "cuda-memory": (raised("torch.OutOfMemoryError", "CUDA out of memory."), 1, "", 1, "out-of-memory", "GPU memory"),
    "raises-then-aborts": (BAD_BATCH, ABORT, "", 1, "worker-exception", "bad batch"),
    "own-excepthook": (BAD_BATCH, 1, "see run 42\n", 1, "worker-exception", "it printed: see run 42"),
    "excepthook-exits": (None, 3, "see run 42\n", 3, "worker-exit", "it printed: see run 42"),
    "kill": (None, KILL, "", 137, "worker-signal", "SIGKILL"),
    "segv": (None, SEGV, "", 139, "worker-signal", "SIGSEGV"),
    "c-assert": (None, ABORT, "k.c:7: f: Assertion `n > 0' failed.\n", 134, "worker-signal", "`n > 0'"),
    "rocm-fault": (None, ABORT, "Memory access fault by GPU node-2 on address 0x7f\n", 1, "worker-exception", "node-2"),
    "rocm-hang": (None, ABORT, "HW Exception by GPU node-4 reason :GPU Hang\n", 1, "worker-exception", "lost its GPU"),
    "exit-text": (None, 1, "no data in /mnt\n", 1, "worker-exit", "code 1\n  it printed: no data in /mnt"),
    "hostile-stderr": (None, 7, "bad \udcff\x1b]0;x\x07 end", 7, "worker-exit", r"\x1b]0;x\x07 end"),
    "caught": (None, 3, printed("KeyError: 'k'"), 3, "worker-exit", "it printed: KeyError: 'k'"),
    "hydra": (None, 1, printed("OSError: CUDA out of memory") + HYDRA, 1, "out-of-memory", "GPU memory"),
    "silent-exit": (None, 4, "", 4, "worker-exit", "code 4\n  hint"),
    "printed-gpu-fault": (None, 1, printed(ECC), 201, "gpu-fault", "uncorrectable ECC"),
    "survived-gpu-fault": (None, 1, printed(ECC) + "went on\n", 1, "worker-exit", "went on"),
    "own-gpu-fault": (raised("RuntimeError", f"rank 0 failed: {ECC}"), 1, "", 201, "gpu-fault", "ECC"),
    "passed-on-gpu-fault": (raised("RuntimeError", f"rank 5 failed: {ECC}"), 1, "", 1, "worker-exception", "ECC"),
    "usage": (None, 2, USAGE, 2, "worker-exit", "usage error: job.py: error: argument --lr"),
}


@pytest.mark.parametrize("name", ENDS)
def test_one_workers_end(name):
    error, status, stderr, exit_code, code, text = ENDS[name]
    node = Node()
    python = node.python()
    if error:
        node.says_goodbye(python, error)
    node.ends(python)
    node.exits(status, stderr=stderr)
    said = node.failed(exit_code, code, text)
    assert len(said) < 1000 and "\x1b" not in said
    assert node.failures.forbid_a_restart_here == (name == "usage" or exit_code == 201)


def test_a_childs_usage_error_is_not_the_workers():
    node = Node()
    node.exits(2, stderr=USAGE + "no storage\n")
    assert "usage error" not in node.failed(2, "worker-exit", "no storage") and not node.outcome.is_final


def test_ptlaunchs_own_lines_in_the_log_are_not_the_workers():
    node = Node()
    node.exits(3, stderr="no data\nptlaunch: warning[low-memory]: it is full\n  hint: raise the limit\n")
    assert "raise the limit" not in node.failed(3, "worker-exit", "it printed: no data")


def test_a_worker_that_succeeds_has_no_failure():
    node = Node()
    node.runs(node.python())
    node.exits(0, stderr=printed(ECC))
    assert not (node.failures or node.failures.hidden() or node.warnings) and node.workers[0].phase == "finished"


def test_only_a_new_kill_by_the_kernel_is_a_lack_of_memory():
    node = Node()
    node.exits(node.kills_for_memory())
    node.failed(137, "out-of-memory", "the memory limit is 1")


@pytest.mark.parametrize(("free", "code"), [(0, "shm-exhausted"), (2**26, "worker-signal")])
def test_a_bus_error_is_of_shared_memory_only_if_that_is_full(free, code):
    node = Node()
    node.memory = MemoryState(shm_total=2**26, shm_free=free)
    node.exits(-signal.SIGBUS)
    node.failed(135, code)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_lost_peer_is_never_the_cause(order):
    node = Node(2)
    for rank in order:
        node.runs(node.python(of=rank), BAD_BATCH if rank else LOST_PEER)
        node.exits(1, of=rank)
    node.failed(1, "worker-exception", "]: rank 1", "rank 0 failed afterwards")


@pytest.mark.parametrize(
    ("error", "status", "is_unsaved"),
    [
        (None, TERM, False),
        (None, 3, False),
        (raised("KeyboardInterrupt"), 1, False),
        (LOST_PEER, 1, False),
        (raised("OSError", "cannot save"), 1, True),
        (None, SEGV, True),
        (None, KILL, True),
    ],
)
def test_an_end_after_the_signal_to_stop_is_no_cause(error, status, is_unsaved):
    node = Node()
    python = node.python()
    node.workers[0].note_signal()
    node.runs(python, error)
    node.exits(status)
    assert not node.failures and bool(node.failures.unsaved) == is_unsaved


# Under a wrapper


@pytest.mark.parametrize(
    ("status", "exit_code", "code", "text"),
    [
        (1, 1, "worker-exception", "raised ValueError: bad batch"),
        (5, 5, "worker-exit", "code 5 after a Python program that it ran raised ValueError: bad batch"),
        (137, 137, "worker-signal", "SIGKILL"),
    ],
)
def test_the_wrappers_status_says_whether_the_exception_ended_it(status, exit_code, code, text):
    node = Node()
    node.runs(node.python(node.workers[0]), raised("ZeroDivisionError"))
    node.runs(node.python(node.workers[0]), BAD_BATCH)
    node.exits(status)
    node.failed(exit_code, code, text)


@pytest.mark.parametrize("has_trained", [True, False])
def test_a_wrapper_that_hides_an_exception_gets_a_warning_if_that_was_the_trainings(has_trained):
    node = Node()
    python = node.python(node.workers[0])
    if has_trained:
        node.trains(python, 0, 1)
    node.runs(python, BAD_BATCH)
    node.exits(0)
    assert not node.failures and len(node.failures.hidden()) == has_trained
    assert ["pipefail" in warning for warning in node.warnings] == [True] * has_trained


def test_of_a_wrappers_pythons_the_one_that_trains_is_the_rank():
    node = Node()
    monitor, trainer = node.python(node.workers[0]), node.python(node.workers[0])
    assert node.workers[0].python_pid == monitor.pid
    node.trains(trainer, 0, 1)
    node.runs(monitor, raised("ZeroDivisionError"))
    assert (node.workers[0].python_pid, node.workers[0].raised) == (trainer.pid, None)


# Ranks that the command has started


def launch(size=3):
    node = Node(size, per_node=1)
    launcher, ranks = node.torchrun(size)
    for number, python in enumerate(ranks):
        node.trains(python, number, size)
    return node, launcher, ranks


@pytest.mark.parametrize("status_of_the_others", [TERM, KILL, None])
def test_the_ranks_that_a_launcher_ends_are_not_blamed(status_of_the_others):
    node, launcher, ranks = launch()
    node.says_goodbye(ranks[2], BAD_BATCH)
    for python in ranks:
        node.ends(python, 1 if python is ranks[2] else status_of_the_others)
    node.runs(launcher, raised("ChildFailedError"))
    node.exits(1)
    assert "failed too" not in node.failed(1, "worker-exception", "]: rank 2", "bad batch")


def test_the_news_of_a_sigterm_may_come_before_that_of_its_cause():
    node, _, ranks = launch(2)
    node.ends(ranks[0], TERM)
    node.ends(ranks[1], SEGV)
    node.exits(1)
    assert "failed too" not in node.failed(139, "worker-signal", "]: rank 1")


@pytest.mark.parametrize(("is_told", "exit_code", "text"), [(True, 139, "SIGSEGV"), (False, 1, "without a word")])
def test_a_status_that_the_launcher_took_is_learnt_from_its_exception(is_told, exit_code, text):
    node, launcher, ranks = launch(2)
    node.ends(ranks[1])
    node.ends(ranks[0])
    node.says_goodbye(launcher, raised("ChildFailedError"), [ChildEnd(ranks[1].pid, SEGV)] * is_told)
    node.exits(1)
    node.failed(exit_code, "worker-signal" if is_told else "worker-exit", "]: rank 1", text)


def test_a_launch_that_the_script_tries_again_is_forgotten():
    node, launcher, ranks = launch(2)
    for python in ranks:
        node.runs(python, BAD_BATCH, 1)
    node.runs(launcher, raised("ChildFailedError"))
    launcher, ranks = node.torchrun(2)
    assert [rank.pid for rank in node.ranks.adopted] == [python.pid for python in ranks]
    for python in (*ranks, launcher):
        node.runs(python)
    node.exits(0)
    assert not (node.failures or node.failures.hidden() or node.warnings)


def test_a_script_that_outlives_a_failed_spawn_has_dealt_with_it():
    node = Node(2, per_node=1)
    script = node.python()
    child = node.python(script)
    node.trains(child, 1, 2)
    node.runs(child, BAD_BATCH, 1)
    node.runs(script)
    node.exits(0)
    assert [rank.rank for rank in node.ranks.adopted] == [1]
    assert not (node.failures or node.failures.hidden() or node.warnings)


def test_a_rank_that_closes_its_probes_socket_lives_on():
    node, _, ranks = launch(2)
    ranks[0].connected = False
    node.ranks.disconnected(node.workers[0], ranks[0])
    assert len(node.ranks.adoption.living) == 2


@pytest.mark.parametrize(
    ("options", "error", "code"),
    [
        (
            {},
            raised("ValueError", "devices", (Frame("/x/torchelastic.py", 9, "validate_settings"),)),
            "nested-launcher",
        ),
        ({"per_worker": 1}, raised("ValueError", "", (Frame("/x/torchelastic.py", 9, "validate_settings"),)), None),
        ({"per_node": 1}, raised("KeyError", "'LOCAL_RANK'"), None),
    ],
)
def test_an_exception_contradicts_a_decision_but_no_order(options, error, code):
    node = Node(2, **options)
    node.runs(node.python(), error)
    node.exits(1)
    node.failed(78 if code else 1, code or "worker-exception")
