"""The workers' output arrives as it was written: a pipe's through their stand-ins, and a file's directly."""

import random
import signal
import subprocess

import psutil
import pytest

from tests.lab.processes import until

PIPED = ("bash", "-c", 'exec "$@" 2> >(exec cat >&2)', "-")


@pytest.mark.quick
def test_every_byte_arrives_and_memory_is_bounded(start, script, touch):
    body = "import random\ndice = random.Random(1)\nfor _ in range(40): sys.stderr.buffer.write(dice.randbytes(2**20))"
    job = start(*PIPED, "ptlaunch", script(f"{body}\nsys.stderr.flush(); say('written'); wait_for('finish')"))
    job.says("^written")
    stand_in = next(p for p in job.descendants() if p.cmdline()[1:3] == ["-I", "-S"])
    assert stand_in.memory_info().rss < 20 * 2**20
    touch("finish")
    assert job.wait() == 0
    dice = random.Random(1)
    written = b"".join(dice.randbytes(2**20) for _ in range(40))
    until(lambda: job.err_path.read_bytes().endswith(written))


def test_ranks_do_not_cut_each_others_lines(start, script):
    meet = "touch(f'up{rank}')\nfor other in range(world): wait_for(f'up{other}')\n"
    body = (
        meet + "for _ in range(150):\n for piece in (str(rank) * 9000, str(rank), '\\n'): os.write(2, piece.encode())"
    )
    job = start("ptlaunch", "--nproc-per-node=3", script(body), stderr=subprocess.PIPE)
    lines = [
        line for line in job.popen.communicate()[1].decode().splitlines() if not line.startswith(("ptlaunch", "[W"))
    ]
    assert sorted(lines) == [str(rank) * 9001 for rank in range(3) for _ in range(150)]


@pytest.mark.parametrize("log", ["", "| cat"], ids=["file", "pipe"])
def test_two_streams_that_share_a_log_keep_their_order(start, script, log):
    script("for n in range(2000): os.write(1 + n % 2, b'%d\\n' % n)")
    job = start("sh", "-c", f"ptlaunch job.py 2>&1 {log}")
    assert job.succeeds().out.splitlines()[-2000:] == list(map(str, range(2000)))


def test_output_flows_while_the_launcher_is_paused(start, script, touch):
    body = "say('up'); wait_for('go'); sys.stderr.write('line\\n' * 10**6 + 'a prompt: '); wait_for('finish')"
    job = start(*PIPED, "ptlaunch", script(body))
    job.says("^up")
    job.signal(signal.SIGSTOP)
    touch("go")
    job.says("^a prompt: ")
    assert job.main.status() == psutil.STATUS_STOPPED and job.err.count("line\n") == 10**6
    job.signal(signal.SIGCONT)
    touch("finish")
    job.succeeds()


def test_a_stalled_reader_holds_up_no_restart_and_loses_nothing(start, script):
    body = "sys.stderr.write('line\\n' * 20_000 * (not attempt)); say(os.getpid()); os._exit(3)"  # over a pipe's fill
    job = start(
        "ptlaunch", "--shutdown-timeout=1h", "--max-restarts=2", "--per-node", script(body), stderr=subprocess.PIPE
    )
    pid = job.says(r"^\d+", 3)[-1]
    until(lambda: not psutil.pid_exists(int(pid)))
    lines = job.popen.communicate()[1].decode().splitlines()
    assert job.wait() == 3 and lines.count("line") == 20_000 and "error[worker-exit]" in lines[-4]


def test_a_log_file_can_be_synced_and_sought(start, script):
    body = "os.fsync(1); os.fdatasync(sys.stderr); os.lseek(2, 0, os.SEEK_END); say('synced')"
    assert "synced" in start("ptlaunch", "--per-node", script(body), stderr=subprocess.STDOUT).succeeds().out


def test_long_lines_of_an_inner_launchers_ranks_stay_whole_in_a_file(start, script):
    script("touch(f'up{rank}'); wait_for(f'up{1 - rank}')\nfor _ in range(1000): say(str(rank) * 20_000)")
    job = start("ptlaunch", "--", "sh", "-c", "torchrun --nproc-per-node=2 job.py", stderr=subprocess.STDOUT)
    lines = job.succeeds().out.splitlines()
    assert lines.count("0" * 20_000) == lines.count("1" * 20_000) == 1000


@pytest.mark.parametrize(
    "hazard",
    [
        "os.set_blocking(2, False)",
        "signal.signal(signal.SIGALRM, lambda *_: None); signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)",
    ],
    ids=["made-non-blocking", "a-signal-during-a-write"],
)
@pytest.mark.quick
def test_a_log_file_loses_nothing(start, script, hazard):
    body = f"{hazard}\nfor _ in range(100): sys.stdout.write('x' * 200_000 + '\\n')\nsignal.alarm(0)"
    job = start("ptlaunch", "--per-node", script(body), stderr=subprocess.STDOUT)
    assert job.succeeds().out.splitlines().count("x" * 200_000) == 100
