"""Healthy workers that a probe could freeze, crash or corrupt. TEST_PYTHONS adds interpreters, separated by spaces."""

import os
import random

import pytest

from ptlaunch.probe import readings
from tests.lab import probes, scripts
from tests.lab.processes import PYTHONS, ROOT, until

every_python = pytest.mark.parametrize("python", PYTHONS)
QUESTIONS = int(os.environ.get("TEST_QUESTIONS", 1500))


@every_python
@pytest.mark.parametrize("audited", [False, True], ids=["plain", "audited"])
def test_garbage_that_holds_a_thread_local(start, script, touch, python, audited):
    """Every collection frees a threading.local, and every second allocation starts one."""
    body = f"""
        import gc, threading
        class Client:
            def __init__(self): self.local, self.itself = threading.local(), self
        def nap(): time.sleep(0.05)
        def loop():
            while not os.path.exists("finish"): nap()
        if {audited}: sys.addaudithook(lambda *_: None)
        for _ in range(4): threading.Thread(target=loop).start()
        gc.callbacks.append(lambda phase, _: phase == "start" and Client() and None); gc.set_threshold(1)
        say("up"); loop(); gc.callbacks.clear()
    """
    job = start("ptlaunch", "--", python, script(body))
    job.says("^up")
    assert start("ptlaunch", "stacks").succeeds().out.count("in loop") == 5
    touch("finish")
    job.succeeds()


@every_python
@pytest.mark.parametrize(("seed", "more"), [(1, []), (2, []), (3, ["audited"])])
@pytest.mark.quick
def test_a_soak_of_questions(start, touch, python, seed, more):
    dice = random.Random(seed)
    with probes.Launcher(start.folder) as launcher:
        worker = start(python, ROOT / "tests/lab/hostile.py", seed, *more, **launcher.variables)
        line = launcher.accept()
        for _ in range(QUESTIONS):
            question = dice.randrange(2 * readings.NCCL_ENTRIES)
            reading = line.ask(question)
            assert reading and not reading.get("only_stacks"), repr(worker)
            assert line.ask(readings.STACK_SAMPLE | readings.CLOSELY)["stack_sample"].keys() >= {"counts"}, repr(worker)
            assert question == readings.PULSE or reading["look"].keys() & {"stack", "dump"}
        until(lambda: line.ask(readings.LOOK)["look"]["has_run"] and line.ask(readings.LOOK)["look"]["has_run"])
        touch("finish")
        assert worker.succeeds().out == "finished\n" and worker.err == ""


@every_python
def test_a_script_that_closes_every_descriptor_gets_no_byte_and_loses_no_file(start, script, touch, python):
    body = """
        import resource, socket
        most = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] - 4, 1100)
        os.closerange(3, most + 4)
        sockets = [end for _ in range(most // 2 - 2) for end in socket.socketpair()]
        say("up"); wait_for("asked")
        if not os.fork(): os._exit(0 if all(os.fstat(end.fileno()) for end in sockets) else 1)
        assert os.wait()[1] == 0
        for end in sockets:
            end.setblocking(False)
            try: say("foreign bytes:", end.recv(80))
            except BlockingIOError: pass
        for end in sockets: end.close()
        raise ValueError("still named")
    """
    job = start("ptlaunch", "--", python, script(body))
    job.says("^up")
    start("ptlaunch", "stacks").succeeds()
    touch("asked")
    job.fails(1, "worker-exception", "still named")
    assert job.out == "up\n"


def test_closing_the_usual_descriptors_leaves_the_probe_working(start, script):
    start("ptlaunch", script('os.closerange(3, 256); say("up"); wait_for("finish")')).says("^up")
    assert "in wait_for" in start("ptlaunch", "stacks").succeeds().out


@every_python
def test_a_sleep_in_c_that_holds_the_gil_is_not_cut_short(start, script, python):
    path = script('import ctypes; say("up"); ctypes.PyDLL(None).pause(); say("woken")')
    job = start("ptlaunch", "--", python, path)
    job.says("^up")
    until(lambda: scripts.line_of(path, "pause") in start("ptlaunch", "stacks").succeeds().out or not job.running)
    assert job.running and job.out == "up\n"


def test_a_script_that_handles_every_signal_is_sent_none(start, script, touch):
    body = """
        import ctypes
        for number in signal.valid_signals() - {9, 19}: signal.signal(number, lambda n, _: say("signal", n))
        say("up"); wait_for("hold"); say("holding"); ctypes.PyDLL(None).read(os.open("pipe", os.O_RDWR), b" ", 1)
    """
    os.mkfifo(pipe := script(body).with_name("pipe"))
    job = start("ptlaunch", "job.py")
    job.says("^up")
    start("ptlaunch", "stacks").succeeds()
    touch("hold")
    job.says("^holding")
    until(lambda: "holding the GIL" in start("ptlaunch", "stacks").succeeds().out)
    pipe.write_text("x")
    assert job.succeeds().out == "up\nholding\n"


def test_a_fork_keeps_the_scripts_own_faulthandler(start, script):
    body = """
        import faulthandler
        faulthandler.enable()
        if not os.fork(): os._exit(say(faulthandler.is_enabled()) or 0)
        os.wait()
    """
    assert start("ptlaunch", script(body)).succeeds().out == "True\n"
