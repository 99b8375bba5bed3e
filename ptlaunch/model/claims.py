"""What a platform says about the job, before any of it is trusted."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from ptlaunch.model import exits, values
from ptlaunch.model.finding import Finding, bad_setting

T = TypeVar("T")
_MOST_SHOWN = 300
"""So that the rest of a message fits in its line."""


@dataclass(frozen=True)
class Claim:
    """A value as text, with its origin. It is parsed only if chosen, so an overridden one cannot fail the job."""

    text: str
    source: str

    def __str__(self) -> str:
        shown = repr(self.text if len(self.text) <= _MOST_SHOWN else f"{self.text[:_MOST_SHOWN]}...")
        return f"{self.source}={shown}" if " " not in self.source else f"{shown} (from {self.source})"

    def parse(self, parser: Callable[[str], T], as_it_is: bool = False) -> T:
        try:
            return parser(self.text if as_it_is else values.clean(self.text))
        except ValueError as expected:
            hint = f"set it to {expected}"
            if "$" in self.text:
                hint += "; a reference in it was not expanded (Kubernetes expands $(NAME) only if NAME comes earlier)"
            code = exits.USAGE if self.source.startswith("--") else exits.CONFIG
            raise bad_setting(f"{self} is not valid", hint, code) from None


@dataclass(frozen=True)
class Task:
    """The scheduler starts one launcher per worker, and this is the place of this one on its machine."""

    local_rank: int
    source: str
    local_size: int | None = None
    machine_rank: int | None = None
    machines: int | None = None


@dataclass(frozen=True)
class Claims:
    """Leave None what the platform does not give: `plain.complete` tries RANK and its like, and then the plan asks."""

    platform: str
    nnodes: Claim | None = None
    node_rank: Claim | None = None
    master_addr: Claim | None = None
    master_port: Claim | None = None
    task: Task | None = None
    job: Claim | None = None
    """Tells this job from others. Two of them are compared only when they have the same source."""
    step: Claim | None = None
    """Tells it from the other jobs in its allocation, if it spans the step."""
    master_name: Claim | None = None
    """The operator's name for the master, which has the job's in it."""
    hosts: tuple[str, ...] = ()
    """Host names by node rank, where the platform lists them."""
    host_pattern: tuple[str, int] | None = None
    """Otherwise, node N is called `prefix + str(N + offset)`."""
    index_only: bool = False
    """The rank is a pod's index, which the independent pods of a sweep have as well."""
    kubernetes: bool = False
    address_hint: str = "set MASTER_ADDR to the name or address of node 0, the same on every node"
    dns_hint: str = "check the spelling of the name, and that this node's DNS or hosts file knows it"
    problem: Finding | None = None
    """Why the platform's values cannot be used. It is raised unless the user gives the job's size."""
    blank: tuple[str, ...] = ()
    """Variables that are set but empty."""
    warnings: tuple[Finding, ...] = ()
