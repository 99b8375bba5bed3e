"""`ptlaunch explain` on reports and events as users give them, and on files that are neither."""

import copy
import errno
import gzip
import json
import os
import re
from types import SimpleNamespace

import pytest

from ptlaunch.cli import explain
from ptlaunch.explain.history import reader
from ptlaunch.explain.history.account import accounts
from ptlaunch.explain.history.page import document
from ptlaunch.model.finding import LaunchError
from tests.lab.histories import REAL, Job, raised

EVENTS, REPORT = (REAL / "events.jsonl").read_text(), (REAL / "report.json").read_text()
LINES = EVENTS.splitlines(True)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def given(folder):
    def given(content, name="given"):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    return given


@pytest.fixture
def draw(folder, given):
    def draw(content):
        assert explain.main(["--html", "page.html", given(content)], SimpleNamespace(say=draw.said.append)) == 0
        return (folder / "page.html").read_text()

    draw.said = []
    return draw


def refusal(*args):
    with pytest.raises(LaunchError) as error:
        explain.main(args, None)
    assert error.value.outcome.exit_code == 2
    return str(error.value)


def each_line(change):
    return "".join(map(change, LINES))


def each_event(change):
    return each_line(lambda line: json.dumps(change(json.loads(line))) + "\n")


SAVED_AS = {
    "a mark and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "no last newline": str.rstrip,
    "twice": lambda text: text.encode("utf-8-sig") * 2,
    "within a log": lambda text: f'loading\n{{\n  "lr": 0.1\n}}\n[\n{{"schema": 7}}\n{text}done\n',
}
WRAPPED = {
    "kubectl": each_line(lambda line: f"[pod/a/b] 2026-01-01T00:00:00.1Z {line}[pod/a/b] step 1\n"),
    "behind a bar": each_line(lambda line: f"\r 10%|#| 1/10 {{'loss': 1}}{line}"),
    "docker": each_line(lambda line: json.dumps({"log": line, "stream": "stderr"}) + "\n"),
    "jq": each_line(lambda line: json.dumps(json.loads(line), indent=2, sort_keys=True) + "\n"),
    "an array": json.dumps(list(map(json.loads, LINES)), indent=2),
    "unknown keys": each_event(lambda event: {"new": [{"schema": 9}], **event}),
    "unknown events": EVENTS.replace('"stopping"', '"something-new"'),
    "another time zone": re.sub(r'T11:([\d:.]+)Z"', r'T13:\g<1>000+02:00"', EVENTS),
}


@pytest.mark.parametrize("text", [EVENTS, REPORT], ids=["events", "report"])
@pytest.mark.parametrize("form", SAVED_AS)
def test_the_page_is_the_same_however_the_file_was_saved(form, text, draw):
    assert draw(SAVED_AS[form](text)) == draw(text) and not draw.said


@pytest.mark.parametrize("form", WRAPPED)
def test_the_page_is_the_same_whatever_surrounds_the_events(form, draw):
    assert draw(WRAPPED[form]) == draw(EVENTS) and not draw.said


@pytest.mark.parametrize(
    ("damaged", "reason"),
    [
        (LINES[9][:90] + "\n" + LINES[10], "the line is torn"),
        (LINES[9][:90] + LINES[10], "the line is torn"),
        (LINES[9].replace('"node": 1', '"node": "1"') + LINES[10], '`node` should be a whole number, but is "1"'),
    ],
    ids=["torn", "torn and run on", "wrong type"],
)
def test_a_damaged_line_is_left_out_and_said_to_be(damaged, reason, draw):
    page = draw("".join([*LINES[:9], damaged, *LINES[11:]]))
    assert draw.said == [f"given has 1 damaged record, left out; at line 10, {reason}"]
    assert draw.said[0] in page and page.split("</main>")[0] == draw(EVENTS).split("</main>")[0]


UNUSABLE = {
    "it is empty": "\n",
    "it holds neither a report nor events": "step 1\n",
    "its JSON is neither a report nor events": '{"schema": 1, "state": "running", "attempts": []}',
    "it is binary": b"\x01\x02\x03" * 99,
    "it has schema 2": EVENTS + EVENTS.replace('"schema": 1', '"schema": 2'),
    "it has schema 3": '{"schema": 3, "all": "new"}',
    "at line 1, the report is cut short": REPORT[:900],
    "at line 4, the report is not valid JSON": REPORT.replace('"exit_code": 0,', '"exit_code": 0'),
    '`attempts[0].duration` should be a number of seconds, but is "x"': REPORT.replace("14.506", '"x"'),
    "`attempts[0].duration` should be a number of seconds, but is NaN": REPORT.replace("14.506", "NaN"),
    "`started_at` should be a time": REPORT.replace("2026-12", "2026-13"),
    "the line is too long": json.dumps(json.loads(REPORT) | {"more": ["host"] * 10**5}),
}


