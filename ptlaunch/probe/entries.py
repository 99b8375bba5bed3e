"""Reads the entries of torch's flight recorder, for the probe and for `explain`."""

from __future__ import annotations

import math
import re
from typing import Any

_MOST_COLLECTIVES = 64
_MOST_TRANSFERS = 32
_NAMES_IN_PYTHON = {
    "all_reduce_barrier": "barrier",
    "_all_gather_base": "all_gather_into_tensor",
    "_reduce_scatter_base": "reduce_scatter_tensor",
}
_TRANSFER = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")
_NEED_EVERY_MEMBER = ("all_reduce", "allreduce", "all_gather", "reduce_scatter", "all_to_all", "barrier")
"""How the names begin of the collectives that no member can finish before all have begun. One with a root is none."""
OF_THE_OLD_CLASSES = ("nccl", "xccl")
"""The backends that record themselves. They mark a batch of transfers, which the hook of later ones does not."""


def backend_of(entry: dict[str, Any]) -> str:
    return str(entry["profiling_name"].partition(":")[0])


def last_numbers(entries: list[dict[str, Any]]) -> dict[str, int]:
    """The number of the last collective that each group has queued, by the group's name."""
    return {entry["process_group"][0]: entry["collective_seq_id"] for entry in entries}


def needs_every_member(entry: dict[str, Any]) -> bool:
    name = entry["profiling_name"].partition(":")[2]
    return bool(_NAMES_IN_PYTHON.get(name, name).startswith(_NEED_EVERY_MEMBER))


def has_ended(entry: dict[str, Any]) -> bool:
    return bool(entry["retired"] or entry["state"] == "completed")


def unfinished(entries: list[dict[str, Any]], last_completed: dict[int, int]) -> list[dict[str, Any]]:
    """The unfinished transfers, and each group's oldest unfinished collective. The oldest comes first.

    If that collective has a root, the group's oldest that needs every member is there too.
    """
    operations = []
    kept: set[tuple[str, bool]] = set()
    transfers_found = 0
    for entry, transfers in _with_transfers(_without_refused(entries)):
        if has_ended(entry) or _is_a_transfer_of_gloo(entry):
            continue
        group = entry["process_group"][0]
        transfers_found += bool(transfers)
        if transfers and transfers_found <= _MOST_TRANSFERS:
            operations.append(_describe(entry, transfers))
        elif (
            not transfers
            and not kept & {(group, True), (group, needs_every_member(entry))}
            and len(kept) < _MOST_COLLECTIVES
        ):
            kept.add((group, needs_every_member(entry)))
            operations.append(_describe(entry, transfers))
    may_lack_older = bool(operations) and _may_have_lost_unfinished(entries[0], last_completed)
    return [{**operation, "may_lack_older": may_lack_older} for operation in operations]


def _without_refused(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The hook never ends the entry of a call that raised. A later collective that has ended shows such a one."""
    collectives = [
        entry for entry in entries if not entry.get("is_p2p") and backend_of(entry) not in OF_THE_OLD_CLASSES
    ]
    last_ended = {entry["pg_id"]: entry["op_id"] for entry in collectives if entry["state"] == "completed"}
    refused = {id(entry) for entry in collectives if entry["op_id"] < last_ended.get(entry["pg_id"], 0)}
    return [entry for entry in entries if id(entry) not in refused]


def _may_have_lost_unfinished(first: dict[str, Any], last_completed: dict[int, int]) -> bool:
    """A rank that runs far ahead of its GPU overwrites its oldest entries."""
    own_kind = "p2p_seq_id" if first.get("is_p2p") else "collective_seq_id"
    number = first[own_kind if backend_of(first) in OF_THE_OLD_CLASSES else "op_id"]
    return not has_ended(first) and max(last_completed.get(first["pg_id"], 0), 0) < number - 1


def _is_a_transfer_of_gloo(entry: dict[str, Any]) -> bool:
    """Those may stay open for a whole run, and hold up only a thread that waits for them."""
    return backend_of(entry) == "gloo" and bool(entry.get("is_p2p"))


def _with_transfers(entries: list[dict[str, Any]]) -> list[tuple[dict[str, Any], list[dict[str, Any]]]]:
    """Each operation's entry, with those of the transfers that it consists of.

    The transfers of a batch have entries that never end. A `coalesced` entry with their number stands for them all.
    """
    operations: list[tuple[dict[str, Any], list[dict[str, Any]]]] = []
    for entry in entries:
        transfers = [entry] if entry.get("is_p2p") and _TRANSFER.search(entry["profiling_name"]) else []
        if entry["profiling_name"].endswith(":coalesced"):
            while operations and operations[-1][1] == [operations[-1][0]] and _same_batch(operations[-1][0], entry):
                transfers.insert(0, operations.pop()[0])
        operations.append((entry, transfers))
    return operations


def _same_batch(transfer: dict[str, Any], batch: dict[str, Any]) -> bool:
    return all(transfer[key] == batch[key] for key in ("pg_id", "p2p_seq_id", "collective_seq_id"))


def _describe(entry: dict[str, Any], transfers: list[dict[str, Any]]) -> dict[str, Any]:
    backend, _, name = entry["profiling_name"].partition(":")
    side = "input" if entry["input_sizes"] else "output"  # a recv may have only an output
    peers: dict[str, list[int]] = {"send": [], "recv": []}
    for transfer in transfers:
        for direction, peer in _TRANSFER.findall(transfer["profiling_name"]):
            peers[direction].append(int(peer))
    if transfers:
        name = "batch_isend_irecv" if name == "coalesced" else name.partition(" ")[0]
    return {
        "group": entry["process_group"][0],
        "name": _NAMES_IN_PYTHON.get(name, name),
        "nccl": backend != "gloo",
        "number": entry["p2p_seq_id" if transfers else "collective_seq_id"],
        "elements": sum(map(math.prod, entry.get(f"{side}_sizes", ()))),
        "dtype": "".join(entry.get(f"{side}_dtypes", ())[:1]),
        "sends_to": sorted(set(peers["send"])),
        "receives_from": sorted(set(peers["recv"])),
        "needs_every_member": needs_every_member(entry),
        "has_started": entry["state"] == "started",
        "may_be_in_a_batch": bool(transfers) and backend not in OF_THE_OLD_CLASSES,
    }
