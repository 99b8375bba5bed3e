"""Settles the job's shape. A setting wins over the platform, and nothing that matters is guessed."""

from dataclasses import replace

from ptlaunch.model import phrases, values
from ptlaunch.model.claims import Claim, Claims
from ptlaunch.model.finding import Finding, LaunchError, bad_setting
from ptlaunch.model.plan import OWN_BACKENDS, Topology
from ptlaunch.model.settings import Settings

STATIC_PORT = 29500
C10D_PORT = 29400
_OTHER_PORTS = range(20000, 28000)
"""Below those that Linux gives out by itself, and below NCCL's own 28028."""
_SIZE_HINT = "set PET_NNODES (or --nnodes) to the number of nodes, or add --standalone to run this node alone"


def resolve(settings: Settings, claims: Claims) -> Topology:
    given = settings.given
    size, rank = given.get("nnodes") or claims.nnodes, given.get("node_rank") or claims.node_rank
    if settings.standalone:
        return _standalone(settings, claims, size)
    is_placed = size is not None and ("node_rank" in given or _meets(settings))
    if claims.problem and not (is_placed or (settings.nnodes and settings.nnodes[1] == 1)):
        raise LaunchError(claims.problem)
    if size is None:
        claims = _check_alone(settings, claims, rank)
    low, high = size.parse(values.node_range) if size else (1, 1)
    sources = dict.fromkeys(("nnodes_min", "nnodes_max"), size.source if size else "default")
    backend = _backend(settings, claims, size, low < high)
    sources["rdzv_backend"] = given["rdzv_backend"].source if "rdzv_backend" in given else "default"
    _check_task(settings, claims)

    node_rank = None
    if high == 1 and (
        size is None or rank is None or backend != "static" or (claims.index_only and rank == claims.node_rank)
    ):
        node_rank, sources["node_rank"] = 0, "a job of one node"
    elif backend == "static" or claims.task:
        node_rank, sources["node_rank"] = _rank(claims, rank, size, high)
    else:
        sources["node_rank"] = "given out as nodes join"

    address, port = _endpoint(settings, claims, backend, size, high, sources)
    if claims.kubernetes and node_rank and values.is_loopback(address):
        _refuse_loopback(settings, claims, node_rank, address, sources["master_addr"])
    if low > 1 and len(set(claims.hosts)) > 1 and values.is_loopback(address):
        claims = _warn_of_loopback(claims, address, sources["master_addr"])
    if claims.task:
        sources["local_rank"] = claims.task.source
    shape = Topology(low, high, node_rank, address, port, backend, claims.task, claims.job, sources, claims)
    return _with_identity(shape, settings)


def resolve_for_torchrun(settings: Settings, claims: Claims, is_shim: bool = False) -> Topology:
    """For a torchrun command. That reads no platform, so what it would run on one node is not refused.

    Only who has asked for ptlaunch by name is told of a loopback master instead.
    """
    try:
        return resolve(settings, claims)
    except LaunchError as error:
        if settings.nnodes not in (None, (1, 1)) or (error.finding.code == "loopback-master" and not is_shim):
            raise
    alone = resolve(settings, Claims(claims.platform, kubernetes=claims.kubernetes))
    if settings.nnodes:
        return alone
    message = "the platform's values do not place this node in a job, so it trains alone, as it would under torchrun"
    return replace(alone, claims=_warn(alone.claims, message, "`ptlaunch plan` says why; --nnodes=1 if this is meant"))


def _with_identity(shape: Topology, settings: Settings) -> Topology:
    claims = shape.claims
    if settings.rdzv_id and settings.rdzv_id != "none":
        shape = replace(shape, job=Claim(settings.rdzv_id, "--rdzv-id"))
    else:
        # A job may also be put together from a step on each node.
        spans_the_step = claims.nnodes is not None and claims.nnodes.text == str(shape.nnodes_max)
        marks = (claims.step if spans_the_step else None, claims.master_name)
        shape = replace(shape, marks=tuple(filter(None, marks)))
    if claims.step and shape.sources["master_port"] == "default" and shape.nnodes_max > 1:
        shape = replace(shape, other_port=_OTHER_PORTS[int(shape.fingerprint, 16) % len(_OTHER_PORTS)])
    return shape


