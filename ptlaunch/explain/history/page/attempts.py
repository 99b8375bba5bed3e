"""The table of attempts."""

from collections import Counter
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from ptlaunch.explain.history import words
from ptlaunch.explain.history.account import Account
from ptlaunch.explain.history.page import shapes
from ptlaunch.explain.history.page.markup import Child, table, tag
from ptlaunch.explain.history.records import Attempt
from ptlaunch.model import phrases

_IN_VIEW = 10
_MOST_ROWS = 200
_MOST_REASONS = 10
_MOST_HOSTS = 3


def section(account: Account) -> Element | None:
    attempts = account.attempts
    if not attempts:
        return None
    if len(attempts) <= _IN_VIEW:
        return tag("section", tag("h2", "Attempts"), _table(attempts, account.has_clock))
    latest = attempts[-_MOST_ROWS:]
    summary = f"The last {len(latest)} attempts" if len(latest) < len(attempts) else "Each attempt"
    each = tag("details", tag("summary", summary), _table(latest, account.has_clock))
    return tag("section", tag("h2", "Attempts"), _tally(attempts), each)


def _table(attempts: Sequence[Attempt], has_clock: bool) -> Element:
    heads = ["Attempt", *(["Started"] if has_clock else []), "Lasted", "Nodes", "Ended", "Cause"]
    return table(heads, (_row(attempt, has_clock) for attempt in attempts))


def _row(attempt: Attempt, has_clock: bool) -> list[Child]:
    started = "" if attempt.started_at is None else words.date(attempt.started_at)
    return [
        str(attempt.number),
        *([started] if has_clock else []),
        "" if attempt.duration is None else words.length(attempt.duration),
        str(attempt.nnodes or ""),
        tag("span", attempt.ending or "not recorded", css=shapes.tone(attempt)),
        phrases.printable(attempt.cause.message, 300) if attempt.cause else "",
    ]


def _tally(attempts: Sequence[Attempt]) -> Element:
    by_reason: dict[str, list[Attempt]] = {}
    for attempt in attempts:
        reason = attempt.cause.code if attempt.cause else attempt.ending or "not recorded"
        by_reason.setdefault(reason, []).append(attempt)
    rows = []
    for reason, same in sorted(by_reason.items(), key=lambda item: len(item[1]), reverse=True)[:_MOST_REASONS]:
        hosts = Counter(attempt.cause.host for attempt in same if attempt.cause and attempt.cause.host)
        most_often = ", ".join(f"{host} ({count})" for host, count in hosts.most_common(_MOST_HOSTS))
        rows.append([reason, str(len(same)), words.length(sum(one.duration or 0 for one in same)), most_often])
    return table(["Ended by", "Attempts", "Lasted in all", "Most often on"], rows)
