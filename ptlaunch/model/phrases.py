"""Wording that stays short however large the job, and safe whoever wrote the text."""

import re
import time
from collections.abc import Iterable, Sequence

MOST_NAMED = 6
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_SPACES = frozenset(map(chr, (0xA0, 0x1680, *range(0x2000, 0x200B), 0x200C, 0x200D, 0x202F, 0x205F, 0x3000)))
"""Those of other scripts, and the joiners that Persian and emoji need."""


def program(word: str) -> str:
    """A command's first word, without what follows if it is really an assignment or a whole command line."""
    start = re.match(r"[^\s=]*=?", word)
    return word if not start or start[0] == word else f"{start[0]}..."


def printable(text: str, limit: int = 1000) -> str:
    """Bounds text from a peer or a worker, drops its colours, and escapes whatever could forge a log line."""
    if not text.isprintable():
        text = _COLOURS.sub("", text[: 4 * limit])[: limit + 1]
        text = "".join(c if c.isprintable() or c in _SPACES else ascii(c)[1:-1] for c in text)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def listing(items: Sequence[str], total: int | None = None) -> str:
    more = (len(items) if total is None else total) - MOST_NAMED
    return ", ".join(items[:MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


def ranges(numbers: Iterable[int]) -> str:
    """[0, 1, 2, 5] reads `0-2, 5`."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    named = [str(first) if first == last else f"{first}-{last}" for first, last in runs[:MOST_NAMED]]
    return listing(named, MOST_NAMED + sum(last - first + 1 for first, last in runs[MOST_NAMED:]))


def plural(noun: str, number: int) -> str:
    return noun if number == 1 else f"{noun}s"


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """`rank 3`, or `ranks 0-2, 5`."""
    distinct = set(numbers)
    return f"{plural(noun, len(distinct))} {ranges(distinct)}"


def counted(number: int, noun: str) -> str:
    return f"{number} {plural(noun, number)}"


def seconds(value: float) -> str:
    return f"{value:.0f} s" if value >= 1 else f"{value:.1f} s"


def step_time(value: float) -> str:
    if value < 0.1:
        return f"{rate(1000 * value)} ms"
    return f"{value:.2f} s" if value < 10 else seconds(value)


def size(n_bytes: int) -> str:
    return f"{n_bytes / 2**30:.1f} GiB" if n_bytes >= 2**30 else f"{n_bytes / 2**20:.0f} MiB"


def endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def moment(since_epoch: float) -> str:
    """RFC 3339, in UTC, to the millisecond."""
    whole, milliseconds = divmod(round(since_epoch * 1000), 1000)
    return time.strftime(f"%Y-%m-%dT%H:%M:%S.{milliseconds:03}Z", time.gmtime(whole))


def clock_time(since_epoch: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(since_epoch))


def length(value: float) -> str:
    """Of a time that may be days."""
    if value < 120:
        return seconds(value)
    minutes = round(value / 60)
    return f"{minutes} min" if minutes < 120 else f"{minutes // 60} h {minutes % 60} min"


def rate(value: float) -> str:
    return f"{value:.0f}" if value >= 10 else f"{value:.2g}"
