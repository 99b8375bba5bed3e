"""Takes off what kubectl, container runtimes, srun, mpirun, torchrun, Ray and terminals put around a line."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

_LONGEST_TEXT = 4000
_MOST_UNFINISHED = 256
_CONTROLS = re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]|\x1b[(]B|[\x00-\x08\x0e-\x1f\ufeff]")
_CONTAINER = re.compile(
    r"(?:\[pod/(?P<pod>[^/\]]{1,253})/[^\]]{0,253}\](?: |$)"  # kubectl --prefix
    r"|(?P<service>[A-Za-z][\w.-]{0,100}[-_]\d{1,5}) {1,60}\|(?: |$))?"  # docker compose
    r"(?:\d{4}-\d\d-\d\dT[\d:.]{8,20}(?:Z|[+-][\d:]{4,5})"  # --timestamps
    r"(?: (?P<stream>stdout|stderr) (?P<part>[FP]))?(?: |$))?"  # CRI
)
_LAUNCHERS = re.compile(
    r"(?: {0,8}(?P<srun>\d{1,6}):(?: |$)"
    r"|\[[\w.@-]{1,100},(?:mpirank:)?(?P<mpi>\d{1,6})(?:,[\w.-]{1,64})?\] ?<std(?:out|err)>:)?"
    r"(?: ?\[(?!rank)(?:default|trainer|worker)(?P<local>\d{1,4})\]:)?"  # torchrun --tee
    r"(?:\((?:\S{1,100} )?pid=\d{0,10}(?:, ip=[^\s)]{1,50})?\)(?: |$))?"  # Ray
)
_AFTER_A_HOST = re.compile(
    r"(?:\d{1,3}(?:\.\d{1,3}){3}|localhost|[a-z][a-z0-9.-]{0,60}\d[a-z0-9.-]{0,60}): "
    r"(?:\[rank\d+\]:|Traceback \(most|\[\d{4}-[\d :,-]{18}\] \[(?:INFO|WARNING)\]|[WE]\d{4} \d\d:)"
)
_MOST_HOSTS = 256
_END_OF_A_BAR = re.compile(r"(\| {0,6}\d{1,12}/\d{1,12} \[\d[^\[\]]{1,500}\]) *(?=\S)")
"""A bar leaves its line open, so the next words of any process land behind it."""
_RANK = re.compile(r"(?:\[rank\d{1,6}\]:)?\[rank(\d{1,6})\]: ?")
"""With the role `rank`, the label of --tee comes first, and holds the local rank."""


@dataclass(slots=True)
class Line:
    number: int
    text: str
    pod: str | None = None
    task: str | None = None
    """The label of srun or mpirun."""
    local_rank: int | None = None
    rank: int | None = None
    host: str | None = None
    """By the prefix of pdsh, as under DeepSpeed."""


def unwrap(raw_lines: Iterable[str]) -> Iterator[Line]:
    """Blank lines are left out. What follows a carriage return or a bar is a new line, with the same labels."""
    unfinished = _Unfinished()
    hosts: set[str] = set()
    number = 0
    redrawn: Line | None = None
    for raw in raw_lines:
        if not redrawn:
            number += 1
        pod, text = _out_of_container(raw, unfinished)
        if "%|" in text:
            text = _END_OF_A_BAR.sub("\\1\r", text)
        for piece in text.split("\r"):
            host, piece = _without_host(piece, hosts)
            line = _labelled(number, pod or host, piece, redrawn)
            line.host = host
            if line.text:
                yield line
            redrawn = line
        if not raw.endswith("\r"):
            redrawn = None
    for pod, text in unfinished.rest():
        yield _labelled(number, pod, text, None)


def _without_host(text: str, hosts: set[str]) -> tuple[str | None, str]:
    """`word: ` begins many a line, so it is a host's name only once a line of torch's or Python's has followed it."""
    name, colon, _ = text[:200].partition(":")
    if not colon or (name not in hosts and not (len(hosts) < _MOST_HOSTS and _AFTER_A_HOST.match(text))):
        return None, text
    hosts.add(name)
    return name, text[len(name) + 1 :].removeprefix(" ")


class _Unfinished:
    """Container runtimes cut long lines into parts, and the other stream's lines may come between them."""

    def __init__(self) -> None:
        self._starts: dict[tuple[str | None, str], str] = {}

    def joined(self, pod: str | None, stream: str, part: str, is_last: bool) -> str:
        """The whole line, or nothing until its last part comes."""
        text = _clipped(self._starts.pop((pod, stream), "") + part)
        if is_last or len(self._starts) >= _MOST_UNFINISHED:
            return text
        self._starts[pod, stream] = text
        return ""

    def rest(self) -> list[tuple[str | None, str]]:
        return [(pod, text) for (pod, _stream), text in self._starts.items()]


def _out_of_container(raw: str, unfinished: _Unfinished) -> tuple[str | None, str]:
    text = _plain(raw)
    if record := _docker_record(text):
        stream, part = record
        return None, unfinished.joined(None, stream, _plain(part), is_last=part.endswith("\n"))
    prefix = _CONTAINER.match(text)
    assert prefix
    pod, text = prefix["pod"] or prefix["service"], text[prefix.end() :]
    if prefix["part"]:
        return pod, unfinished.joined(pod, prefix["stream"], text, is_last=prefix["part"] == "F")
    return pod, text


def _plain(text: str) -> str:
    """A log that was copied from a web page has no-break spaces, and one on NFS may have a hole of NULs."""
    return _CONTROLS.sub("", text).replace("\xa0", " ").rstrip("\r\n")


def _docker_record(text: str) -> tuple[str, str] | None:
    """The stream and the text in a line of docker's json-file driver."""
    if not (text.startswith("{") and '"log"' in text):
        return None
    try:
        record = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(record.get("log"), str):
        return None
    return "stderr" if record.get("stream") == "stderr" else "stdout", record["log"]


def _labelled(number: int, pod: str | None, text: str, redrawn: Line | None) -> Line:
    labels = _LAUNCHERS.match(text)
    assert labels
    line = Line(number, _clipped(text[labels.end() :]).rstrip(), pod, task=labels["srun"] or labels["mpi"])
    if labels["local"]:
        line.local_rank = int(labels["local"])
    if redrawn:
        line.pod = pod or redrawn.pod
        if not labels.end():
            line.task = redrawn.task
            line.local_rank = redrawn.local_rank
    if rank := _RANK.search(line.text):  # a progress bar, or a prefix of some other tool, may stand before it
        line.rank = int(rank[1])
        line.text = line.text[rank.end() :]
    return line


def _clipped(text: str) -> str:
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"{text[: _LONGEST_TEXT // 2]} ... {text[-_LONGEST_TEXT // 2 :]}"
