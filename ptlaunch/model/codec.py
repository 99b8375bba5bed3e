"""Records to and from JSON. Reading checks every field against its annotation, since peers are not trusted."""

import dataclasses
import enum
import functools
import json
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

from ptlaunch.model.phrases import printable

T = TypeVar("T")
Reader = Callable[[Any], Any]
_LARGEST = 2.0**63
_ENCODER = json.JSONEncoder(default=vars, separators=(",", ":"))


class DecodeError(ValueError):
    pass


def dumps(record: Any, **extra: Any) -> bytes:
    """One line of JSON."""
    return _line({**extra, **vars(record)})


def dumps_without_defaults(record: Any, **extra: Any) -> bytes:
    """One line of JSON, without the fields that have their default values. That is quicker to read."""
    values = vars(record)
    unusual = {f.name: values[f.name] for f in dataclasses.fields(record) if values[f.name] != f.default}
    return _line({**extra, **unusual})


def _line(data: Mapping[str, Any]) -> bytes:
    return _ENCODER.encode(data).encode() + b"\n"


def parse(line: bytes) -> dict[str, Any]:
    try:
        data = json.loads(line)
    except (ValueError, RecursionError):
        raise DecodeError("not JSON") from None
    return _expect(data, dict)


def load(kind: type[T], data: Any) -> T:
    """Builds a record from parsed JSON, and ignores keys that it has no field for."""
    record: T = _reader(kind)(data)  # type: ignore[arg-type]
    return record


def _expect(value: Any, kind: type[T]) -> T:
    if type(value) is not kind:
        raise DecodeError(f"expected {kind.__name__}, got {type(value).__name__}")
    return value


def _int(value: Any) -> int:
    if type(value) is int and -_LARGEST <= value <= _LARGEST:
        return value
    raise DecodeError("not a whole number in range")


def _float(value: Any) -> float:
    if type(value) in (float, int) and -_LARGEST <= value <= _LARGEST:  # NaN is in no range
        return float(value)
    raise DecodeError("not a number in range")


def _choice(value: Any, choices: tuple[Any, ...]) -> Any:
    if value not in choices:
        raise DecodeError("not one of the known words")
    return value


_SCALARS: Mapping[Any, Reader] = {
    str: lambda value: printable(_expect(value, str)),
    bool: lambda value: _expect(value, bool),
    int: _int,
    float: _float,
}


@functools.cache
def _reader(kind: Any) -> Reader:
    if kind in _SCALARS:
        return _SCALARS[kind]
    if isinstance(kind, enum.EnumMeta):
        words = tuple(member.value for member in typing.cast(type[enum.Enum], kind))
        return lambda value: kind(_choice(value, words))
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        return lambda value: _choice(value, args)
    if origin in (typing.Union, types.UnionType):  # only `X | None`
        inner = _reader(args[0])
        return lambda value: None if value is None else inner(value)
    if origin is tuple:  # only `tuple[X, ...]`
        item = _reader(args[0])
        return lambda value: tuple(map(item, _expect(value, list)))
    return _record_reader(kind)


def _record_reader(kind: Any) -> Reader:
    hints = typing.get_type_hints(kind)
    readers = {field.name: _reader(hints[field.name]) for field in dataclasses.fields(kind)}

    def read(value: Any) -> Any:
        given = {name: readers[name](item) for name, item in _expect(value, dict).items() if name in readers}
        try:
            return kind(**given)
        except TypeError:
            raise DecodeError(f"{kind.__name__} lacks a field") from None

    return read
