"""The roll call's bytes: one JSON object a line, and the proofs of the shared token."""

import typing
from dataclasses import dataclass
from typing import Any

from ptlaunch.model import codec
from ptlaunch.rollcall.messages import FromLead, FromMember, Report

VERSION = 2
"""Raise it with any change to a message. Nodes of unlike versions refuse each other."""
HANDSHAKE_BYTES = 1024
MEMBER_BYTES = 2**20
LEAD_BYTES = 2**25

_FROM_MEMBER = {kind.__name__: kind for kind in typing.get_args(FromMember)}
_FROM_LEAD = {kind.__name__: kind for kind in typing.get_args(FromLead)}


@dataclass(frozen=True)
class Greeting:
    """The first line of each side. Its shape is the same in every version."""

    ptlaunch: int
    nonce: str = ""
    job: str = ""
    """The fingerprint of a lead that shares its port's number with other jobs."""
    release: str = ""
    """Empty in version 1."""


@dataclass(frozen=True)
class Proof:
    digest: str
    accepted: bool = True


def encode(message: FromMember | FromLead) -> bytes:
    if isinstance(message, Report):  # a large job's lead reads little else
        return codec.dumps_without_defaults(message, type=Report.__name__)
    return codec.dumps(message, type=type(message).__name__)


def _decode(line: bytes, kinds: dict[str, Any]) -> Any:
    data = codec.parse(line)
    name = data.get("type")
    if not (isinstance(name, str) and name in kinds):
        raise codec.DecodeError("not a message")
    return codec.load(kinds[name], data)


def decode_from_member(line: bytes) -> FromMember:
    return typing.cast(FromMember, _decode(line, _FROM_MEMBER))


def decode_from_lead(line: bytes) -> FromLead:
    return typing.cast(FromLead, _decode(line, _FROM_LEAD))


def prove(token: str | None, role: str, member_nonce: str, lead_nonce: str) -> str:
    """A digest that shows knowledge of the token. The role in it keeps one side's proof from serving the other."""
    if token is None:
        return ""
    import hmac  # OpenSSL takes a tenth of the launcher's memory

    text = f"{role}\n{member_nonce}\n{lead_nonce}".encode()
    return hmac.new(token.encode(errors="surrogateescape"), text, "sha256").hexdigest()


def verify(proof: Proof, token: str | None, role: str, member_nonce: str, lead_nonce: str) -> bool:
    if token is None:
        return not proof.digest
    import hmac

    return hmac.compare_digest(proof.digest.encode(), prove(token, role, member_nonce, lead_nonce).encode())
