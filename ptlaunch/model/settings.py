"""Every option, declared once. Help, environment variables and the reference page all come from here."""

import math
import signal
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar

from ptlaunch.model import values
from ptlaunch.model.claims import Claim
from ptlaunch.model.pace import WINDOWS_IN_A_REPORT

COMMANDS = ("run", "plan", "doctor", "status", "stacks", "explain")
T = TypeVar("T")
Owner = Literal["ptlaunch", "shared", "torchrun"]
"""Who knows an option: only ptlaunch; both, and ptlaunch acts on it; or torchrun, to which it is passed on."""


@dataclass(frozen=True)
class Option:
    parse: Callable[[str], Any]
    metavar: str | None
    help: str
    owner: Owner
    short: str | None
    repeats: bool = False
    """Each value is a command, taken as it is."""


BETWEEN_REPEATS = "\0"
"""In the text of an option that repeats. No argument or variable can hold it."""


def _value(
    default: T,
    parse: Callable[[str], object],
    metavar: str,
    text: str,
    owner: Owner = "ptlaunch",
    short: str | None = None,
) -> T:
    return field(default=default, metadata={"option": Option(parse, metavar, text, owner, short)})


def _switch(text: str, owner: Owner = "ptlaunch", short: str | None = None) -> bool:
    return field(default=False, metadata={"option": Option(values.flag, None, text, owner, short)})


def _commands(text: str) -> tuple[str, ...]:
    option = Option(values.command, "COMMAND", text, "ptlaunch", None, repeats=True)
    return field(default=(), metadata={"option": option})


def _passed(metavar: str, text: str, parse: Callable[[str], str] = str, short: str | None = None) -> str | None:
    return _value(None, parse, metavar, text, "torchrun", short)


_STREAMS = values.matching(r"[0-3]|\d+:[0-3](,\d+:[0-3])*", "0, 1, 2 or 3, or LOCAL_RANK:N pairs such as 0:1,1:2")


