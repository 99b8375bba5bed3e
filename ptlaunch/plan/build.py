"""Puts the plan together."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ptlaunch.model import exits
from ptlaunch.model.finding import Finding, Outcome, bad_setting
from ptlaunch.model.host import HostFacts
from ptlaunch.model.plan import (
    ENTRYPOINT_VARIABLE,
    RUN_DIR_VARIABLE,
    SHIM_VARIABLE,
    Command,
    Plan,
    Rule,
    Scan,
    Topology,
)
from ptlaunch.model.settings import OPTIONS, Settings, spelling
from ptlaunch.plan import command as commands
from ptlaunch.plan import decision, hardware, launching, master_port, recorder, tasks
from ptlaunch.plan.settings import misspelt_variables
from ptlaunch.probe import variables

_NOTHING_SCANNED = Scan()

# torchrun takes defaults from PET_*, and frameworks take their rank from whichever of these they find first.
_LEFTOVERS = frozenset(
    {
        *("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE"),
        *("MASTER_ADDR", "MASTER_PORT", "PTLAUNCH_TOKEN", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE"),
        *("TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS", "TORCHELASTIC_ERROR_FILE"),
        *(RUN_DIR_VARIABLE, SHIM_VARIABLE, ENTRYPOINT_VARIABLE, *variables.OF_A_WORKER),
        *(f"PET_{name.upper()}" for name in OPTIONS),
    }
)


def build(
    settings: Settings,
    topology: Topology,
    host: HostFacts,
    argv: Sequence[str],
    environ: Mapping[str, str],
    files: commands.Files,
    python: str,
    scan: Scan = _NOTHING_SCANNED,
    is_torchrun: bool = False,
) -> Plan:
    """`is_torchrun`: the command was torchrun's, which runs its script once per worker."""
    _check_torchrun_options(settings, host)
    command, notes = commands.resolve(argv, settings, python, files)
    nproc, nproc_source = hardware.worker_count(settings, topology, host)
    decided = decision.decide(settings, topology, nproc, scan, is_torchrun, ENTRYPOINT_VARIABLE in environ)
    way = launching.choose(settings, topology, decided.runs_per_node)
    if way.script_starts_ranks and not way.has_roll_call and topology.node_rank is None:
        raise bad_setting(
            "--per-node in an elastic job needs the roll call to give out ranks",
            "use c10d, without --exec or --no-roll-call",
        )
    if decided.rule is Rule.STARTS_RANKS:
        notes.append(f"the command {decided.reason.removeprefix('it ')}, so it runs once per node")
    elif decided.rule is Rule.UNTIL_IT_ASKS:
        notes.append("one worker starts, and the others follow if it asks for its rank (--per-worker starts all)")
    elif decided.is_for_want_of_knowledge:
        notes.append(f"the command runs for each GPU: {decided.reason} (--per-node runs it once)")
    if topology.task and settings.numa_binding in tasks.SHARED_BINDINGS:
        notes.append(f"using --numa-binding=node, since {settings.numa_binding} would give every task the same cores")

    environment = {name: value for name, value in environ.items() if name not in _LEFTOVERS}
    notes += _set_defaults(environment, settings, topology, host, command, nproc)
    lends_master_port = way.has_roll_call and master_port.is_the_scripts(settings, topology, scan, environment)
    if lends_master_port:
        notes.append(f"the master port, {topology.master_port}, is the command's own while an attempt runs")

    warnings = [*topology.claims.warnings, *misspelt_variables(environ)]
    warnings += (finding.as_warning() for finding in hardware.warnings(nproc, settings, topology, host, environ))
    if settings.hang_timeout and (blind := [name for name in ("no_probe", "exec") if getattr(settings, name)]):
        message = f"--hang-timeout cannot see the ranks' collectives with {spelling(blind[0])}"
        warnings.append(Finding("bad-setting", message, "remove one of the two").as_warning())
    fault = hardware.fault(settings, host, environ, needs_torch=not way.script_starts_ranks)
    fault = fault or commands.check(command, files, host.hostname)
    if interface := hardware.bad_interface(host, environ):
        if interface.severity == "warning":
            warnings.append(interface)
        else:
            fault = fault or Outcome(exits.CONFIG, interface)
    if fault and fault.cause:
        fault = replace(fault, cause=replace(fault.cause, node_rank=topology.node_rank))
    return Plan(
        settings=settings,
        topology=topology,
        host=host,
        command=command,
        nproc=nproc,
        nproc_source=nproc_source,
        environment=environment,
        notes=tuple(notes),
        warnings=tuple(warnings),
        fault=fault,
        launching=way,
        decision=decided,
        scan=scan,
        inherited={name: environ[name] for name in _LEFTOVERS & environ.keys()},
        is_torchrun=is_torchrun,
        is_meant_to_train=ENTRYPOINT_VARIABLE not in environ or scan.shows_rank or decided.is_an_order,
        lends_master_port=lends_master_port,
    )


def _set_defaults(
    environment: dict[str, str],
    settings: Settings,
    topology: Topology,
    host: HostFacts,
    command: Command,
    nproc: int,
) -> list[str]:
    """Gives a note on each."""
    defaults, notes = {}, []
    # Tasks whose number on this machine is unknown are at least two.
    local_workers = (topology.task.local_size or 2) if topology.task else nproc
    if threads := hardware.default_threads(local_workers, host, topology.claims.kubernetes):
        defaults["OMP_NUM_THREADS"] = str(threads)
    if command.kind == "program":
        defaults["PYTHONUNBUFFERED"] = "1"  # so that a killed worker's last lines are not lost
    for name, value in defaults.items():
        if not environment.get(name):
            environment[name] = value
            notes.append(f"set {name}={value}")
    if (size := recorder.variable_to_set(settings, host.torch, environment)) is not None:
        environment[size] = recorder.SIZE
        notes.append(f"set {size}={recorder.SIZE} to turn on torch's flight recorder, which shows who is stuck")
    return notes


def _check_torchrun_options(settings: Settings, host: HostFacts) -> None:
    for name, claim in settings.given.items():
        if (
            OPTIONS[name].owner == "torchrun"
            and getattr(settings, name)
            and host.torch
            and spelling(name) not in host.torch.options
        ):
            message = f"{claim.source} is set, but the torchrun of torch {host.torch.version} has no {spelling(name)}"
            raise bad_setting(message, "remove it, or use a newer torch")
