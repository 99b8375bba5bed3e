"""SkyPilot."""

from ptlaunch.model.claims import Claim, Claims
from ptlaunch.platforms.environment import Environment

NAME = "skypilot"


def read(env: Environment) -> Claims | None:
    listed = env.claim("SKYPILOT_NODE_IPS")
    if not listed:
        return None
    hosts = tuple(listed.text.split())
    return Claims(
        NAME,
        env.claim("SKYPILOT_NUM_NODES") or Claim(str(len(hosts)), listed.source),
        env.claim("SKYPILOT_NODE_RANK"),
        Claim(hosts[0], listed.source),
        hosts=hosts,
    )
