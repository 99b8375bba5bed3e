"""Where the time went."""

from xml.etree.ElementTree import Element

from ptlaunch.explain.history import words
from ptlaunch.explain.history.account import Account
from ptlaunch.explain.history.page import shapes, timeline
from ptlaunch.explain.history.page.markup import percent, tag
from ptlaunch.model.phrases import counted

_ENDINGS = {
    "good": "the attempt that succeeded",
    "bad": "attempts that failed",
    "neutral": "attempts that were stopped",
}


def section(account: Account) -> Element | None:
    parts = _by_stage(account) if account.has_clock else _by_ending(account)
    whole = sum(seconds for _, _, seconds in parts)
    if not whole:
        return None
    bar, figures, before = tag("svg", css="shares", aria_hidden="true"), tag("dl", css="figures"), 0.0
    for css, name, seconds in parts:
        bar.append(tag("rect", css=css, x=percent(before / whole), width=percent(seconds / whole), height="100%"))
        value = tag("dd", tag("b", words.length(seconds)), " ", words.share(seconds, whole))
        figures.append(tag("div", tag("dt", timeline.swatch(css), name), value))
        before += seconds
    return tag("section", tag("h2", "Where the time went ", tag("small", _basis(account))), bar, figures)


def _by_stage(account: Account) -> list[tuple[str, str, float]]:
    return [(stage.value, stage.value, seconds) for stage, seconds in account.seconds_by_stage.items()]


def _by_ending(account: Account) -> list[tuple[str, str, float]]:
    totals: dict[str, float] = {}
    for attempt in account.attempts:
        tone = shapes.tone(attempt)
        totals[tone] = totals.get(tone, 0.0) + (attempt.duration or 0.0)
    return [(f"tick {tone}", _ENDINGS[tone], seconds) for tone, seconds in totals.items()]


def _basis(account: Account) -> str:
    if not account.has_clock:
        return "within attempts only"
    if len(account.witnesses) > 1:
        return f"mean of {counted(len(account.witnesses), 'node')}"
    return f"on {account.witnesses[0].host}"
