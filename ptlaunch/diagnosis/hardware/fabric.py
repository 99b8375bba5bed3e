"""What is wrong with a node's InfiniBand, RoCE or EFA, by itself and beside its peers."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ptlaunch.diagnosis.signatures import MEMLOCK_HINT
from ptlaunch.model import phrases
from ptlaunch.model.finding import Finding
from ptlaunch.model.hardware import Fabric, Port

_CODE = "fabric-fault"
_PORT_HINT = "check that adapter with ibstat, and its cable and switch port"


def for_nccl(ports: Sequence[Port], settings: Mapping[str, str]) -> tuple[Port, ...]:
    """NCCL_IB_HCA lists prefixes of adapters, each with a port or not. `=` makes them exact, and `^` excludes them."""
    if settings.get("NCCL_IB_DISABLE") == "1" or settings.get("NCCL_NET", "").lower() == "socket":
        return ()
    text = settings.get("NCCL_IB_HCA", "")
    excludes, is_exact = text.startswith("^"), text.lstrip("^").startswith("=")
    entries = [entry.split(":")[:2] for entry in text.lstrip("^=").split(",") if entry]

    def is_listed(port: Port) -> bool:
        adapter, _, number = port.name.rpartition(":")
        matching = [entry for entry in entries if (adapter == entry[0] if is_exact else adapter.startswith(entry[0]))]
        return any(entry[1:] in ([], [number]) for entry in matching)

    return tuple(port for port in ports if not entries or is_listed(port) != excludes)


def of_one_node(fabric: Fabric, host: str) -> Iterator[Finding]:
    if not (active := _active(fabric.ports)):
        return
    if not fabric.has_device_files:
        message = f"{host} has RDMA adapters, but no /dev/infiniband to use them by, so NCCL will use TCP"
        hint = "give the container the adapters: an RDMA resource in Kubernetes, or docker --device /dev/infiniband"
        evidence = f"its active ports are {phrases.listing([port.name for port in active])}"
        yield Finding(_CODE, message, hint, (evidence,), "warning", host=host)
    elif fabric.lockable_bytes is not None:
        limit = f"{fabric.lockable_bytes // 1024:,} KiB"
        message = f"the memlock limit on {host} is {limit}, and RDMA must lock every buffer that it uses"
        yield Finding(_CODE, message, MEMLOCK_HINT, severity="warning", host=host)


def among_peers(nodes: Sequence[tuple[str, Sequence[Port]]]) -> Iterator[Finding]:
    """`nodes` are hosts and their ports. Unused ports are often down, so only a difference counts."""
    usual_count = _usual(len(_active(ports)) for _, ports in nodes)
    rates: dict[str, list[float]] = defaultdict(list)
    for _, ports in nodes:
        for port in _active(ports):
            rates[port.name].append(port.rate or 0)
    usual_rates = {name: _usual(found) for name, found in rates.items()}
    for host, ports in nodes:
        if finding := _too_few(host, ports, int(usual_count), usual_rates) or _too_slow(host, ports, usual_rates):
            yield finding


def _active(ports: Sequence[Port]) -> list[Port]:
    return [port for port in ports if port.is_active]


def _usual(values: Iterable[float]) -> float:
    """The most common, and of those the highest."""
    counts = Counter(values)
    return max(counts, key=lambda value: (counts[value], value), default=0)


def _too_few(host: str, ports: Sequence[Port], usual: int, used_by_peers: Mapping[str, float]) -> Finding | None:
    if (count := len(_active(ports))) >= usual:
        return None
    down = [port for port in ports if not port.is_active]
    named = [port for port in down if port.name in used_by_peers] or down
    evidence = [f"{port.name} is down ({port.physical_state or 'no reason given'})" for port in named]
    evidence[phrases.MOST_NAMED :] = ["NCCL skips such a port without an error, and with none it uses TCP"]
    message = f"{host} has {phrases.counted(count, 'active RDMA port')}, where its peers have {usual}"
    return Finding(_CODE, message, _PORT_HINT, tuple(evidence), "warning", host=host)


def _too_slow(host: str, ports: Sequence[Port], usual: Mapping[str, float]) -> Finding | None:
    for port in _active(ports):
        if port.rate and port.rate < usual[port.name]:
            message = f"port {port.name} on {host} runs at {port.rate:g} Gb/s, and its peers' at {usual[port.name]:g}"
            return Finding(_CODE, message, _PORT_HINT, severity="warning", host=host)
    return None


def broken_link(before: Sequence[Port], now: Sequence[Port], host: str) -> Finding | None:
    ports = {port.name: port for port in now}
    for earlier in _active(before):
        port = ports.get(earlier.name)
        if port and (signs := tuple(_signs_of_a_break(earlier, port))):
            message = f"the link of port {port.name} on {host} failed during the attempt"
            return Finding(_CODE, message, _PORT_HINT, signs, host=host)
    return None


def _signs_of_a_break(earlier: Port, port: Port) -> Iterator[str]:
    if not port.is_active:
        yield f"it is down ({port.physical_state or 'no reason given'})"
    counters = {
        "link_downed": (earlier.times_down, port.times_down),
        "link_error_recovery": (earlier.recoveries, port.recoveries),
    }
    for name, (then, now) in counters.items():
        if then is not None and now is not None and now > then:
            yield f"its {name} counter rose from {then} to {now}"