@dataclass(frozen=True)
class Settings:
    nproc_per_node: int | str | None = _value(
        None,
        values.worker_count,
        "N|gpu|cpu|auto",
        "Workers on this node. Default: the visible GPUs, else 1. cpu follows the CPU quota and affinity; "
        "auto is the GPUs, else the CPU quota, else 1.",
        "shared",
    )
    nnodes: tuple[int, int] | None = _value(
        None, values.node_range, "N|MIN:MAX", "Nodes in the job. A range makes it elastic.", "shared"
    )
    node_rank: int | None = _value(None, values.index, "N", "This node's index, from 0.", "shared")
    master_addr: tuple[str, int | None] | None = _value(
        None, values.host_and_port, "HOST", "Name or address of node 0.", "shared"
    )
    master_port: int | None = _value(
        None, values.port, "PORT", "Port on node 0. Default: 29500; a free port on one node.", "shared"
    )
    standalone: bool = _switch("Run on this node alone, whatever the platform says.", "shared")
    rdzv_backend: str | None = _value(
        None, str.lower, "NAME", "static or c10d. Any other keeps torchrun's own rendezvous.", "shared"
    )
    rdzv_endpoint: tuple[str, int | None] | None = _value(
        None, values.host_and_port, "HOST:PORT", "Where an elastic job meets.", "shared"
    )
    rdzv_id: str | None = _value(None, str, "ID", "The job's name. Nodes with another are refused.", "shared")
    rdzv_conf: dict[str, str] | None = _value(  # noqa: RUF009
        None, values.pairs, "K=V,...", "Rendezvous settings. The roll call uses is_host and the time-outs.", "shared"
    )
    local_addr: str | None = _value(None, str, "HOST", "The address at which others reach this node.", "shared")
    max_restarts: int = _value(
        0, values.index, "N", "Job-wide budget for failures. Elastic membership changes are free.", "shared"
    )
    restart_window: float | None = _value(
        None, values.duration_or_off, "TIME|off", "A failure leaves that budget after this long. Default: off."
    )
    max_repeats: int | None = _value(
        None,
        values.count_or_off,
        "N|off",
        "End the job after this many like failures with no progress between them. Default: off.",
    )
    survive_eviction: bool = _switch(
        "After SIGTERM on one node of a fixed-size job, every rank saves, and the others wait for its replacement."
    )
    join_timeout: float = _value(
        900.0, values.duration, "TIME", "For the job to form, or form again. Health checks may outlast it."
    )
    node_timeout: float = _value(30.0, values.positive_duration, "TIME", "Silence after which a node counts as lost.")
    shutdown_timeout: float = _value(30.0, values.duration, "TIME", "From SIGTERM to SIGKILL.", "shared")
    stall_report: float | None = _value(
        60.0,
        values.duration_or_off,
        "TIME|off",
        "No progress for this long is reported, not killed. If it is not given, regular steps make that sooner.",
    )
    hang_timeout: float | None = _value(
        None, values.duration_or_off, "TIME|off", "No progress for this long fails the attempt. Default: off."
    )
    slow_report: float | None = _value(
        60.0,
        values.at_least_or_off(6),
        "TIME|off",
        "A job that is slow is reported within about this long; above 1,000 nodes the default grows in proportion."
        " With off, rates and shares are not sampled.",
    )
    check_numerics: bool = _switch("Warn of a NaN or an infinity, and of DDP replicas that differ. It reads tensors.")
    rejoin_delay: float = _value(
        10.0,
        values.duration,
        "TIME",
        "Probation for an elastic node that dropped out of three short attempts. It doubles with each further one.",
    )
    gpu_checks: str = _value(
        "enforce",
        values.one_of("enforce", "warn", "off"),
        "enforce|warn|off",
        "With warn, a node with a faulty GPU or driver is used anyway. With off, no fault is looked for.",
    )
    gpu_timeout: float = _value(30.0, values.positive_duration, "TIME", "For the GPU driver to answer.")
    health_check: tuple[str, ...] = _commands(
        "A shell command that each node runs before each attempt and after each failure. "
        "A node on which it fails is not used. May be repeated."
    )
    health_check_timeout: float = _value(60.0, values.positive_duration, "TIME", "For each --health-check.")
    report: str | None = _value(None, str, "FILE", "Write a report here, as JSON, after each attempt and at the end.")
    events: str | None = _value(None, str, "FILE", "Append each event here, as a line of JSON. - is standard error.")
    metrics_port: int | None = _value(None, values.port, "PORT", "Serve /metrics and /healthz here. Default: off.")
    termination_log: str = _value(
        "/dev/termination-log", str, "FILE", "Kubernetes' terminationMessagePath. Written only if it exists."
    )
    store_port: int | None = _value(None, values.port, "PORT", "Port of torch's store. Default: a free port.")
    per_node: bool = _switch("Run COMMAND once per node. Default: if it contains a launcher.")
    per_worker: bool = _switch("Run COMMAND once per worker, even if it contains a launcher.")
    exit_codes: str = _value(
        "ptlaunch",
        values.one_of("ptlaunch", "torchrun"),
        "ptlaunch|torchrun",
        "With torchrun, any failure exits with code 1.",
    )
    warm: bool = _switch("Fork the workers from a process that has already imported torch.")
    preload: tuple[str, ...] = _value(
        (),
        values.module_names,
        "MODULE,...|auto",
        "With --warm, import these there too. auto adds the installed libraries that workers import, for restarts.",
    )
    exec: bool = _switch("Wait for the master, then replace this process with torchrun.")
    no_roll_call: bool = _switch("Keep torchrun's own rendezvous.")
    no_network_check: bool = _switch("Do not test the paths between nodes before an attempt.")
    no_probe: bool = _switch("Load nothing into the workers. Exceptions, phases and stacks are then unknown.")
    no_template: bool = _switch("Start each torchrun afresh instead of forking it from a pre-imported process.")
    local_rank_arg: str | None = _value(
        None,
        values.matching("(--)?local[-_]rank", "local_rank or local-rank"),
        "local_rank|local-rank",
        "Pass the script --local_rank=N or --local-rank=N, as torch.distributed.launch did.",
    )
    module: bool = _switch("COMMAND is a Python module, as for python -m.", "shared", "-m")
    no_python: bool = _switch("COMMAND is an executable, even if its name ends in .py.", "shared")
    run_path: bool = _switch("COMMAND is a Python script, whatever its name.", "shared")
    signals_to_handle: tuple[int, ...] = _value(
        (), values.signal_numbers, "SIG,...", "Signals that stop the job, beside TERM, INT, HUP and QUIT.", "shared"
    )
    role: str | None = _passed("NAME", "The workers' role.")
    monitor_interval: str | None = _passed("TIME", "How often torchrun polls its children.", values.interval)
    start_method: str | None = _passed("NAME", "Start method.", values.one_of("spawn", "fork", "forkserver"))
    log_dir: str | None = _passed("DIR", "Folder for the workers' log files.")
    redirects: str | None = _passed("SPEC", "Send streams to log files: 1 out, 2 err, 3 both.", _STREAMS, "-r")
    tee: str | None = _passed("SPEC", "Send streams to log files and the console.", _STREAMS, "-t")
    local_ranks_filter: str | None = _passed(
        "N,...", "Show only these local ranks' output.", values.matching(r"\d+(,\d+)*", "local ranks such as 0,1")
    )
    duplicate_stdout_filters: str | None = _passed("TEXT,...", "Copy matching lines of standard output to a file.")
    duplicate_stderr_filters: str | None = _passed("TEXT,...", "Copy matching lines of standard error to a file.")
    log_line_prefix_template: str | None = _passed("TEXT", "The prefix of lines that --tee copies.")
    exit_barrier_timeout: str | None = _passed("TIME", "Used only with torchrun's own rendezvous.", values.interval)
    logs_specs: str | None = _passed("NAME", "A torchrun.logs_specs entry point.")
    event_log_handler: str | None = _passed("NAME", "A registered event handler.")
    numa_binding: str | None = _passed("MODE", "Bind workers to the CPUs near their GPUs.")
    virtual_local_rank: bool = _switch("Give each worker LOCAL_RANK 0 and one visible GPU.", "torchrun")

    token: str | None = field(default=None, repr=False)
    given: Mapping[str, Claim] = field(default_factory=dict)
    """The text and origin of each setting that is not at its default."""
    overridden: Mapping[str, tuple[Claim, ...]] = field(default_factory=dict)
    """The values that lost to those, strongest first."""

    @property
    def heartbeat(self) -> float:
        return min(5.0, self.node_timeout / 6, self.patience / 2)

    @property
    def pace_window(self) -> float | None:
        return self.slow_report and self.slow_report / WINDOWS_IN_A_REPORT

    @property
    def patience(self) -> float:
        """How long a job may stand still before anything is said or done."""
        return min(self.stall_report or math.inf, self.hang_timeout or math.inf)

    def is_an_eviction(self, number: int | None) -> bool:
        """A signal that ends only its own node. Ctrl-C and the like still end the job."""
        return self.survive_eviction and number == signal.SIGTERM

    def is_lost(self, silence: float, since_progress: float) -> bool:
        """Collectives that still complete prove a silent node's workers alive. They are sampled, hence the margin."""
        return silence > self.node_timeout and since_progress > 0.8 * self.node_timeout


