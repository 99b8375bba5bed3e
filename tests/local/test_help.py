"""What a user who is lost types."""

import json
import re

import pytest

from ptlaunch.diagnosis.catalogue import PAGES
from ptlaunch.explain import exit_codes
from ptlaunch.model.settings import OPTIONS, spelling
from tests.lab.processes import BIN


def listed(start, *command):
    return re.findall(r"^  (?:-\w, )?(--[\w-]+)", start("ptlaunch", *command, "--help").succeeds().out, re.MULTILINE)


@pytest.mark.quick
def test_help_lists_each_option_once_and_the_everyday_ones_first(start):
    options = listed(start)
    assert sorted(options) == sorted(["--help", *map(spelling, OPTIONS)])
    assert options[:3] == ["--help", "--nproc-per-node", "--max-restarts"]


@pytest.mark.parametrize(("command", "own"), [("plan", "--per-node"), ("doctor", "--health-check")])
def test_another_command_lists_only_what_matters_to_it(start, command, own):
    options = listed(start, command)
    assert {"--json", own} <= set(options) and "--metrics-port" not in options


def test_an_option_that_is_not_listed_is_still_taken(start):
    assert "--role=boss" in start("ptlaunch", "plan", "--role=boss", "--", "python", "-c", "").succeeds().out


def test_the_word_help_points_to_the_option_unless_it_is_a_program(start, script, tmp_path):
    start("ptlaunch", "help").fails(127, "command-not-found", "`ptlaunch --help`")
    script("#!/bin/sh\necho mine", "", "bin/help")
    assert start("ptlaunch", "--per-node", "help", PATH=f"{BIN}:{tmp_path}/bin").succeeds().out == "mine\n"


@pytest.mark.quick
def test_an_exit_code_is_explained_unless_a_file_has_that_name(start, tmp_path):
    assert "--hang-timeout" in start("ptlaunch", "explain", "203").succeeds().out
    assert "no-progress" in json.loads(start("ptlaunch", "explain", "--json", "203").succeeds().out)["findings"]
    start("ptlaunch", "explain", "256").fails(2, "bad-setting", "0 to 255")
    (tmp_path / "203").write_text("step 1\n")
    start("ptlaunch", "explain", "203").says("these logs show no failure")


@pytest.mark.parametrize(
    ("code", "words", "finding"),
    [
        (1, "raised an exception", "worker-exception"),
        (42, "the script's own", "worker-exit"),
        (78, "no retry", "nested-launcher"),
        (137, "memory runs out", "out-of-memory"),
        (139, "SIGSEGV", "worker-signal"),
        (143, "ptlaunch got it", "terminated"),
        (202, "was lost", "node-lost"),
    ],
)
def test_what_an_exit_code_means(code, words, finding):
    page = exit_codes.page(code)
    assert words in page.meaning and finding in page.findings and set(page.findings) <= PAGES.keys()
