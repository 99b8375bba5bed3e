"""Runs seeded jobs with and without ptlaunch, and compares their files, output, worlds and success."""

import argparse
import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks import harness, job_parts
from tests.lab.processes import BIN, ROOT, environment

PATIENCE = 90
AT_ONCE = 5
"""The jobs mostly sleep."""
_SET_UP = 'ip link set lo up; exec 9< <(echo lr=1); exec "$@"'
SAME, LISTED, REFUSED, DIFFERENT = "the same", "differ as the manual lists", "refused", "DIFFERENT"


@dataclass
class Result:
    status: int | None
    """None if it hung."""
    kept: dict[str, list[str]]
    """The lines of each file, and those that each writer has put in each log."""
    log: str
    left_running: bool


def run(job, argv, folder, env):
    """In a network of its own, so that any port is free."""
    (work := folder / "work" / "sync").mkdir(parents=True)
    work = work.parent
    for name, text in job.files.items():
        (work / name).write_text(text)
    logs = [folder / "out", folder / ("err" if job.log == "two-files" else "out")]
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(open(log, "ab" if job.log == "appended-file" else "wb")) for log in logs]
        streams = files if job.log == "two-files" else files[:1] * 2
        if job.log == "pipe":
            reader = stack.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=files[0]))
            streams = [reader.stdin] * 2
        process = subprocess.Popen(
            ["unshare", "--net", "bash", "-c", _SET_UP, "-", *map(str, argv)],
            cwd=work,
            env=environment(env | {"TMPDIR": folder, "OMP_NUM_THREADS": 1}),
            stdin=subprocess.DEVNULL,
            stdout=streams[0],
            stderr=streams[1],
            start_new_session=True,
        )
        status = _await(process, work, job.is_stopped)
        left_running = bool(_processes_in(work))
        if status is None or not _holds_in_time(lambda: not _processes_in(work)):
            status = None
            for leftover in _processes_in(work):
                with contextlib.suppress(psutil.Error):
                    leftover.kill()
        process.wait()
    texts = {log.name: log.read_text(errors="replace") for log in logs}
    return Result(status, _files(work, job) | _marked_lines(texts), "".join(texts.values()), left_running)


def _await(process, work, is_stopped):
    if is_stopped and _holds_in_time(lambda: process.poll() is not None or (work / "sync/stop-me").exists()):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
    with contextlib.suppress(subprocess.TimeoutExpired):
        return process.wait(PATIENCE)
    return None


def _holds_in_time(condition):
    deadline = time.monotonic() + PATIENCE
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return holds


def _processes_in(folder):
    """Only a job's own have its folder as theirs."""
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.readlink(f"/proc/{pid}/cwd") == str(folder):
                found.append(psutil.Process(pid))
    return found


def _files(work, job):
    """Several ranks append to those with no rank in their name, in any order."""
    made = (path for path in work.iterdir() if path.is_file() and path.name not in job.files)
    return {path.name: (list if path.suffix else sorted)(path.read_text().splitlines()) for path in made}


def _marked_lines(texts):
    """Those that a verdict quotes follow a colon."""
    lines = defaultdict(list)
    for name, text in texts.items():
        for writer, line in re.findall(r"(?<!: )@(\w+) (.*)", text):
            lines[f"the lines of {writer} in {name}"].append(line)
    return lines


def judge(job, plain, launched):
    """One of the four outcomes, and for a difference what it is."""
    if plain.status is None:
        return DIFFERENT, "the job hangs without ptlaunch, so it was built wrongly"
    if launched.status is None or launched.left_running:
        return DIFFERENT, "it hung, or left a process"
    if job.may_be_refused and launched.status == 78 and "add --per-node" in launched.log:
        return (DIFFERENT, "it was refused after it had begun") if _has_begun(job, launched) else (REFUSED, "")
    unlike = sorted(x for x in plain.kept.keys() | launched.kept.keys() if plain.kept.get(x) != launched.kept.get(x))
    # SIGTERM goes to a rank and not to its group, and a wrapper waits for it, so more may be saved.
    lost = [x for x in unlike if x in plain.kept and not _continues(x, plain.kept[x], launched.kept)]
    if job.is_stopped:  # then what the job has detached gets SIGTERM too
        lost = [name for name in lost if not name.startswith("upload.")]
    if lost or (unlike and not job.has_a_stop):
        return DIFFERENT, f"in {', '.join(lost or unlike)}"
    if job.is_stopped and launched.status != 128 + signal.SIGTERM:
        return DIFFERENT, f"it exited with {launched.status} after SIGTERM"
    has_same_success = (plain.status == 0) == (launched.status == 0)
    if not (has_same_success or job.is_stopped):
        return DIFFERENT, f"it exited with {launched.status}, and without ptlaunch with {plain.status}"
    return SAME if has_same_success and not unlike else LISTED, ""


