"""Keeps what the stall rules need of one rank's dump: its groups, and its unfinished operations."""

import functools
import json
from dataclasses import dataclass
from typing import Any

from ptlaunch.explain.logs.files import UnreadableError
from ptlaunch.model import codec
from ptlaunch.model.frames import Frame, users_frame
from ptlaunch.model.phrases import printable
from ptlaunch.model.ranks import Operation
from ptlaunch.probe import entries as recorder

Members = tuple[int, ...]
_LARGEST_WORLD = 10**6
_LONGEST_LEAD_OF_A_ROOT = 100
"""The root of a broadcast can finish some before another member has queued them."""


@dataclass(frozen=True)
class Dump:
    members: dict[str, Members]
    """Of each group, by its name. Empty where the dump does not list them."""
    last_numbers: dict[str, int]
    """Of each group's last collective, where an entry shows it."""
    last_queued: dict[str, int]
    """By the recorder's summary. In a group that makes transfers too, it may be the number of one of those."""
    finished: dict[str, int]
    """In each group, the number of a collective that every member had surely queued by the time of this dump."""
    with_transfers: frozenset[str]
    unfinished: tuple[Operation, ...]
    where: Frame | None
    """The line that queued its oldest unfinished operation, or else its last one."""
    is_of_gloo: bool
    lacks_entries: bool
    """It does not show what the rank has queued."""


def read(data: Any) -> Dump:
    try:
        return _read(data)
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
        raise UnreadableError("it is no dump of the flight recorder of torch 2.4 or later") from None


def _read(data: dict[str, Any]) -> Dump:
    entries, statuses = data.get("entries", []), data.get("pg_status", {})
    members = {printable(name): _members(group["ranks"]) for name, group in data["pg_config"].items() if name}
    for entry in entries:
        if recorder.backend_of(entry) in recorder.OF_THE_OLD_CLASSES:
            entry["retired"] = False  # one that was retired and never completed has timed out
    completed = {int(number): int(status["last_completed_collective"]) for number, status in statuses.items()}
    unfinished = recorder.unfinished(entries, completed)
    last_numbers = {printable(name): int(number) for name, number in recorder.last_numbers(entries).items()}
    return Dump(
        members=dict.fromkeys(last_numbers, ()) | members,
        last_numbers=last_numbers,
        last_queued=_last_queued(statuses, members, entries),
        finished=_finished(entries, unfinished),
        with_transfers=frozenset(entry["process_group"][0] for entry in entries if entry["p2p_seq_id"]),
        unfinished=tuple(codec.load(Operation, operation) for operation in unfinished),
        where=_where(entries, unfinished),
        is_of_gloo=bool(entries) and recorder.backend_of(entries[-1]) == "gloo",
        lacks_entries=not entries and (not statuses or _has_left_out_entries(data, completed)),
    )


def _has_left_out_entries(data: dict[str, Any], completed: dict[int, int]) -> bool:
    """A transfer that ends out of turn also leaves the last completed behind the last queued, but in one group."""
    statuses = data["pg_status"]
    behind = [
        number for number in statuses if int(statuses[number]["last_enqueued_collective"]) > completed[int(number)]
    ]
    return len(behind) > 1 or (bool(behind) and "entries" not in data)


def _finished(entries: list[Any], unfinished: list[dict[str, Any]]) -> dict[str, int]:
    oldest = {x["group"]: x["number"] for x in reversed(unfinished) if not (x["sends_to"] or x["receives_from"])}
    ended = [entry for entry in entries if recorder.has_ended(entry) and recorder.needs_every_member(entry)]
    finished = {name: number - _LONGEST_LEAD_OF_A_ROOT for name, number in oldest.items()} | recorder.last_numbers(
        ended
    )
    return {printable(name): int(number) for name, number in finished.items()}


@functools.lru_cache(maxsize=4096)
def _members(text: str) -> Members:
    """It is cached so that the ranks of a group share one tuple."""
    members = tuple(json.loads(text))
    if not all(type(rank) is int and 0 <= rank < _LARGEST_WORLD for rank in members):
        raise ValueError
    return members


def _last_queued(statuses: dict[str, Any], members: dict[str, Members], entries: list[Any]) -> dict[str, int]:
    """The summary has the recorder's own numbers for the groups. Both those and the names are given out in order."""
    if len(statuses) != len(members) or not all(name.isdecimal() for name in members):
        return {}
    names = dict(zip(sorted(map(int, statuses)), sorted(members, key=int), strict=True))
    if any(names.get(entry["pg_id"]) != entry["process_group"][0] for entry in entries):
        return {}
    return {names[int(number)]: int(status["last_enqueued_collective"]) for number, status in statuses.items()}


def _where(entries: list[Any], unfinished: list[dict[str, Any]]) -> Frame | None:
    if not entries:
        return None
    entry = next(entry for entry in entries if not recorder.has_ended(entry)) if unfinished else entries[-1]
    frames = ({"file": x["filename"], "line": x["line"], "function": x["name"]} for x in entry.get("frames", ()))
    return users_frame(tuple(codec.load(Frame, frame) for frame in frames if frame["file"].endswith(".py")))
