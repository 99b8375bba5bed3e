"""Signals, orphans and the terminal."""

import fcntl
import os
import pty
import select
import signal
import termios

import pytest

from tests.lab import scripts
from tests.lab.processes import is_gone, until

both_ways = pytest.mark.parametrize("mode", [[], ["--warm"]], ids=["cold", "warm"])
WITH_CHILD = """
import subprocess
subprocess.Popen(["sleep", "600"])
say("up"); time.sleep(600)
"""


def torchrun_of(job):
    return next(p for p in job.main.children() if any("standin.py" in " ".join(c.cmdline()) for c in p.children()))


def test_the_exit_code_is_the_workers_own(start, script):
    job = start("ptlaunch", "--nproc-per-node=3", script("sys.exit(42) if rank == 1 else time.sleep(600)"))
    job.fails(42, "worker-exit", "rank 1 ", "code 42")


@both_ways
@pytest.mark.quick
def test_sigterm_reaches_each_rank_once_and_spares_its_loader(start, script, touch, mode):
    body = """
        got = []
        signal.signal(signal.SIGTERM, lambda *_: got.append(1))
        batches = iter(torch.utils.data.DataLoader(range(10**6), num_workers=1, multiprocessing_context="fork"))
        next(batches); say("up", rank, os.getpid())
        while not got: time.sleep(0.01)
        if rank == 0: sys.exit(3)
        wait_for("quick-one-is-gone")
        for _ in range(20): next(batches)
        say("saved after", len(got), "signal")
    """
    job = start("ptlaunch", *mode, "--nproc-per-node=2", "--shutdown-timeout=100", script(body, scripts.TORCH))
    pids = dict(job.says(r"^up (\d) (\d+)", 2))
    quick = next(process for process in job.descendants() if process.pid == int(pids["0"]))
    job.signal(signal.SIGTERM)
    until(lambda: is_gone(quick))
    job.signal(signal.SIGTERM)
    job.says("waiting for rank 1 to end")
    touch("quick-one-is-gone")
    job.fails(143, "terminated", "SIGTERM")
    assert "saved after 1 signal" in job.out


@pytest.mark.parametrize("probe", [[], ["--no-probe"]])
def test_sigterm_reaches_the_script_under_a_shell_wrapper(start, script, probe):
    script('signal.signal(signal.SIGTERM, lambda *_: sys.exit(say("saved"))); say("up"); time.sleep(600)')
    job = start("ptlaunch", *probe, "--", "bash", "-c", "python job.py; echo wrapper goes on")
    job.says("^up")
    job.signal(signal.SIGTERM)
    job.fails(143, "terminated")
    assert job.out.splitlines() == ["up", "saved"]


def test_what_ignores_sigterm_is_killed(start, script):
    body = "signal.signal(signal.SIGTERM, signal.SIG_IGN)" + WITH_CHILD.replace(
        '"600"]', '"600"], start_new_session=True'
    )
    job = start("ptlaunch", "--shutdown-timeout=1", script(body))
    job.says("^up")
    processes = job.descendants()
    job.signal(signal.SIGTERM)
    job.fails(143, "terminated")
    assert all(map(is_gone, processes)) and "killing rank 0" in job.err


