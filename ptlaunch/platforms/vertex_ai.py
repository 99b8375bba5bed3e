"""Google Vertex AI. Pools 0 and 1 train; pools 2 and 3 hold reduction servers and evaluators."""

from ptlaunch.model import values
from ptlaunch.model.claims import Claim, Claims
from ptlaunch.model.finding import bad_setting
from ptlaunch.platforms.environment import Environment, json_of

NAME = "vertex-ai"
_TRAINERS = ("workerpool0", "chief", "master", "workerpool1", "worker")


def read(env: Environment) -> Claims | None:
    claim = env.claim("CLUSTER_SPEC")
    if not claim:
        return None
    spec = json_of(claim)
    try:
        places = [(pool, index) for pool in _TRAINERS for index in range(len(spec["cluster"].get(pool, ())))]
        addresses = [values.host_and_port(spec["cluster"][pool][index]) for pool, index in places]
        rank = places.index((spec["task"]["type"], int(spec["task"]["index"])))
    except (AttributeError, LookupError, TypeError, ValueError):
        raise bad_setting(
            f"{claim} does not place this replica in worker pool 0 or 1",
            "run ptlaunch only in those two pools, or give --nnodes, --node-rank and --master-addr",
        ) from None
    host, port = addresses[0]
    return Claims(
        NAME,
        Claim(str(len(places)), claim.source),
        Claim(str(rank), claim.source),
        Claim(host, claim.source),
        Claim(str(port), claim.source) if port and len(places) > 1 else None,
        job=env.claim("CLOUD_ML_JOB_ID"),
        hosts=tuple(name for name, _ in addresses),
    )
