"""`ptlaunch explain`."""

import contextlib
import difflib
import os
import re
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence

import click

from ptlaunch.diagnosis import signatures
from ptlaunch.diagnosis.catalogue import PAGES
from ptlaunch.explain import exit_codes, logs
from ptlaunch.explain.history import reader as history
from ptlaunch.explain.history import words
from ptlaunch.explain.history.account import Account, accounts
from ptlaunch.explain.history.page import document, saving
from ptlaunch.explain.logs import files
from ptlaunch.explain.recorder import files as dump_files
from ptlaunch.explain.recorder.job import Job
from ptlaunch.model import exits
from ptlaunch.model.finding import Finding, bad_setting
from ptlaunch.model.phrases import counted, listing, printable
from ptlaunch.report import documents
from ptlaunch.report.console import Console, render

_MOST_SYMPTOMS = 20
_MOST_ATTEMPTS = 5
_OF_DUMPS = "give one dump of each rank of one job, under the names that torch gave them"
_COMMAND = click.Command(
    "explain",
    params=[
        click.Option(["--json", "as_json"], is_flag=True, help="Print JSON."),
        click.Option(["--html", "page"], metavar="PAGE.html", help="Draw reports or events as one page."),
        click.Argument(["subjects"], nargs=-1, metavar="FINDING | EXIT_CODE | FILE..."),
    ],
    help=(
        "Explains a finding or an exit code, or finds the cause in the logs, reports, events or flight-recorder "
        "dumps of one job (- is standard input). Exits 1 if they show no cause."
    ),
)


def main(args: Sequence[str], console: Console) -> int:
    params = _COMMAND.make_context("ptlaunch explain", list(args), help_option_names=["-h", "--help"]).params
    subjects = params["subjects"]
    if params["page"] is not None:
        if params["as_json"]:
            raise bad_setting("--html and --json cannot be given together", "run it once for each", exits.USAGE)
        return _draw(params["page"], subjects, console)
    if not subjects:
        print(_COMMAND.help, "", *textwrap.wrap("Codes: " + ", ".join(PAGES), 100, break_on_hyphens=False), sep="\n")
        return exits.OK
    code = subjects[0].lower().removeprefix("error[").removeprefix("warning[").rstrip("]:").replace("_", "-")
    if len(subjects) > 1 or os.path.isfile(subjects[0]):
        return _find_cause(subjects, params["as_json"])
    if page := PAGES.get(code):
        paragraphs = [code, page.meaning, f"What to do: {page.remedy}", f"Exit code: {page.exit_code}."]
        return _show(page, paragraphs, params["as_json"])
    if re.fullmatch(r"-?[0-9]{1,9}", code):
        return _explain_exit_code(int(code), params["as_json"])
    return _find_cause(subjects, params["as_json"])


def _explain_exit_code(code: int, as_json: bool) -> int:
    if not 0 <= code <= exit_codes.LARGEST:
        raise bad_setting(f"{code} is no exit code", f"give a number from 0 to {exit_codes.LARGEST}", exits.USAGE)
    page = exit_codes.page(code)
    paragraphs = [f"Exit code {code}", page.meaning]
    if page.findings:
        paragraphs.append(
            f"The end of the job's log names the cause. See `ptlaunch explain` of: {', '.join(page.findings)}."
        )
    return _show(page, paragraphs, as_json)


def _show(page: object, paragraphs: Sequence[str], as_json: bool) -> int:
    text = "\n\n".join(textwrap.fill(paragraph, 100, break_on_hyphens=False) for paragraph in paragraphs) + "\n"
    sys.stdout.write(documents.dumps(**vars(page)) if as_json else text)
    return exits.OK


def _draw(page: str, paths: Sequence[str], console: Console) -> int:
    if not paths:
        hint = "ptlaunch explain --html PAGE.html FILE..., where each FILE is a report or events"
        raise bad_setting("--html needs the page's name, and then a file to read", hint, exits.USAGE)
    saving.check(page, paths)
    records = history.Reader()
    for path in dict.fromkeys(paths):
        with _naming(path, history.WHAT_TO_GIVE):
            records.read(_name(path), files.lines(path)).check()
    caveats = records.caveats()
    sources = [os.path.basename(source.name) for source in records.sources]
    saving.save(page, document.render(accounts(records.launchers()), sources, caveats))
    for caveat in caveats:
        console.say(caveat)
    return exits.OK


def _find_cause(paths: Sequence[str], as_json: bool) -> int:
    if dumps := dump_files.among(paths):
        return _find_cause_in_dumps(dumps, paths, as_json)
    reader, records = logs.Reader(), history.Reader()
    for path in dict.fromkeys(paths):
        with _naming(path):
            reader.read(_name(path), records.other_lines(_name(path), files.lines(path)))
            if not records.sources[-1].is_only_a_log:
                records.sources[-1].check()
    runs = accounts(records.launchers())
    cause, symptoms = _conclusion(reader, runs)
    if as_json:
        sys.stdout.write(documents.dumps(cause=cause and documents.finding(cause), symptoms=symptoms))
    elif cause:
        print(render(cause))
    elif runs and not symptoms:
        print(*map(printable, _summary(runs, records.caveats())), sep="\n  ")
    else:
        print(*map(printable, _without_a_cause(reader, symptoms)), sep="\n  ")
    return exits.OK if cause else exits.FAILED


