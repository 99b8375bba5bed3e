"""Who is waiting, for whom, and on which line."""

from collections.abc import Sequence
from dataclasses import replace

from ptlaunch.diagnosis import signatures
from ptlaunch.diagnosis.stall import collectives, places
from ptlaunch.model import phrases
from ptlaunch.model.finding import Finding
from ptlaunch.model.frames import users_frame
from ptlaunch.model.ranks import RankView


def explain(ranks: Sequence[RankView], waited: float | None) -> Finding | None:
    """`waited` is None after the fact, when torch's own time-out has already ended the wait."""
    if not ranks:
        return None
    finding = _init_stalled(ranks, waited) or collectives.explain(ranks, waited)
    return with_exceptions(_with_checkpoint_threads(finding, ranks), ranks) if finding else None


def _with_checkpoint_threads(finding: Finding, ranks: Sequence[RankView]) -> Finding:
    """Two threads that share a group can queue their collectives in another order on each rank."""
    sharing = [view for view in ranks if view.sample.checkpoint_thread and len(view.sample.groups) == 1]
    if not any(view.sample.doing == "call" for view in sharing):
        return finding
    evidence = (
        f"on {phrases.numbered('rank', (view.rank for view in sharing))}, the checkpoint thread of async_save"
        f" ({sharing[0].sample.checkpoint_thread}) makes collectives in the same process group"
    )
    hint = "give async_save a group of its own: process_group=dist.new_group(backend='gloo')"
    return replace(finding, evidence=(evidence, *finding.evidence), hint=hint)


def with_exceptions(finding: Finding, ranks: Sequence[RankView]) -> Finding:
    """A rank that hangs in its `finally` block has not yet printed what sent it there."""
    handlers = [(view, view.sample.handling) for view in ranks if view.sample.handling and _handles_a_cause(view)]
    if len(handlers) in (0, len(ranks)):
        return finding
    view, raised = handlers[0]
    return replace(
        view.blame(finding),
        evidence=(
            f"{view.label} is handling {raised.summary}, raised at {users_frame(raised.frames)}",
            *finding.evidence,
        ),
        hint="start with that exception; a `finally` block on one rank should neither linger nor call a collective",
    )


def _handles_a_cause(view: RankView) -> bool:
    raised = view.sample.handling
    if raised is None or not any(frame.is_users for frame in raised.frames):
        return False
    known = signatures.of_exception(raised.text)
    return known is None or known.code is not None


def _init_stalled(ranks: Sequence[RankView], waited: float | None) -> Finding | None:
    arrived = {view.rank for view in ranks if view.phase == "init_process_group" and not view.condition}
    if not arrived:
        return None
    absent = [view for view in ranks if view.rank not in arrived and not view.sample.groups]
    unseen = places.unseen(ranks)
    headline = places.headline(ranks, len(arrived), waited, "init_process_group")
    if not absent and not unseen:
        hint = (
            "all have called it, so they cannot reach the store or each other: check GLOO_SOCKET_IFNAME,"
            " NCCL_SOCKET_IFNAME and firewalls"
        )
        return Finding("init-stalled", headline, hint, tuple(places.lines(ranks)))
    message = f"{headline} for {phrases.numbered('rank', [view.rank for view in absent] or unseen)}"
    evidence = (*places.lines_of_absentees(absent), *places.lines_of_unseen(unseen))
    finding = Finding(
        "init-stalled", message, "move slow work after init_process_group, and call it on every rank", evidence
    )
    return absent[0].blame(finding) if absent else finding
