"""Kubernetes LeaderWorkerSet."""

from ptlaunch.model.claims import Claim, Claims
from ptlaunch.platforms import pods
from ptlaunch.platforms.environment import Environment

NAME = "leaderworkerset"


def read(env: Environment) -> Claims | None:
    address = env.claim("LWS_LEADER_ADDRESS")
    if not address:
        return None
    leader = address.text.lower().partition(".")[0]
    rank = env.claim("LWS_WORKER_INDEX")
    if not rank and f"{env.short_name}-".startswith(f"{leader}-"):  # before 0.6
        rank = Claim(env.short_name[len(leader) + 1 :] or "0", "the pod's name")
    return Claims(
        NAME, env.claim("LWS_GROUP_SIZE"), rank, address, host_pattern=(f"{leader}-", 0), dns_hint=pods.DNS_HINT
    )
