"""Where the time went, and what each cause has cost."""

from xml.etree.ElementTree import Element

from ptlaunch.explain.history import track, words
from ptlaunch.explain.history.account import Account
from ptlaunch.explain.history.costs import Costs
from ptlaunch.explain.history.page import shapes, timeline
from ptlaunch.explain.history.page.markup import Child, notes, percent, table, tag
from ptlaunch.model.phrases import counted
from ptlaunch.model.timeline import Stage
from ptlaunch.model.training import Use

_ENDINGS = {
    "good": "the attempt that succeeded",
    "bad": "attempts that failed",
    "neutral": "attempts that were stopped",
}
_MOST_LOSSES = 8

Part = tuple[str, str, float]
"""Its class, its name and its seconds."""


def section(account: Account, costs: Costs) -> Element | None:
    if account.recorder:
        parts = [(use.value, use.value, seconds) for use, seconds in account.recorder.uses.items() if seconds]
    else:
        parts = _by_stage(account, costs) if account.has_clock else _by_ending(account)
    whole = sum(seconds for _, _, seconds in parts)
    if not whole:
        return None
    bar, figures, before = tag("svg", css="shares", aria_hidden="true"), tag("dl", css="figures"), 0.0
    for css, name, seconds in parts:
        bar.append(tag("rect", css=css, x=percent(before / whole), width=percent(seconds / whole), height="100%"))
        value = tag("dd", tag("b", words.length(seconds)), " ", words.share(seconds, whole))
        figures.append(tag("div", tag("dt", timeline.swatch(css), name), value))
        before += seconds
    heading = tag("h2", "Where the time went ", tag("small", _basis(account)))
    has_no_steps = account.recorder and account.attempts and not account.recorder.uses[Use.USEFUL]
    caveat = notes(
        ["No optimizer's steps are known to have counted, so most of the time is unknown."] if has_no_steps else []
    )
    return tag("section", heading, bar, figures, caveat, *_losses(account, costs, whole))


def _losses(account: Account, costs: Costs, whole: float) -> list[Element]:
    """The host that cost the most comes first."""
    losses = [loss for loss in costs.losses if loss.seconds]
    losses.sort(key=lambda loss: -(costs.by_host[loss.host] if loss.host else loss.seconds))
    if not losses:
        return []
    rows: list[list[Child]] = [
        [f"{words.length(loss.seconds)} ({words.share(loss.seconds, whole)})", loss.code, str(loss.times), loss.host]
        for loss in losses[:_MOST_LOSSES]
    ]
    if rest := losses[_MOST_LOSSES:]:
        seconds, times = sum(loss.seconds for loss in rest), sum(loss.times for loss in rest)
        rows.append([words.length(seconds), f"{len(rest)} more", str(times), None])
    basis = "" if account.recorder else "without any steps that were done again"
    return [tag("h2", "Lost, by cause ", tag("small", basis)), table(["Lost", "Cause", "Times", "Host"], rows)]


def _by_stage(account: Account, costs: Costs) -> list[Part]:
    """A stall is `training` until it is reported, and `waiting` from then on."""
    seconds, stalled = dict(account.seconds_by_stage), 0.0
    for stage in (Stage.TRAINING, Stage.WAITING):
        each = [track.seconds_within(node.pieces, stage, costs.stalls) for node in account.witnesses]
        moved = min(seconds[stage], max(each, default=0.0))
        seconds[stage] -= moved
        stalled += moved
    parts = [(stage.value, stage.value, total) for stage, total in seconds.items()]
    return [*parts, ("stalled", "stalled", stalled)] if stalled else parts


def _by_ending(account: Account) -> list[Part]:
    totals: dict[str, float] = {}
    for attempt in account.attempts:
        tone = shapes.tone(attempt)
        totals[tone] = totals.get(tone, 0.0) + (attempt.duration or 0.0)
    return [(f"tick {tone}", _ENDINGS[tone], seconds) for tone, seconds in totals.items()]


def _basis(account: Account) -> str:
    if not account.has_clock:
        return "within attempts only"
    if account.recorder:
        return f"as far as {account.recorder.host} saw" if account.is_partial else ""
    if len(account.witnesses) > 1:
        return f"mean of {counted(len(account.witnesses), 'node')}"
    return f"on {account.witnesses[0].host}"
