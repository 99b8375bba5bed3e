"""What a worker says on standard error as it dies is in the verdict."""

import os
import pty
import shutil
import subprocess

import pytest

from tests.conftest import unavailable
from tests.lab import scripts

USAGE = "import argparse\nparser = argparse.ArgumentParser(); parser.add_argument('--lr', type=float); say('ran')\n"
ECC = "RuntimeError('CUDA error: uncorrectable ECC error encountered')"


@pytest.mark.parametrize(
    ("body", "exit_code", "code", "said"),
    [
        ("sys.exit('no data in /mnt')", 1, "worker-exit", "it printed: no data in /mnt"),
        ("os.write(2, b'bad \\xff\\x1b]0;x\\x07 end'); os._exit(7)", 7, "worker-exit", r"\x1b]0;x\x07 end"),
        ("import ctypes; ctypes.CDLL(None).__assert_fail(b'n > 0', b'k.c', 7, b'f')", 134, "worker-signal", "`n > 0'"),
        ("import atexit; atexit.register(os.abort); 1 / 0", 1, "worker-exception", "ZeroDivisionError"),
    ],
    ids=["exit-text", "hostile", "c-assert", "raises-then-aborts"],
)
@pytest.mark.quick
def test_the_reason_is_in_the_verdict(start, script, body, exit_code, code, said):
    start("ptlaunch", script(body)).fails(exit_code, code, said)


def test_an_uncaught_cpp_exception(start, script, tmp_path):
    if not shutil.which("c++"):
        unavailable("this needs a C++ compiler")
    source = '#include <stdexcept>\nint main() { throw std::runtime_error("bad tile size"); }'
    subprocess.run(["c++", "-x", "c++", "-o", tmp_path / "throws", "-"], input=source.encode(), check=True)
    start("ptlaunch", "--", "./throws").fails(134, "worker-signal", "\n  bad tile size\n")
    survives = script("os.system('./throws'); print('carrying on', file=sys.stderr); sys.exit(5)")
    start("ptlaunch", survives).fails(5, "worker-exit", "it printed: carrying on")


@pytest.mark.parametrize("way", [[], ["--no-probe"], ["--", "sh", "-c", 'python "$@"; exit', "-"]], ids=str)
@pytest.mark.quick
def test_a_usage_error_is_named_and_not_retried(start, script, way):
    job = start("ptlaunch", "--max-restarts=3", *way, script(USAGE + "parser.parse_args()"), "--lr=fast")
    job.fails(2, "worker-exit", "usage error", "invalid float value: 'fast'")
    assert job.out == "ran\n"


def test_another_exit_with_code_2_is_retried(start, script):
    body = "os.system('python -m json.tool --bad'); print('no storage', file=sys.stderr); sys.exit(0 if attempt else 2)"
    job = start("ptlaunch", "--max-restarts=1", script(USAGE + body))
    assert job.succeeds(quietly=False).out == "ran\nran\n"


def test_with_no_probe_a_printed_exception_is_recognised(start, script):
    start("ptlaunch", "--no-probe", script(f"raise {ECC}")).fails(201, "gpu-fault", "uncorrectable ECC")


def test_a_terminal_is_handed_over_as_it_is(start, script):
    terminal, its_end = pty.openpty()
    job = start("ptlaunch", script("say(os.isatty(2)); 1 / 0"), stderr=its_end)
    assert job.wait() == 1 and job.out == "True\n" and "ZeroDivisionError" in job.report["cause"]["message"]
    os.close(terminal)
    os.close(its_end)


def test_tensors_of_unlike_sizes_blame_no_bystander(start, script):
    body = "for step in range(5): dist.all_reduce(torch.ones(6000 if (rank, step) == (2, 2) else 3000))"
    job = start("ptlaunch", "--warm", "--nproc-per-node=3", script(body, scripts.GROUP))
    job.fails(134, "collective-mismatch", "unlike sizes", "job.py:11")
    assert job.report["cause"].get("rank") in (2, None)
