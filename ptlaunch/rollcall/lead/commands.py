"""Compares the nodes' commands, without showing their arguments to anyone."""

import itertools
import os
import re
import zlib
from collections.abc import Sequence

from ptlaunch.model import phrases
from ptlaunch.model.finding import Finding
from ptlaunch.model.plan import Plan
from ptlaunch.rollcall.lead.roster import MemberRecord
from ptlaunch.rollcall.messages import Word

_MOST_WORDS = 128
_UNREAD = ""
_OPTION = re.compile(r"--?[A-Za-z][\w.-]{0,40}(?==|$)")


def describe(plan: Plan) -> tuple[Word, ...]:
    argv, target = plan.command.argv, plan.command.target or 0
    name = plan.name if plan.command.kind != "code" else "-c"
    parts = [(f"the command ({name})", name if plan.command.kind != "code" else argv[target])]
    option = "an argument"
    for word in (word for argument in argv[target + 1 :] for word in argument.split()):
        if named := _OPTION.match(word):
            option = f"{named[0]} or what follows it"
        parts.append((option, word))
    if rest := parts[_MOST_WORDS:]:
        parts[_MOST_WORDS:] = [("the last arguments", " ".join(word for _, word in rest))]
    words = [Word(name, _digest(word), _digest(_placeless(word, plan))) for name, word in parts]
    text = f"{plan.scan.checksum:x}" if plan.scan.checksum else _UNREAD
    return (words[0], Word("the script's text", text, text), *words[1:])


def _placeless(word: str, plan: Plan) -> str:
    """The word without this node's name, its rank or the master's address, which rightly differ between nodes."""
    topology = plan.topology
    names = (plan.host.hostname, topology.master_addr, "localhost", "127.0.0.1")
    word = re.sub("|".join(map(re.escape, names)), "HOST", word, flags=re.IGNORECASE)
    return re.sub(rf"^(.*)(?<![\d.]){topology.node_rank}(?!\.?\d)", r"\1RANK", word)  # the last, as in run1/node1


def _digest(text: str) -> str:
    return f"{zlib.crc32(os.fsencode(text)) % 2**16:x}"  # too short to give a secret away


def skew(members: Sequence[MemberRecord]) -> Finding | None:
    """Warns if any member's command differs from that of the lead, which is the first of `members`."""
    lead = members[0]
    differences = {member: _difference(member.join.command, lead.join.command) for member in members[1:]}
    odd = [member for member, difference in differences.items() if difference]
    if not odd:
        return None
    named = phrases.listing([member.label for member in odd[: phrases.MOST_NAMED]], len(odd))
    return Finding(
        "command-skew",
        f"the command of {named} differs from that of the lead, {lead.host}",
        "if this is not meant, give every node the same image, script and arguments",
        (f"on {odd[0].host}, the first difference is in {differences[odd[0]]}",),
        "warning",
        node_rank=odd[0].node_rank,
        host=odd[0].host,
    )


def _difference(own: Sequence[Word], leads: Sequence[Word]) -> str | None:
    """Names the first part in which two commands differ, if any does."""
    for one, other in itertools.zip_longest(own, leads):
        if not (one and other):
            return "the number of arguments"
        if _UNREAD not in (one.plain, other.plain) and one.plain != other.plain and one.placeless != other.placeless:
            return one.name
    return None
