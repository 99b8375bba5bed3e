"""The labelled logs, as they are and in every wrapper."""

import json
import re

import pytest

from ptlaunch.cli import explain
from tests.lab.processes import ROOT

FOLDER = ROOT / "tests/fixtures/logs"
CASES = {case["name"]: case for case in json.loads((FOLDER / "index.json").read_text())}
WRAPPED_ALREADY = {"ib-completion-error", "gpu-hardware", "loader-worker-killed", "disk-full", "shm-full"}
OF_TWO_RUNS = {"two-runs-appended", "appended-rerun-no-banner"}
STAMP = "2026-01-02T03:04:05.123456789Z"
BAR = " 45%|####5     | 45/100 [00:04<00:05]"


def in_parts(line):
    return line[:25], line[25:]


WRAPPERS = {
    "kubectl": lambda line: f"[pod/job-worker-0/pytorch] {STAMP} {line}\n",
    "cri": lambda line: "{0} stderr P {1}\n{0} stdout F \n{0} stderr F {2}\n".format(STAMP, *in_parts(line)),
    "docker": lambda line: "".join(
        json.dumps({"log": part, "stream": "stderr"}) + "\n" for part in (line[:25], line[25:] + "\n")
    ),
    "compose": lambda line: f"\x1b[36mtrainer-1  | \x1b[0m{line}\n",
    "srun": lambda line: f"{line}\n" if line.startswith("srun:") else f" 3: {line}\n",
    "mpirun-4": lambda line: f"[1,0]<stderr>:{line}\n",
    "mpirun-5": lambda line: f"[prterun-node-77@1,0]<stderr>: {line}\n",
    "colours": lambda line: f"\x1b[1;31m{line}\x1b[0m\r\n",
    "carriage-returns": lambda line: f"{line}\r",
    "behind-a-bar": lambda line: f"[pod/job-worker-0/pytorch] \r{BAR}\r{line}\n",
}


def check(case, path, capsys):
    code = explain.main([str(path)], None)
    answer = capsys.readouterr().out.replace(str(path), "job.log")
    assert [pattern for pattern in case["expect"] if not re.search(pattern, answer)] == [], answer
    assert [pattern for pattern in case["reject"] if re.search(pattern, answer)] == [], answer
    assert code == (0 if case["fails"] else 1)


def text_of(name):
    return (FOLDER / CASES[name]["files"][0]).read_text()


@pytest.mark.parametrize("name", CASES)
def test_a_case(name, capsys):
    check(CASES[name], FOLDER / CASES[name]["files"][0], capsys)


@pytest.mark.parametrize("name", CASES)
def test_the_same_lines_twice_give_the_same_answer(name, tmp_path, capsys):
    (tmp_path / name).write_text(text_of(name) * 2)
    check(CASES[name], tmp_path / name, capsys)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrappers_change_no_answer(wrapper, tmp_path, capsys):
    need_line_numbers = {"appended-rerun-no-banner", "timeout-after-stop"} if wrapper == "carriage-returns" else set()
    for name in sorted(CASES.keys() - WRAPPED_ALREADY - need_line_numbers):
        (tmp_path / name).write_text("".join(map(WRAPPERS[wrapper], text_of(name).splitlines())))
        check(CASES[name], tmp_path / name, capsys)


@pytest.mark.parametrize("earlier", sorted(CASES.keys() - WRAPPED_ALREADY))
def test_the_last_of_two_runs_counts(earlier, tmp_path, capsys):
    banner = "Setting OMP_NUM_THREADS environment variable for each process to be 1 in default\n"
    for name in sorted(CASES.keys() - WRAPPED_ALREADY - OF_TWO_RUNS):
        (tmp_path / name).write_text(text_of(earlier) + banner + text_of(name))
        check(CASES[name], tmp_path / name, capsys)