def _meets(settings: Settings) -> bool:
    return settings.rdzv_backend not in (None, "static")


def _blank(claims: Claims, *endings: str) -> str:
    names = [name for name in claims.blank if name.endswith(endings)]
    return f" ({' and '.join(names)} is set but empty)" if names else ""


def _warn(claims: Claims, message: str, hint: str) -> Claims:
    return replace(claims, warnings=(*claims.warnings, Finding("bad-setting", message, hint).as_warning()))


def _standalone(settings: Settings, claims: Claims, size: Claim | None) -> Topology:
    source = settings.given["standalone"].source
    if size and size.text.partition(":")[0] not in ("0", "1"):
        if settings.nnodes and size.source.startswith("--") == source.startswith("--"):
            raise bad_setting(f"{source} means one node, but {size} asks for more", "remove one of the two")
        claims = _warn(
            claims, f"{source} makes this node train alone, although {size}", "remove it to train as one job"
        )
    sources = dict.fromkeys(
        ("nnodes_min", "nnodes_max", "node_rank", "master_addr", "master_port", "rdzv_backend"), source
    )
    job = Claim(settings.rdzv_id, "--rdzv-id") if settings.rdzv_id else None
    return Topology(1, 1, 0, "127.0.0.1", 0, "static", None, job, sources, claims)


def _check_alone(settings: Settings, claims: Claims, rank: Claim | None) -> Claims:
    """With no size given, makes sure that nothing else speaks of more nodes."""
    empty = _blank(claims, "NNODES", "WORLD_SIZE")
    if empty:
        raise bad_setting(f"the number of nodes is not known{empty}", _SIZE_HINT)
    if rank is None:
        return claims
    address = settings.given.get("master_addr") or claims.master_addr
    # An address that was only derived from the pod's name is no sign of intent.
    remote = address and " " not in address.source and not values.is_loopback(address.parse(values.host_and_port)[0])
    if claims.index_only and rank == claims.node_rank and not remote:
        return _warn(claims, f"this pod has index {rank}, but no job size is set, so it trains alone", _SIZE_HINT)
    if remote or rank.parse(values.index) > 0:
        message = f"the node rank is {rank}, but neither PET_NNODES nor WORLD_SIZE gives the number of nodes"
        raise bad_setting(message, _SIZE_HINT)
    return claims


def _backend(settings: Settings, claims: Claims, size: Claim | None, resizable: bool) -> str:
    if resizable and settings.rdzv_backend == "static":
        message = f"{size} is a range, but {settings.given['rdzv_backend']} needs a fixed size"
        raise bad_setting(message, "use the c10d backend, or give one number")
    return settings.rdzv_backend or ("c10d" if resizable else "static")


def _check_task(settings: Settings, claims: Claims) -> None:
    if not (claims.task and claims.nnodes):
        return
    clashes = [
        name
        for name, clash in {
            "nproc_per_node": isinstance(settings.nproc_per_node, int) and settings.nproc_per_node > 1,
            "nnodes": settings.nnodes not in (None, claims.nnodes.parse(values.node_range)),
            "node_rank": bool(
                claims.node_rank and settings.node_rank not in (None, claims.node_rank.parse(values.index))
            ),
            "per_node": settings.per_node,
        }.items()
        if clash
    ]
    if clashes:
        raise bad_setting(
            f"the scheduler already starts one task per worker ({claims.nnodes}), which contradicts"
            f" {settings.given[clashes[0]]}",
            "remove that setting, or start one task per node (--ntasks-per-node=1, slotsPerWorker: 1)",
        )


