"""Kubernetes Indexed Job, and JobSet, which is made of them."""

import re

from ptlaunch.model.claims import Claims
from ptlaunch.model.finding import bad_setting
from ptlaunch.platforms import plain, pods
from ptlaunch.platforms.environment import Environment

NAME = "kubernetes-indexed-job"


def read(env: Environment) -> Claims | None:
    index = env.claim("JOB_COMPLETION_INDEX")
    if not index:
        return None
    explicit = env.claim("PTLAUNCH_NODE_RANK", "PET_NODE_RANK", *plain.RANK)
    pod = pods.split_ordinal(env.pod_name)
    stem = pod[0] if pod and str(pod[1]) == index.text else None
    child = pods.split_ordinal(stem[:-1]) if stem else None
    in_later_child = bool(child and child[1] > 0 and _is_a_jobsets(env, *child))
    if in_later_child and not explicit:
        error = bad_setting(
            f"{index} is not a node rank: it starts again in each Job of a JobSet, and {env.short_name} is not in the"
            " first",
            "use one Job (replicas: 1) with a pod for each node, or set PET_NODE_RANK",
        )
        return Claims("jobset", problem=error.finding)
    if stem and not explicit and (master := _master_in_another_job(env, stem)):
        error = bad_setting(
            f"{index} is not a node rank: the master, {master}, is in another Job, and has index 0 there",
            "give each pod of this Job PET_NODE_RANK, one more than its index, or use one Job with a pod for each node",
        )
        return Claims("jobset", problem=error.finding)
    return Claims(
        "jobset" if child and (child[1] == 0 or in_later_child) else NAME,
        node_rank=env.claim(*plain.RANK) or index,
        master_addr=pods.sibling(env, f"{stem}0") if stem else None,
        host_pattern=(stem, 0) if stem and not explicit else None,
        index_only=not explicit,
        address_hint="add a headless Service and name it in the pod's subdomain, or set MASTER_ADDR to JOB-0.SERVICE",
        dns_hint=pods.DNS_HINT,
    )


def _master_in_another_job(env: Environment, stem: str) -> str | None:
    """The master's name, if it is the first pod of another Job, as a JobSet's leader is to its workers."""
    master = pods.named_master(env)
    address = env.text("PTLAUNCH_MASTER_ADDR", "PET_MASTER_ADDR", "MASTER_ADDR").lower()
    is_under_own_subdomain = f"{address}.".startswith(f"{master}.{pods.subdomain(env)}.")  # and so is no Service
    is_of_a_jobset = re.fullmatch(r".+-[0-9]+-0", master) and master.partition("-")[0] == stem.partition("-")[0]
    is_a_first_pod = is_of_a_jobset or (is_under_own_subdomain and master.endswith("-0"))
    return master if is_a_first_pod and not master.startswith(stem) and not stem.startswith(master[:-1]) else None


def _is_a_jobsets(env: Environment, stem: str, number: int) -> bool:
    """For a Job called `stem` and `number`. A JobSet calls them SET-REPLICATEDJOB-N, under the subdomain SET."""
    if master := pods.named_master(env):
        return master == f"{stem}0-0"
    size = env.text("PTLAUNCH_NNODES", "PET_NNODES", *plain.SIZE)
    is_named_so = re.fullmatch(rf"{pods.subdomain(env)}-.+-", stem) is not None
    return is_named_so and size.isdecimal() and number < int(size[:9])