def test_user_signals_pass_and_an_ignored_sighup_stays_ignored(start, script, touch):
    body = """
        for number in (signal.SIGUSR1, signal.SIGUSR2) * (rank == 0):
            signal.signal(number, lambda n, _: say("got", signal.Signals(n).name))
        say("hup", signal.getsignal(signal.SIGHUP) == signal.SIG_IGN); wait_for("finish")
    """
    job = start("nohup", "ptlaunch", "--nproc-per-node=2", script(body))
    job.says("^hup True", 2)
    for number in (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        job.signal(number)
    job.says("^got SIGUSR[12]", 2)
    touch("finish")
    assert "SIGUSR1 was not passed to rank 1" in job.succeeds().err


@pytest.mark.parametrize("options", [[], ["--no-roll-call"], ["--exec"]])
def test_a_signal_ends_the_wait_for_the_master(start, options):
    job = start(
        "ptlaunch", *options, "--nnodes=2", "--node-rank=1", "--master-addr=127.0.0.1", "--master-port=9", "--", "true"
    )
    job.says(r"warning\[master-refused\]")
    job.signal(signal.SIGTERM)
    job.fails(143, "terminated")


@pytest.mark.parametrize("mode", [[], ["--warm"], ["--no-template"], ["--per-node"]], ids=str)
@pytest.mark.quick
def test_nothing_outlives_a_killed_launcher(start, script, mode):
    job = start("ptlaunch", *mode, script(WITH_CHILD))
    job.says("^up")
    processes = job.descendants()
    job.signal(signal.SIGKILL)
    until(lambda: all(map(is_gone, processes)), lambda: str(processes))
    until(lambda: not list(start.folder.glob("ptlaunch-run-*")))


def test_nothing_outlives_a_killed_torchrun(start, script):
    job = start("ptlaunch", "--nproc-per-node=2", script(WITH_CHILD))
    job.says("^up", 2)
    processes = job.descendants()
    torchrun_of(job).kill()
    job.fails(137, "worker-signal", "torchrun")
    until(lambda: all(map(is_gone, processes)))


@pytest.mark.quick
def test_orphans_are_reaped_and_earlier_children_are_spared(start, script, touch):
    script('import subprocess; say("orphan", subprocess.getoutput("true & echo $!")); wait_for("finish")')
    job = start("sh", "-c", "sleep 600 & exec ptlaunch job.py")
    (orphan,) = job.says(r"^orphan (\d+)")
    until(lambda: int(orphan) not in [process.pid for process in job.descendants()])
    sidecar = next(process for process in job.main.children() if process.name() == "sleep")
    touch("finish")
    job.succeeds()
    assert not is_gone(sidecar)
    sidecar.kill()


@pytest.mark.parametrize("options", [[], ["--tee=3"]])
def test_output_is_whole_and_in_order_when_the_job_fails(start, script, options):
    job = start("ptlaunch", *options, script("for n in range(20000): say(n)\nos.kill(os.getpid(), 9)"))
    job.fails(137, "worker-signal")
    assert [line.rpartition(":")[2] for line in job.out.splitlines()] == [str(n) for n in range(20000)]


class Terminal:
    def __init__(self, start, *argv, **env):
        self._fd, inner = pty.openpty()
        termios_size = b"\x18\0\x50\0\0\0\0\0"
        fcntl.ioctl(inner, termios.TIOCSWINSZ, termios_size)
        take = lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)  # noqa: E731
        self.job = start(*argv, stdin=inner, stdout=inner, stderr=inner, preexec_fn=take, **env)
        self._inner, self.screen = inner, ""

    def shows(self, text):
        def read():
            while select.select([self._fd], [], [], 0)[0]:
                self.screen += os.read(self._fd, 4096).decode(errors="replace")
            return text in self.screen

        until(read, lambda: self.screen)

    def type(self, keys):
        os.write(self._fd, keys.encode())


@both_ways
def test_workers_keep_the_terminal(start, script, mode):
    body = "from tqdm import tqdm\nlist(tqdm(range(3), disable=None))\nsecret = 6\nbreakpoint()"
    terminal = Terminal(start, "ptlaunch", *mode, script(body + "\npass"))
    terminal.shows("(Pdb)")
    terminal.type("p secret * 7000\nc\n")
    terminal.shows("42000")
    assert terminal.job.wait() == 0 and "3/3" in terminal.screen


@pytest.mark.quick
def test_ctrl_c_stops_cleanly_and_a_second_one_at_once(start, script):
    body = """
        try: say("up"); time.sleep(600)
        except KeyboardInterrupt: say("cleaning"); time.sleep(600)
    """
    terminal = Terminal(start, "ptlaunch", "--shutdown-timeout=1h", script(body))
    terminal.shows("up\r\n")
    terminal.type("\x03")
    terminal.shows("cleaning")
    assert terminal.job.running
    terminal.type("\x03")
    terminal.shows("ptlaunch: interrupted")
    assert terminal.job.wait() == 130 and "Traceback" not in terminal.screen


@pytest.mark.parametrize("no_color", [1, None])
def test_an_error_is_red_unless_no_color_is_set(start, no_color):
    terminal = Terminal(start, "ptlaunch", "--", "nope", NO_COLOR=no_color)
    terminal.shows("hint")
    assert "\x1b" not in terminal.screen if no_color else "\x1b[1;31merror[" in terminal.screen
