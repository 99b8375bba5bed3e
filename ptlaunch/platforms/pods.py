"""What Kubernetes workloads have in common: numbered pods under a headless Service."""

import re

from ptlaunch.model.claims import Claim
from ptlaunch.platforms.environment import Environment

DNS_HINT = (
    "the master's pod may not be running yet; if it is, check that a headless Service (clusterIP: None) selects it and "
    "is named in its subdomain, and that no readiness probe hides it (set publishNotReadyAddresses: true)"
)


def split_ordinal(name: str) -> tuple[str, int] | None:
    """`trainer-12` gives `("trainer-", 12)`."""
    match = re.fullmatch(r"(.+-)([0-9]+)", name)
    return (match[1], int(match[2])) if match else None


def named_master(env: Environment) -> str:
    """The first label of the master's name, where a variable gives one."""
    return re.split(r"[.:]", env.text("PTLAUNCH_MASTER_ADDR", "PET_MASTER_ADDR", "MASTER_ADDR").lower())[0]


def sibling(env: Environment, name: str) -> Claim | None:
    """Another pod under this pod's subdomain, which the kubelet writes to the hosts file."""
    match = re.search(rf"\s{re.escape(env.short_name)}\.([a-z0-9-]+)\.[a-z0-9-]+\.svc\b", env.read("/etc/hosts") or "")
    return Claim(f"{name}.{match[1]}", "the pod's host name and subdomain") if match else None
