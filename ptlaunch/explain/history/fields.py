"""Takes values out of JSON that anyone may have written. An absent key is None, and a wrong type is an error."""

import functools
import json
import re
import sys
from collections.abc import Hashable
from datetime import datetime, timezone
from typing import Any, TypeVar, cast

from ptlaunch.explain.history.records import Attempt
from ptlaunch.model.finding import Finding, Outcome
from ptlaunch.model.phrases import printable
from ptlaunch.model.timeline import Stage
from ptlaunch.model.training import Loss, Use

_T = TypeVar("_T")
_H = TypeVar("_H", bound=Hashable)
_LONGEST_NAME = 253
_LONGEST_TEXT = 1000
_MOST_EVIDENCE = 30
_MOST_VERSIONS = 8
_MOST_LOSSES = 100
_LARGEST_NUMBER = 10**9
_YEARS = range(1970, 3000)
_TIME = re.compile(r"(\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d)(\.\d{1,12})?(Z|[+-]\d\d:\d\d)?")
_STAGES = {stage.value: stage for stage in Stage}


class WrongFieldError(Exception):
    """Its text names the key, and says what is wrong with it."""


class Fields:
    def __init__(self, values: dict[str, Any], path: str = "") -> None:
        self._values = values
        self._path = path

    def needed(self, key: str, value: _T | None) -> _T:
        if value is None:
            raise WrongFieldError(f"`{self._path}{key}` is missing")
        return value

    def text(self, key: str, limit: int = _LONGEST_TEXT) -> str | None:
        value = self._of_type(key, str, "text")
        return None if value is None else printable(value, limit)

    def name(self, key: str) -> str | None:
        return self.text(key, _LONGEST_NAME)

    def integer(self, key: str) -> int | None:
        value = self._values.get(key)
        if value is None:
            return None
        if type(value) not in (int, float) or not abs(value) <= _LARGEST_NUMBER or value % 1:
            raise self._wrong(key, "a whole number")
        return int(value)

    def seconds(self, key: str) -> float | None:
        value = self._values.get(key)
        if value is None:
            return None
        if type(value) not in (int, float) or not 0 <= value <= _LARGEST_NUMBER:
            raise self._wrong(key, "a number of seconds")
        return float(value)

    def time(self, key: str) -> float | None:
        value = self._values.get(key)
        return None if value is None else self._time(key, value)

    def times(self, key: str) -> list[float | None]:
        values = self._of_type(key, list, "a list of times") or []
        return [None if value is None else self._time(key, value) for value in values]

    def stage(self, key: str) -> Stage | None:
        """None for a stage that a later release has added, too."""
        return _STAGES.get(self.needed(key, self.text(key)))

    def part(self, key: str) -> "Fields | None":
        value = self._of_type(key, dict, "an object")
        return None if value is None else Fields(value, f"{self._path}{key}.")

    def parts(self, key: str) -> list["Fields"]:
        values = self._list_of(key, dict, "a list of objects")
        return [Fields(value, f"{self._path}{key}[{index}].") for index, value in enumerate(values)]

    def versions(self) -> dict[str, str]:
        stated = self._of_type("versions", dict, "an object") or {}
        known = [(name, version) for name, version in stated.items() if isinstance(version, str)]
        return {printable(name, 40): printable(version, 40) for name, version in known[:_MOST_VERSIONS]}

    def totals(self) -> dict[Stage, float] | None:
        part = self.part("seconds_by_stage")
        return {stage: part.seconds(stage.value) or 0.0 for stage in Stage} if part else None

    def uses(self) -> dict[Use, float]:
        part = self.part("seconds_by_use")
        return {use: part.seconds(use.value) or 0.0 for use in Use} if part else {}

    def losses(self) -> tuple[Loss, ...]:
        return _shared(tuple(part._loss() for part in self.parts("losses")[:_MOST_LOSSES]))

    def _loss(self) -> Loss:
        code = self.needed("code", self.text("code", 60))
        return Loss(code, self.name("host"), self.integer("times") or 0, self.seconds("seconds") or 0.0)

    def finding(self) -> Finding:
        evidence = self._list_of("evidence", str, "a list of texts")[:_MOST_EVIDENCE]
        found = Finding(
            code=self.needed("code", self.text("code", 60)),
            message=self.needed("message", self.text("message")),
            hint=self.text("hint") or "",
            evidence=tuple(map(printable, evidence)),
            severity="error" if self.text("severity") == "error" else "warning",
            rank=self.integer("rank"),
            node_rank=self.integer("node_rank"),
            host=self.name("host"),
            began_at=self.time("began_at"),
            cost=min(1.0, self.seconds("cost") or 0.0) or None,
        )
        return _shared((found, found.began_at, found.cost))[0]  # findings are equal whatever those are

    def cause(self) -> Finding | None:
        part = self.part("cause")
        return part.finding() if part else None

    def outcome(self) -> Outcome | None:
        exit_code = self.integer("exit_code")
        return None if exit_code is None else Outcome(exit_code, self.cause())

    def attempt(self) -> Attempt:
        attempt = Attempt(
            number=self.needed("attempt", self.integer("attempt")),
            nnodes=self.integer("nnodes"),
            members=_hosts(tuple(self._list_of("members", str, "a list of hosts"))),
            started_at=self.time("started_at"),
            duration=self.needed("duration", self.seconds("duration")),
            ending=self.needed("ended", self.text("ended", 60)),
            cause=self.cause(),
        )
        return _shared(attempt)

    def _time(self, key: str, value: object) -> float:
        found = _TIME.fullmatch(value) if isinstance(value, str) else None
        try:
            whole = datetime.fromisoformat(found[1] + (found[3] or "").replace("Z", "")) if found else None
        except ValueError:
            whole = None
        if not (found and whole and whole.year in _YEARS):
            raise self._wrong(key, "a time such as 2026-01-31T23:59:00.000Z")
        return whole.replace(tzinfo=whole.tzinfo or timezone.utc).timestamp() + float(found[2] or 0)

    def _of_type(self, key: str, kind: type[_T], wanted: str) -> _T | None:
        value = self._values.get(key)
        if value is not None and not isinstance(value, kind):
            raise self._wrong(key, wanted)
        return value

    def _list_of(self, key: str, kind: type[_T], wanted: str) -> list[_T]:
        values = self._of_type(key, list, wanted) or []
        if not set(map(type, values)) <= {kind}:
            raise self._wrong(key, wanted)
        return values

    def _wrong(self, key: str, wanted: str) -> WrongFieldError:
        value = self._values[key]
        kinds: dict[type, str] = {dict: "an object", list: "a list of something else"}
        shown = kinds.get(type(value)) or printable(json.dumps(value), 40)
        return WrongFieldError(f"`{self._path}{key}` should be {wanted}, but is {shown}")


def _shared(record: _H) -> _H:
    """Every node repeats the job's findings and attempts, and one copy serves them all."""
    return cast(_H, _first_copy(record))


@functools.lru_cache(maxsize=8192)
def _first_copy(record: Hashable) -> Hashable:
    return record


@functools.lru_cache(maxsize=16)
def _hosts(members: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(sys.intern(printable(host, _LONGEST_NAME)) for host in members)
