"""Which paths between nodes to test before an attempt: each node to the next and to the lead, so fewer than 2N."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ptlaunch.model import values
from ptlaunch.model.finding import Finding
from ptlaunch.rollcall import handshake
from ptlaunch.rollcall.lead.roster import MemberRecord
from ptlaunch.rollcall.messages import CheckPath, PathChecked

_FIRST_TIMEOUT = 1.5
_LAST_TIMEOUT = 5.0
_RETRY = 0.5


@dataclass
class _Path:
    source: MemberRecord
    target: MemberRecord
    addr: str
    due: float = 0.0
    tries: int = 0
    passed: bool = False
    fault: Finding | None = None
    afterwards: str | None = None
    """The address to test next. Set while `addr` is the one that NCCL would use, whose failure is only a warning."""


class NetworkCheck:
    def __init__(self) -> None:
        self._paths: dict[tuple[str, str], _Path] = {}
        self._bad_for_nccl: set[MemberRecord] = set()
        """Members that NCCL could not reach. They were warned of, and that address is not tested again."""
        self._lead: MemberRecord | None = None
        self._queueing_at_the_lead = 0.0

    def require(
        self, members: Sequence[MemberRecord], public: str, proven: frozenset[MemberRecord] = frozenset()
    ) -> None:
        """Sets the paths for these members, the lead first. Those between `proven` members need no test."""
        ring = zip(members, (*members[1:], members[0]), strict=True)
        pairs = (*ring, *((member, members[0]) for member in members[1:]))
        known, self._paths = self._paths, {}
        for source, target in pairs:
            if source is not target and not (source in proven and target in proven):
                key = source.join.instance, target.join.instance
                path = known.get(key)
                if not (path and path.source is source and path.target is target):  # one may have left and rejoined
                    path = self._new_path(source, target, public)
                self._paths[key] = path
        self._lead = members[0]
        self._queueing_at_the_lead = handshake.queueing_time(len(members) - len(proven))

    def _new_path(self, source: MemberRecord, target: MemberRecord, public: str) -> _Path:
        usual, of_nccl = target.address(public), target.join.nccl_addr
        plain = usual
        if target.join.nccl_is_pinned and usual == of_nccl:
            plain = target.seen_addr if target.seen_addr and not values.is_loopback(target.seen_addr) else public
        if of_nccl in ("", plain) or target in self._bad_for_nccl or values.is_loopback(public):
            return _Path(source, target, usual)
        return _Path(source, target, of_nccl, afterwards=plain)

    def record_of_nccl(self, source: MemberRecord, result: PathChecked, now: float) -> Finding | None:
        """Takes the result for NCCL's address, and moves on to the plain one, since the job may never use NCCL."""
        path = self._paths[source.join.instance, result.target]
        target, is_pinned = path.target, path.target.join.addr == path.addr
        assert path.afterwards is not None
        if is_pinned and not result.problem:
            path.passed = True
            return None
        is_first = not self._bad_for_nccl
        finding = _nccl_finding(path, result) if result.problem and is_first else None
        if result.problem:
            self._bad_for_nccl.add(target)
            if is_pinned:
                target.join = replace(target.join, addr=path.afterwards)
        path.addr, path.afterwards, path.due = path.afterwards, None, now
        return finding

    def is_of_nccl(self, source: MemberRecord, result: PathChecked) -> bool:
        path = self._paths.get((source.join.instance, result.target))
        return path is not None and not path.passed and path.afterwards is not None

    def clear(self) -> None:
        self._paths = {}

    def due(self, now: float) -> Iterator[tuple[MemberRecord, CheckPath]]:
        for path in self._paths.values():
            if not path.passed and now >= path.due:
                timeout = min(_FIRST_TIMEOUT + path.tries, _LAST_TIMEOUT)
                if path.target is self._lead:
                    timeout += self._queueing_at_the_lead
                path.tries = path.tries + 1
                path.due = now + 4 * timeout
                yield (
                    path.source,
                    CheckPath(path.target.join.instance, path.addr, path.target.join.second_port, timeout),
                )

    def record(
        self, source: MemberRecord, result: PathChecked, now: float, advisory: bool
    ) -> tuple[MemberRecord, Finding] | None:
        """Takes a result.

        For a failure, returns the likelier culprit, which is the later to arrive, and the finding.
        """
        path = self._paths.get((source.join.instance, result.target))
        if path is None or path.passed:
            return None
        path.passed = advisory or not result.problem
        path.due = now + _RETRY
        path.fault = _finding(path, result) if result.problem else None
        return (max(path.source, path.target, key=lambda m: m.arrived), path.fault) if path.fault else None

    @property
    def passed(self) -> bool:
        return all(path.passed for path in self._paths.values())

    @property
    def fault(self) -> Finding | None:
        faults = [path.fault for path in self._paths.values() if path.fault]
        if len(faults) < 2:
            return faults[0] if faults else None
        return faults[0].adding(
            f"{len(faults)} of the {len(self._paths)} paths tested fail; another: {faults[1].message}"
        )


def _finding(path: _Path, result: PathChecked) -> Finding:
    source, target = path.source, path.target
    evidence = [f"to {path.addr}, port {target.join.second_port}: {result.detail}"]
    if result.problem == "mtu":
        code, message = (
            "mtu-black-hole",
            f"small packets pass between {source.label} and {target.label}, but large ones do not",
        )
        hint = "give the nodes' interfaces an MTU that the network carries (an overlay needs room for its headers)"
    else:
        code, message = "peer-unreachable", f"{source.label} cannot connect to {target.label}"
        hint = (
            "torch, gloo and NCCL use ports picked at run time, so allow all TCP between the nodes "
            "(NetworkPolicy, firewall, host networking); --no-network-check skips this test"
        )
        if target.seen_addr and target.seen_addr != path.addr:
            evidence.append(f"{target.host} reached the lead from {target.seen_addr}, so it may be behind NAT")
    return Finding(code, message, hint, tuple(evidence), node_rank=target.node_rank, host=target.host)


def _nccl_finding(path: _Path, result: PathChecked) -> Finding:
    source, target = path.source, path.target
    message = f"NCCL on {target.label} will use the interface with {path.addr}, which {source.label} cannot reach"
    hint = f"if the job uses NCCL, set NCCL_SOCKET_IFNAME to the interface that has {path.afterwards} there"
    evidence = (result.detail, "NCCL picks an interface by its name, and routes play no part")
    return Finding("bad-interface", message, hint, evidence, "warning", node_rank=target.node_rank, host=target.host)