def _find_cause_in_dumps(dumps: Mapping[str, Sequence[str]], given: Sequence[str], as_json: bool) -> int:
    job, others = Job(), [path for path in given if path not in dumps]
    if missing := next((path for path in others if path != files.STANDARD_INPUT and not os.path.exists(path)), None):
        raise bad_setting(f"{missing} cannot be read: there is no such file", _OF_DUMPS, exits.USAGE)
    for path in dict.fromkeys(os.path.normpath(path) for paths in dumps.values() for path in paths):
        with _naming(path, _OF_DUMPS):
            job.read(path)
    unread = [f"not read, since only the dumps were: {listing(list(map(_name, others)))}"] if others else []
    cause = job.cause()
    if as_json:
        document = cause and documents.finding(cause.adding(*unread))
        sys.stdout.write(documents.dumps(cause=document, symptoms=[] if cause else [*job.gaps(), *unread]))
    elif cause:
        print(render(cause.adding(*unread)))
    else:
        print(*map(printable, [*job.summary(), *unread]), sep="\n  ")
    return exits.OK if cause else exits.FAILED


def _conclusion(reader: logs.Reader, runs: Sequence[Account]) -> tuple[Finding | None, list[str]]:
    """The latest recorded verdict is weighed against the logs as if its launcher had printed it."""
    outcome = runs[0].outcome if runs else None
    if outcome and not outcome.cause:
        return None, []
    recorded = outcome.cause if outcome else None
    if recorded:
        reader.read("the recorded verdict", render(recorded.as_error()).splitlines())
    cause, symptoms = reader.conclusion()
    if recorded and (not cause or cause.message == recorded.message):  # the record has more fields than its words
        cause = recorded
    return (cause.adding(_latest_of(runs)) if cause and runs[1:] else cause), symptoms


def _latest_of(runs: Sequence[Account]) -> str:
    return f"this is the latest of {counted(len(runs), 'run')}"


def _name(path: str) -> str:
    return "standard input" if path == files.STANDARD_INPUT else path


@contextlib.contextmanager
def _naming(path: str, hint: str = "") -> Iterator[None]:
    """Turns trouble with a file into an error that names it."""
    try:
        yield
    except files.UnreadableError as error:
        raise bad_setting(f"{_name(path)} cannot be read: {error}", hint or _hint_for(path), exits.USAGE) from None
    except history.UnusableError as error:
        raise bad_setting(f"{_name(path)} cannot be used: {error}", error.hint, exits.USAGE) from None


def _hint_for(path: str) -> str:
    if os.path.isdir(path):
        logs_in_it = os.path.join(path, "*.log")
        return f"it has no flight-recorder dumps; name the logs in it, as in `ptlaunch explain {logs_in_it}`"
    if close := difflib.get_close_matches(path, PAGES, 1):
        return f"did you mean {close[0]}?"
    return "give a finding's code, an exit code, or log files; `ptlaunch explain` lists the codes"


def _summary(runs: Sequence[Account], caveats: Sequence[str]) -> list[str]:
    """Of the latest run, which has no cause to show."""
    run = runs[0]
    lines = [f"ptlaunch: {f'the job {run.job}' if run.job else 'the job'} {words.result(run)}"]
    if run.has_clock:
        lines.append(words.time_spent(run))
    for attempt in [attempt for attempt in run.attempts if attempt.cause][-_MOST_ATTEMPTS:]:
        assert attempt.cause
        lines.append(f"attempt {attempt.number} ended: {attempt.cause.message}")
    if run.sightings:
        lines.append(f"findings: {listing(list(dict.fromkeys(one.finding.code for one in run.sightings)))}")
    if len(runs) > 1:
        lines.append(_latest_of(runs))
    return [*lines, *caveats, "hint: `ptlaunch explain --html PAGE.html FILE` draws its timeline, with each finding"]


def _without_a_cause(reader: logs.Reader, symptoms: Sequence[str]) -> list[str]:
    if reader.is_empty:
        return [
            "ptlaunch: these logs are empty, so they show no failure",
            "hint: errors go to standard error; for a container that was restarted, use `kubectl logs --previous`",
        ]
    if reader.shows_symptoms():
        headline = "ptlaunch: these logs show only symptoms, and no cause"
        return [headline, *symptoms[:_MOST_SYMPTOMS], f"hint: {signatures.PEER_HINT}"]
    if symptoms:
        headline = "ptlaunch: cannot tell the cause; these logs show trouble, and not that the job got past it"
        hint = "hint: read the log around that line, and give the whole logs of all nodes, with standard error"
        return [headline, *symptoms[:_MOST_SYMPTOMS], hint]
    lines = ["ptlaunch: these logs show no failure"]
    if outlived := reader.outlived():
        lines.append(f"the job went on after the trouble at {listing(outlived)}")
    return [*lines, "hint: for a job that is still stuck, run `ptlaunch doctor` in its pods"]