def _rank(claims: Claims, rank: Claim | None, size: Claim | None, nnodes: int) -> tuple[int, str]:
    if rank is None:
        raise bad_setting(
            f"the job has {nnodes} nodes ({size}), but this node's rank is not known{_blank(claims, 'RANK')}",
            f"set RANK (or PET_NODE_RANK, or --node-rank) to a number from 0 to {nnodes - 1}, different on each node"
            + ("" if claims.master_addr else ", and MASTER_ADDR to the address of node 0"),
        )
    number = rank.parse(values.index)
    if number >= nnodes:
        raise bad_setting(
            f"the node rank, {rank}, is not below the number of nodes, {size}",
            "ranks count from 0 and the size includes the master; correct one of the two",
        )
    return number, rank.source


def _endpoint(
    settings: Settings, claims: Claims, backend: str, size: Claim | None, nnodes: int, sources: dict[str, str]
) -> tuple[str, int]:
    given = settings.given
    # Between an endpoint and an address, an option wins over a variable, and otherwise the endpoint.
    named = [given[name] for name in ("rdzv_endpoint", "master_addr") if name in given]
    if backend == "static":
        named.sort(key=lambda claim: not claim.source.startswith("--"))
    address = named[0] if named else claims.master_addr
    is_endpoint = address is not None and address == given.get("rdzv_endpoint")
    external = backend not in OWN_BACKENDS
    if address is None and (nnodes > 1 or external):
        wanted = "MASTER_ADDR" if backend == "static" else "PET_RDZV_ENDPOINT or MASTER_ADDR"
        empty = _blank(claims, "MASTER_ADDR", "ENDPOINT")
        message = f"the job has several nodes ({size}), but {wanted} does not say where they meet{empty}"
        raise bad_setting(message if nnodes > 1 else f"{given['rdzv_backend']} needs {wanted}", claims.address_hint)
    host, port = address.parse(values.host_and_port) if address else ("127.0.0.1", None)
    sources["master_addr"] = sources["master_port"] = address.source if address else "default"
    chosen = given.get("master_port") or (claims.master_port if port is None else None)
    if is_endpoint and (port is not None or backend != "static"):
        chosen = None
    if chosen:
        port, sources["master_port"] = chosen.parse(values.port), chosen.source
    if nnodes == 1 and not external:
        sources["master_addr"] = "a job of one node"
        if not port:
            sources["master_port"] = "a free port"
        return "127.0.0.1", port or 0
    if port == 0:
        message = f"the master port is 0 ({sources['master_port']}), so the other nodes cannot know it"
        raise bad_setting(message, "give a fixed port, the same on every node")
    if port is None:
        sources["master_port"] = "default"
        port = 2379 if backend.startswith("etcd") else C10D_PORT if is_endpoint and backend != "static" else STATIC_PORT
    return host, port


def _warn_of_loopback(claims: Claims, address: str, source: str) -> Claims:
    """It is no error, since a tunnel may lead from there to the master."""
    hosts = phrases.counted(len(set(claims.hosts)), "host")
    message = f"{source} is {address}, which is loopback, in a job of {hosts}, so each node waits for itself"
    hint = f"remove {source}, or give it the name of the first host, {claims.hosts[0]}"
    return replace(claims, warnings=(*claims.warnings, Finding("loopback-master", message, hint).as_warning()))


def _refuse_loopback(settings: Settings, claims: Claims, node_rank: int, address: str, source: str) -> None:
    if claims.task and claims.task.local_rank == node_rank:  # it shares a pod with rank 0
        return
    supplied = [claim for claim in (*settings.overridden.get("master_addr", ()), claims.master_addr) if claim]
    better = next((claim for claim in supplied if not values.is_loopback(values.clean(claim.text).lower())), None)
    if better:
        hint = f"remove {source}: the platform supplies {better}"
    elif claims.host_pattern and claims.host_pattern[1] == -1:
        hint = f"remove {source}: the operator's address is {claims.host_pattern[0].removesuffix('worker-')}master-0"
    else:
        hint = claims.address_hint
    message = f"{source} is {address}, so node {node_rank} would look for the master inside its own pod"
    raise LaunchError(Finding("loopback-master", message, hint, node_rank=node_rank))
