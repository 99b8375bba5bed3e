"""Real processes, with their output in files and every wait on a condition."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
TRAIN = ROOT / "examples" / "train.py"
OWN_TRACEBACK = r'File ".*/ptlaunch/(?!probe/|doctor/allreduce|warm/(template|warm)_main)(\w+/)+\w+\.py'
PYTHONS = [sys.executable, *os.environ.get("TEST_PYTHONS", "").split()]
PATIENCE = int(os.environ.get("TEST_PATIENCE", 120))


def until(condition, describe=lambda: "", patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {patience} s in vain\n{describe()}"
        time.sleep(0.02)
    return result


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def environment(extra):
    """Nothing of the machine's own scheduler, GPUs or torch settings leaks in. None removes a variable."""
    kept = {
        name: value for name, value in os.environ.items() if name in ("HOME", "LD_LIBRARY_PATH") or "OPENBLAS" in name
    }
    kept["OPENBLAS_NUM_THREADS"] = 1  # its threads spin on every import of numpy
    merged = {**kept, "PATH": f"{BIN}:/usr/sbin:/usr/bin:/sbin:/bin", "CUDA_VISIBLE_DEVICES": "", **extra}
    return {name: str(value) for name, value in merged.items() if value is not None}


class Process:
    def __init__(self, argv, env, cwd, log, **options):
        self._out, self.err_path, self.report_path = (log.with_suffix(suffix) for suffix in (".out", ".err", ".json"))
        env = environment({"PTLAUNCH_REPORT": self.report_path, **env})
        with open(self._out, "wb") as out, open(self.err_path, "wb") as err:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, "start_new_session": True}
            argv = [word if isinstance(word, bytes) else str(word) for word in argv]
            self.popen = subprocess.Popen(argv, env=env, cwd=cwd, **streams | options)

    @property
    def main(self):
        return psutil.Process(self.popen.pid)

    @property
    def out(self):
        return self._out.read_text(errors="replace")

    @property
    def err(self):
        return self.err_path.read_text(errors="replace")

    @property
    def running(self):
        return self.popen.poll() is None

    @property
    def report(self):
        self.wait()
        return json.loads(self.report_path.read_text())

    @property
    def warnings(self):
        return re.findall(r"^ptlaunch: warning\[([a-z-]+)\]", self.err, re.MULTILINE)

    def __repr__(self):
        return f"\n--- {self._out.stem}: exit {self.popen.poll()}\n{self.out[-2500:]}\n{self.err[-5000:]}"

    def says(self, pattern, times=1):
        """Waits until the output matches, and gives the matches."""

        def found():
            ended = not self.running
            matches = re.findall(pattern, f"{self.out}\n{self.err}", re.MULTILINE)
            assert len(matches) >= times or not ended, f"it ended without saying {pattern!r}: {self!r}"
            return len(matches) >= times and matches

        return until(found, lambda: f"for {pattern!r}: {self!r}")

    def wait(self):
        until(lambda: not self.running, self.__repr__)
        return self.popen.returncode

    def succeeds(self, quietly=True):
        assert self.wait() == 0, repr(self)
        assert not (quietly and (self.warnings or "despite --warm" in self.err)), repr(self)
        assert not re.search(OWN_TRACEBACK, self.err) and "internal-error" not in self.warnings, repr(self)
        return self

    def fails(self, exit_code, code, *texts):
        """Checks that the log ends with this verdict, and gives it."""
        assert self.wait() == exit_code, repr(self)
        verdict = re.search(r"ptlaunch: error\[([a-z-]+)\].*\n(?:  .*\n)*\Z", self.err)
        assert verdict and verdict[1] == code, repr(self)
        for text in texts:
            assert text in verdict[0], repr(self)
        assert not re.search(f"ChildFailedError|despite --warm|{OWN_TRACEBACK}", self.err), repr(self)
        assert "internal-error" not in self.warnings, repr(self)
        return verdict[0]

    def signal(self, number):
        self.main.send_signal(number)

    def descendants(self):
        return self.main.children(recursive=True)

    def kill(self):
        if self.running:
            with contextlib.suppress(psutil.Error):
                top = psutil.Process(self.popen.pid)  # not `main`, which waits for a PID 1 that may just have ended
                for process in (*top.children(recursive=True), top):
                    with contextlib.suppress(psutil.Error):
                        process.kill()
            self.popen.kill()
        self.popen.wait()


def patched(code):
    """The words of a launcher in which `code` has run first."""
    return ["python", "-c", f"{code}\nfrom ptlaunch.cli.main import main; main()"]


@contextlib.contextmanager
def full_pipe(blocking=True):
    """The two ends of a pipe that takes no further byte."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(writing, b"\n")
    os.set_blocking(writing, blocking)
    with open(reading, "rb") as reader, open(writing, "wb") as writer:
        yield reader, writer
