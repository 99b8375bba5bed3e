"""Puts the page together."""

import base64
import hashlib
from collections.abc import Sequence
from importlib import resources
from xml.etree.ElementTree import Element, tostring

from ptlaunch import __version__
from ptlaunch.explain.history import words
from ptlaunch.explain.history.account import Account
from ptlaunch.explain.history.costs import Costs
from ptlaunch.explain.history.page import attempts, findings, time_spent, timeline
from ptlaunch.explain.history.page.markup import Child, notes, table, tag
from ptlaunch.model import exits, phrases

DOCTYPE = "<!DOCTYPE html>"
_MOST_DRAWN = 10
_MOST_LISTED = 200


def render(accounts: Sequence[Account], sources: Sequence[str], caveats: Sequence[str]) -> str:
    """`accounts` has the latest first."""
    drawn = _drawn(accounts)
    is_alone = len(accounts) == 1
    title = f"{words.job(accounts[0])} {words.result(accounts[0])}" if is_alone else f"{len(accounts)} runs"
    index = None if is_alone else _index(accounts, drawn)
    runs = (_run(accounts[place], place) for place in drawn)
    footer = tag("footer", f"Made by ptlaunch {__version__} from {phrases.listing(sources)}.")
    body = tag("body", tag("main", index, *runs), notes(caveats), footer)
    return f"{DOCTYPE}\n{tostring(tag('html', _head(title), body, lang='en'), 'unicode', method='html')}\n"


def _head(title: str) -> Element:
    style = tag("style")
    style.text = resources.files(__package__).joinpath("style.css").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(style.text.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    return tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        Element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        style,
    )


def _drawn(accounts: Sequence[Account]) -> list[int]:
    """The places of the runs that are shown in full. Each job's latest has the first claim."""
    latest_of_a_job = {account.job: place for place, account in reversed(list(enumerate(accounts)))}
    firsts = set(latest_of_a_job.values())
    return sorted(sorted(range(len(accounts)), key=lambda place: place not in firsts)[:_MOST_DRAWN])


def _index(accounts: Sequence[Account], drawn: Sequence[int]) -> Element:
    listed = sorted({*drawn, *range(min(len(accounts), _MOST_LISTED))})
    rows: list[list[Child]] = []
    for place in listed:
        account = accounts[place]
        name = tag("a", words.job(account), href=f"#run-{place}") if place in drawn else words.job(account)
        cause = account.outcome.cause if account.outcome else None
        result = tag("span", words.result(account), css=_tone(account))
        started = words.date(account.start) if account.has_clock else ""
        rows.append([name, started, words.length(account.end - account.start), result, cause.code if cause else ""])
    caveats = []
    if len(drawn) < len(accounts):
        caveats.append(f"The latest {len(listed)} runs are listed, and {len(drawn)} are shown in full.")
    runs = table(["Job", "Started", "Lasted", "Result", "Cause"], rows)
    return tag("nav", tag("h1", f"{len(accounts)} runs"), runs, notes(caveats))


def _run(account: Account, place: int) -> Element:
    has_lasted = bool(account.attempts) or account.end - account.start >= 1
    costs = Costs(account)
    return tag(
        "div",
        tag("h1", words.job(account), " ", tag("span", words.result(account), css=_tone(account))),
        tag("p", " · ".join(_facts(account)), css="facts"),
        notes(words.caveats(account)),
        *_causes(account),
        time_spent.section(account, costs) if has_lasted else None,
        timeline.section(account, costs) if has_lasted else None,
        attempts.section(account),
        findings.section(account, costs),
        css="run",
        id=f"run-{place}",
    )


def _causes(account: Account) -> list[Element]:
    """A job that could not form again, or has no recorded end, owes that to what ended its last attempt."""
    cause = account.outcome.cause if account.outcome else None
    last = account.attempts[-1] if account.attempts else None
    has_formed_no_more = account.outcome is None or account.outcome.exit_code == exits.NOT_FORMED
    if last and last.cause and has_formed_no_more and last.cause != cause:
        first = findings.card(last.cause, "the cause" if cause else f"ended attempt {last.number}")
        return [first, findings.card(cause, "then")] if cause else [first]
    return [findings.card(cause, "the cause")] if cause else []


def _facts(account: Account) -> list[str]:
    facts = [phrases.counted(account.size, "node")] if account.size else []
    if account.has_clock:
        facts.append(f"{words.length(account.end - account.start)} from {words.date(account.start)} UTC")
    described = max(account.launchers, key=lambda launcher: len(launcher.versions))
    if described.platform:
        facts.append(described.platform)
    return facts + [f"{name} {version}" for name, version in described.versions.items()]


def _tone(account: Account) -> str:
    if not account.outcome or account.is_partial:
        return "neutral"
    return "bad" if account.outcome.exit_code else "good"
