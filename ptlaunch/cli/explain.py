"""`ptlaunch explain`."""

import codecs
import contextlib
import difflib
import gzip
import io
import os
import sys
import textwrap
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import click

from ptlaunch.diagnosis import logs, signatures
from ptlaunch.diagnosis.catalogue import PAGES
from ptlaunch.model import exits
from ptlaunch.model.finding import bad_setting
from ptlaunch.model.phrases import printable
from ptlaunch.report import documents
from ptlaunch.report.console import Console, render

_LONGEST_LINE = 8192
_COMMAND = click.Command(
    "explain",
    params=[
        click.Option(["--json", "as_json"], is_flag=True, help="Print JSON."),
        click.Argument(["subjects"], nargs=-1, metavar="CODE | LOG..."),
    ],
    help=(
        "Shows a finding's page, or finds the cause in logs of torchrun, one file per pod (- is standard input). "
        "Exits 1 if the logs show no cause."
    ),
)


def main(args: Sequence[str], _console: Console) -> int:
    params = _COMMAND.make_context("ptlaunch explain", list(args), help_option_names=["-h", "--help"]).params
    subjects = params["subjects"]
    if not subjects:
        print(_COMMAND.help, "", *textwrap.wrap("Codes: " + ", ".join(PAGES), 100, break_on_hyphens=False), sep="\n")
        return exits.OK
    code = subjects[0].lower().removeprefix("error[").removeprefix("warning[").rstrip("]:").replace("_", "-")
    if len(subjects) == 1 and code in PAGES and not os.path.isfile(subjects[0]):
        page = PAGES[code]
        paragraphs = (code, page.meaning, f"What to do: {page.remedy}", f"Exit code: {page.exit_code}.")
        text = "\n\n".join(textwrap.fill(paragraph, 100, break_on_hyphens=False) for paragraph in paragraphs) + "\n"
        sys.stdout.write(documents.dumps(**vars(page)) if params["as_json"] else text)
        return exits.OK

    reader = logs.Reader()
    for path in subjects:
        reader.read("standard input" if path == "-" else path, _lines(path))
    cause, symptoms = reader.conclusion()
    if params["as_json"]:
        sys.stdout.write(documents.dumps(cause=cause and documents.finding(cause), symptoms=symptoms))
    elif cause:
        print(render(cause))
    elif symptoms:
        print("ptlaunch: these logs show only symptoms, and no cause", *map(printable, symptoms[:20]), sep="\n  ")
        print(f"  hint: {signatures.PEER_HINT}")
    else:
        print(
            "ptlaunch: these logs show no failure\n  hint: for a job that is still stuck, run `ptlaunch doctor` in its"
            " pods"
        )
    return exits.OK if cause else exits.FAILED


def _encoding(head: bytes) -> str:
    """PowerShell's `>` writes UTF-16."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if head[1:8:2] == bytes(4) != head[0:8:2]:
        return "utf-16-le"
    return "utf-16-be" if head[0:8:2] == bytes(4) != head[1:8:2] else "utf-8-sig"


def _lines(path: str) -> Iterator[str]:
    try:
        with contextlib.ExitStack() as stack:
            raw: Any = stack.enter_context(open(0 if path == "-" else path, "rb", closefd=path != "-"))
            if raw.peek(2).startswith(b"\x1f\x8b"):
                raw = stack.enter_context(gzip.open(raw))
            text = io.TextIOWrapper(raw, _encoding(raw.peek(8)), errors="replace")
            while line := text.readline(_LONGEST_LINE):
                yield line
                while len(line) == _LONGEST_LINE and not line.endswith("\n"):
                    line = text.readline(_LONGEST_LINE)
    except (OSError, EOFError, zlib.error) as error:
        close = difflib.get_close_matches(path, PAGES, 1)
        hint = (
            f"did you mean {close[0]}?"
            if close
            else "give a finding's code, or log files; `ptlaunch explain` lists the codes"
        )
        raise bad_setting(
            f"{path} cannot be read: {getattr(error, 'strerror', None) or error}", hint, exits.USAGE
        ) from None
