"""Files as users save them, files that are no logs, and logs that are very large."""

import gzip
import json
import lzma
import tracemalloc

import pytest

from ptlaunch.cli import explain
from ptlaunch.explain import logs
from ptlaunch.explain.logs import files
from ptlaunch.model.finding import LaunchError

LOG = '[rank1]: Traceback (most recent call last):\n[rank1]:   File "a.py", line 3, in f\n[rank1]: KeyError: größe\n'
SAVED_AS = {
    "utf-8 with a mark": LOG.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": LOG.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": LOG.replace("größe", "size").encode("utf-16-le"),
    "gzip": gzip.compress(LOG.encode("utf-16")),
    "stray bytes": b"\xff\x80 loading\n" + LOG.encode(),
    "non-ascii only late": b"loading\n" * 2000 + LOG.encode(),
    "a hole": bytes(5000) + LOG.encode(),
    "junk and a huge line": b"x\xff" * 10**6 + b"\n" + LOG.encode(),
    "at the end of a huge line": b"." * 10**6 + LOG.splitlines()[-1].encode(),
    "no-break spaces": LOG.replace(" ", "\xa0").encode(),
}


@pytest.fixture
def log(tmp_path):
    return tmp_path / "job.log"


@pytest.mark.parametrize("form", SAVED_AS)
def test_the_cause_is_found_however_the_log_was_saved(form, log, capsys):
    log.write_bytes(SAVED_AS[form])
    assert explain.main(["--json", str(log)], None) == 0
    key = "size" if form == "utf-16 without a mark" else "größe"
    assert json.loads(capsys.readouterr().out)["cause"]["message"] == f"rank 1 in {log} raised KeyError: {key}"


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda log: None, "No such file"),
        (lambda log: log.mkdir(), "Is a directory"),
        (lambda log: log.write_bytes(lzma.compress(LOG.encode())), "binary"),
        (lambda log: log.write_bytes(gzip.compress(LOG.encode())[:40]), "Compressed file ended"),
    ],
)
def test_what_is_no_log_is_refused_with_the_reason(make, words, log):
    make(log)
    with pytest.raises(LaunchError, match=words) as refusal:
        explain.main([str(log)], None)
    assert refusal.value.outcome.exit_code == 2


def test_an_empty_log_is_named_unless_another_has_the_cause(log, tmp_path, capsys):
    log.touch()
    assert explain.main([str(log)], None) == 1
    assert "are empty" in capsys.readouterr().out
    (tmp_path / "job.err").write_text(LOG)
    assert explain.main([str(log), str(tmp_path / "job.err")], None) == 0


def test_a_logs_text_cannot_drive_the_terminal(log, capsys):
    log.write_text("KeyError: \x1b]0;title\x07 \x9b2J \u202eend\n")
    explain.main([str(log)], None)
    answer = capsys.readouterr().out
    assert "KeyError" in answer
    assert answer.replace("\n", "").isprintable()


def peak_memory(lines):
    tracemalloc.start()
    try:
        logs.Reader().read("job.log", lines)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "line",
    [
        "{0}: loss 0.12",
        "{0}: ValueError: {0}",
        "{0}: failed (exitcode: 1) local_rank: {0}",
        "[pod/worker-{0}/pytorch] loss 0.12",
        "2026-01-02T03:04:05Z stderr P part {0} of an endless line, which is never finished",
    ],
)
def test_memory_does_not_grow_with_the_log(line):
    short, long = (peak_memory(map(line.format, range(count))) for count in (1200, 2400))
    assert long < short + 60_000


def test_an_endless_line_is_not_held_in_memory(log):
    log.write_bytes(b"x" * 5_000_000)
    assert max(map(len, files.lines(str(log)))) < 500_000