OPTIONS: dict[str, Option] = {f.name: f.metadata["option"] for f in fields(Settings) if f.metadata}

GROUPS = {
    "Everyday options": (
        *("nproc_per_node", "max_restarts", "hang_timeout", "shutdown_timeout"),
        *("per_node", "per_worker", "module", "warm"),
    ),
    "Nodes, where the scheduler does not say": (
        *("nnodes", "node_rank", "master_addr", "master_port", "standalone", "rdzv_backend", "rdzv_endpoint"),
        *("rdzv_id", "rdzv_conf", "local_addr", "store_port", "join_timeout"),
    ),
    "Logs and monitoring": (
        *("log_dir", "tee", "redirects", "local_ranks_filter", "report", "events", "metrics_port"),
        *("stall_report", "slow_report", "check_numerics", "termination_log"),
    ),
    "Health checks": ("health_check", "health_check_timeout", "gpu_checks", "gpu_timeout"),
    "Restarts and signals": (
        *("max_repeats", "restart_window", "survive_eviction", "node_timeout", "rejoin_delay", "preload"),
        *("signals_to_handle", "exit_codes"),
    ),
    "Turning parts off": ("no_probe", "no_network_check", "no_template", "no_roll_call", "exec"),
}
"""The sections of --help and of the reference page, most used first. The last has every option that is in no other."""
GROUPS["torchrun's other options"] = tuple(x for x in OPTIONS if not any(x in names for names in GROUPS.values()))


def spelling(name: str) -> str:
    return "--" + name.replace("_", "-")