@pytest.mark.parametrize("reason", UNUSABLE)
def test_an_unusable_file_is_named_with_the_reason_and_the_page_is_kept(reason, given, folder):
    message = refusal("--html", given("mine", "page.html"), given(REPORT, "good"), given(UNUSABLE[reason]))
    assert message.startswith("given cannot be") and reason in message
    assert (folder / "page.html").read_text() == "mine"


def places(value, path=()):
    inside = value.items() if isinstance(value, dict) else enumerate(value[:1]) if isinstance(value, list) else ()
    for key, part in inside:
        yield (*path, key)
        yield from places(part, (*path, key))


@pytest.mark.parametrize("odd", [None, "x", -1, 1e999, [[]]], ids=repr)
def test_no_value_anywhere_gives_a_traceback(odd):
    job = Job(1).start(10).finish(100, raised(0))
    whole = [*map(json.loads, job.lines)], [json.loads(job.nodes[0].report())]
    cases = [(documents, (n, *path)) for documents in whole for n, one in enumerate(documents) for path in places(one)]
    assert len(cases) > 100
    for documents, path in cases:
        changed = parent = copy.deepcopy(documents)
        for key in path[:-1]:
            parent = parent[key]
        parent[path[-1]] = odd
        records = reader.Reader()
        source = records.read("file", map(json.dumps, changed))
        if runs := accounts(records.launchers()):
            assert "<h1>" in document.render(runs, [], records.caveats())
        else:
            assert source.damaged


@pytest.mark.parametrize("page", ["given.html", "link.html", "other.json"])
def test_no_report_is_overwritten(page, given, folder):
    (folder / "link.html").symlink_to(given(REPORT, "given.html"))
    given(REPORT, "other.json")
    assert "is not overwritten" in refusal("--html", page, "given.html")
    assert (folder / page).read_text() == REPORT


def test_a_write_that_fails_leaves_the_old_page_and_no_draft(given, folder, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "replace", full)
    message = refusal("--html", given("mine", "page.html"), given(REPORT))
    assert message == "the page cannot be written to page.html: No space left on device"
    assert (folder / "page.html").read_text() == "mine" and len(list(folder.iterdir())) == 2


@pytest.mark.parametrize(
    ("args", "reason"),
    [
        (["--html", "given"], "needs the page's name, and then a file"),
        (["--html", "a.html", "--json", "given"], "cannot be given together"),
        (["--html", "a.html", "absent"], "absent cannot be read: No such file"),
        (["--html", ".", "given"], "cannot be written to .: Is a directory"),
    ],
)
def test_mistakes_on_the_command_line(args, reason, given):
    given(REPORT)
    assert reason in refusal(*args)


def test_without_html_the_recorded_cause_is_given(given, capsys):
    job = Job(2).start(10).finish(100, raised(1))
    for content in ("".join(job.lines), job.nodes[0].report()):
        assert explain.main(["--json", given(content)], None) == 0
        assert json.loads(capsys.readouterr().out)["cause"]["message"] == raised(1).message


def test_without_html_a_job_that_recovered_is_no_failure(given, capsys):
    assert explain.main([given(REPORT)], None) == 1
    headline, spent, *_ = capsys.readouterr().out.splitlines()
    assert headline == "ptlaunch: the job bert succeeded after 2 restarts"
    assert spent == "  waiting 7 s, starting 4 s, training 32 s, recovering 11 s"
    assert "cut short" in refusal(given(REPORT[:900]))


def test_without_html_the_log_of_a_lost_node_says_more_than_the_verdict(given, capsys):
    job = Job(2).start(10)
    lost = job.nodes[1].lines
    job.lose(100, 1).finish(100, job.attempts[0].cause)
    log = [*lost, "Traceback (most recent call last):\n", '  File "a.py", line 3, in f\n', "KeyError: 1\n"]
    assert explain.main([given(job.nodes[0].report()), given("".join(log), "pod.log")], None) == 0
    assert "raised KeyError: 1" in capsys.readouterr().out