def _has_begun(job, launched):
    """A hidden spawn shows only as it joins its world, so by then each rank has greeted. Only a wrapper may do more."""
    greetings = [["is one of " + str(size)] * copies for size in (1, 2, 3) for copies in (1, 2)]
    allowed = greetings if "kind=spawn" in job.parts else []
    return any(lines not in allowed for name, lines in launched.kept.items() if name not in ("data", "trap"))


def _continues(name, lines, kept):
    name = name if name in kept else name.replace("lock.", "unlocked.")
    return name in kept and kept[name][: len(lines)] == lines


def compare(seed, number, tools, checks_numerics):
    job = job_parts.generate(seed, number)
    folder = Path(tempfile.mkdtemp(prefix=f"job-{seed}-{number}-"))
    env, front = {"PATH": f"{tools}:{environment({})['PATH']}"}, "ptlaunch"
    env["PTLAUNCH_CHECK_NUMERICS"] = 1 if checks_numerics else None
    if job.is_behind_the_entrypoint:
        env |= {"LD_LIBRARY_PATH": tools, "FAKE_GPUS": 2, "CUDA_VISIBLE_DEVICES": None}
        front = ROOT / "entrypoints/ptlaunch-entrypoint"
    plain = run(job, job.plain, folder / "plain", env)
    outcome, detail = judge(job, plain, run(job, [front, *job.launched], folder / "ptlaunch", env))
    if outcome == DIFFERENT:
        print(f"job {number} of seed {seed} differs: {detail}\n  {' '.join(job.parts)}\n  see {folder}", flush=True)
    else:
        shutil.rmtree(folder)
    return outcome


def make_tools(folder, commit):
    """The stand-in for NVML, and the ptlaunch of another commit."""
    nvml = ["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", ROOT / "tests/fixtures/nvml.c"]
    subprocess.run(nvml, check=True)
    if commit:
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit, "ptlaunch"])
        (folder / "source").mkdir()
        subprocess.run(["tar", "-x", "-C", folder / "source"], input=archive, check=True)
        code = f"import sys; sys.path.insert(0, '{folder}/source'); from ptlaunch.cli.main import main; main()"
        (folder / "ptlaunch").write_text(f"#!{BIN}/python\n{code}\n")
        (folder / "ptlaunch").chmod(0o755)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=[1, 2, 3])
    parser.add_argument("--jobs", type=int, default=300, help="for each seed")
    parser.add_argument("--only", type=int, action="append", help="run just the job of this number")
    parser.add_argument("--commit", help="try the ptlaunch of this commit")
    parser.add_argument("--check-numerics", action="store_true", help="give ptlaunch that option")
    arguments = parser.parse_args()
    harness.begin()
    for number in (signal.SIGINT, signal.SIGQUIT):  # which a run in the background would hand down as ignored
        signal.signal(number, signal.default_int_handler)
    differences = 0
    with tempfile.TemporaryDirectory() as tools, ThreadPoolExecutor(AT_ONCE) as pool:
        make_tools(Path(tools), arguments.commit)
        for seed in arguments.seeds:
            numbers = arguments.only or range(arguments.jobs)
            runs = [pool.submit(compare, seed, number, tools, arguments.check_numerics) for number in numbers]
            counts = Counter(run.result() for run in runs)
            print(
                f"seed {seed}:", ", ".join(f"{counts[x]} {x}" for x in (SAME, LISTED, REFUSED, DIFFERENT)), flush=True
            )
            differences += counts[DIFFERENT]
    sys.exit(bool(differences))


if __name__ == "__main__":
    main()
