import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ptlaunch.model import codec, phrases
from ptlaunch.model.finding import Finding, Outcome
from ptlaunch.model.job import AttemptRecord, Failure
from ptlaunch.model.ranks import Condition, RankView
from ptlaunch.rollcall import messages as m
from ptlaunch.rollcall import wire

CAUSE = Finding("worker-exit", "é", "hint", ("a", "b"), rank=3)
JOIN = m.Join(
    *("id", "host", 1, 2, 2),
    job_history=m.JobHistory("run", 1, (AttemptRecord(0, 2, ("a", "b"), 1.5, "failed", CAUSE),)),
    report=m.Report(1, "running", (Failure(Outcome(3, CAUSE), "maybe"),), still=0.5),
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)


def test_a_message_survives_the_wire():
    assert wire.decode_from_member(wire.encode(JOIN)) == JOIN


def test_a_heartbeat_leaves_out_its_defaults():
    beat = m.Report(0, "running", since_collective=0.0)
    assert json.loads(wire.encode(beat)) == {"type": "Report", "attempt": 0, "state": "running", "since_collective": 0}
    assert wire.decode_from_member(wire.encode(beat)) == beat


@given(st.binary(max_size=200) | JSON.map(lambda value: json.dumps(value).encode()))
def test_arbitrary_bytes_are_refused(data):
    for decode in (wire.decode_from_member, wire.decode_from_lead):
        with pytest.raises(codec.DecodeError):
            decode(data)


@given(st.data())
def test_a_message_with_any_one_value_replaced_is_refused_or_well_formed(data):
    place = document = json.loads(wire.encode(JOIN))
    while True:
        key = data.draw(st.sampled_from(list(place) if isinstance(place, dict) else range(len(place))))
        if not (isinstance(place[key], dict | list) and place[key] and data.draw(st.booleans())):
            break
        place = place[key]
    place[key] = data.draw(JSON)
    with contextlib.suppress(codec.DecodeError):
        message = wire.decode_from_member(json.dumps(document).encode())
        assert wire.decode_from_member(wire.encode(message)) == message
        assert hash(message) is not None and getattr(message, "host", "").isprintable()


@pytest.mark.parametrize(
    "data", [b"[" * 10**5, b'{"type":"Ask","id":1e999,"stacks":true}', b'{"type":"Join"}'], ids=len
)
def test_hostile_json(data):
    with pytest.raises(codec.DecodeError):
        wire.decode_from_member(data)


def test_an_unknown_kind_or_condition_is_refused():
    view = RankView(0, 0, "host", 1, 1, "running", condition=Condition.STOPPED)
    line = wire.encode(m.Answer(1, (view,)))
    assert wire.decode_from_member(line).ranks == (view,)
    for unknown in (b'{"type":"Novelty"}', line.replace(b"SIGSTOP", b"a freezer")):
        with pytest.raises(codec.DecodeError):
            wire.decode_from_member(unknown)


def test_a_proof_fits_only_its_token_role_and_nonces():
    proof = wire.Proof(wire.prove("hunter2", "member", "a", "b"))
    assert wire.verify(proof, "hunter2", "member", "a", "b") and "hunter2" not in proof.digest
    for wrong in [
        ("x", "member", "a", "b"),
        (None, "member", "a", "b"),
        ("hunter2", "lead", "a", "b"),
        ("hunter2", "member", "a", "c"),
    ]:
        assert not wire.verify(proof, *wrong)


def test_ranges_stay_short():
    assert phrases.numbered("rank", [7, 0, 1, 2, 3, 4, 6]) == "ranks 0-4, 6-7"
    assert phrases.ranges(range(0, 2000, 2)) == "0, 2, 4, 6, 8, 10 and 994 more"
