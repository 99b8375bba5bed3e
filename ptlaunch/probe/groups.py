"""A rank's process groups. All of this is private to torch, so any part may be missing."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from . import backends
from .backends.base import Backend

_MOST_GROUPS = 64
_MOST_MEMBERS = 128


def _c10d() -> Any:
    return sys.modules.get("torch.distributed.distributed_c10d")


def _world() -> Any:
    return getattr(_c10d(), "_world", None)


def imported() -> bool:
    return _world() is not None


def initialised() -> bool:
    return getattr(_world(), "default_pg", None) is not None


def has_ever_initialised() -> bool:
    """Even if the group came and went between two questions: this variable of torch's outlasts it."""
    return getattr(_c10d(), "_backend", None) is not None


def world() -> dict[str, int | None] | None:
    """Its rank and the size, in the world that it is in or was last in, as far as they can be told."""
    if not has_ever_initialised():
        return None
    with contextlib.suppress(Exception):
        group = _world().default_pg
        return {"rank": int(group.rank()), "size": int(group.size())}
    with contextlib.suppress(Exception):  # all that is left is the `[rank3]` that torch puts before a traceback
        hook: Any = sys.excepthook
        prefix = hook.__closure__[hook.__code__.co_freevars.index("excepthook_prefix")].cell_contents
        return {"rank": int(prefix.strip("[rank]"))}
    return {}


def in_use() -> list[Backend]:
    """The backend of each group."""
    return [backends.of(group, str(name)) for group, name in _named_groups()]


def _named_groups() -> list[tuple[Any, Any]]:
    return list(getattr(_world(), "pg_names", {}).items())[:_MOST_GROUPS]


def counts() -> list[int | None]:
    """How many operations each group has started; None where its backend does not count."""
    return [_count(group, name) for group, name in _named_groups()]


def _count(group: Any, name: Any) -> int | None:
    try:  # this is asked for in every sample, and nearly every backend has it
        return int(group._get_sequence_number_for_group())
    except Exception:
        with contextlib.suppress(Exception):
            return backends.of(group, str(name)).count()
    return None


def describe(groups: list[Backend]) -> list[dict[str, Any]]:
    described = []
    last_queued: dict[object, dict[int, int]] = {None: {}}
    for backend in groups:
        facts: dict[str, Any] = {"name": backend.name, "started": _count(backend.group, backend.name) or 0}
        described.append(facts)
        with contextlib.suppress(Exception):
            facts.update(_membership(backend.group))
        with contextlib.suppress(Exception):
            if backend.recorder and backend.recorder not in last_queued:
                last_queued[backend.recorder] = backend.recorder.last_queued()
        with contextlib.suppress(Exception):
            facts.update(backend.facts(last_queued.get(backend.recorder, {})))
    return described


def _membership(group: Any) -> dict[str, Any]:
    world = _world()
    ranks = world.pg_group_ranks[group]
    listed = group is not world.default_pg and len(ranks) <= _MOST_MEMBERS
    return {
        "members": list(ranks) if listed else None,
        "size": len(ranks),
        "first": next(iter(ranks)),
        "position": group.rank(),
    }


def built_an_optimizer() -> bool:
    """torch marks an optimizer's `step` when the first of its class is built."""
    base = getattr(sys.modules.get("torch.optim.optimizer"), "Optimizer", None)
    kinds = [base] if base else []
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    return any(getattr(vars(kind).get("step"), "hooked", False) for kind in kinds)


def captured_a_graph() -> bool:
    """By hand, or through torch.compile. A collective in a replayed CUDA graph is neither counted nor recorded."""
    capture = getattr(sys.modules.get("torch.cuda.graphs"), "graph", None)
    by_hand = getattr(capture, "default_capture_stream", None) is not None
    return by_hand or "torch._inductor.cudagraph_trees" in sys.modules
