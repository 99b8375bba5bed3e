"""AWS Batch multi-node jobs. Only the main node's address is known, so it is rank 0 whatever its index."""

from ptlaunch.model.claims import Claim, Claims
from ptlaunch.platforms.environment import Environment

NAME = "aws-batch"


def read(env: Environment) -> Claims | None:
    size = env.claim("AWS_BATCH_JOB_NUM_NODES")
    if not size:
        return None
    index, main = env.number("AWS_BATCH_JOB_NODE_INDEX"), env.number("AWS_BATCH_JOB_MAIN_NODE_INDEX")
    rank, address = None, env.claim("AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS")
    if index is not None and main is not None:
        rank = Claim(str(0 if index == main else index + (index < main)), "AWS_BATCH_JOB_NODE_INDEX")
        if index == main and not address:
            address = Claim("localhost", "being the main node")
    job = env.text("AWS_BATCH_JOB_ID").partition("#")[0]
    return Claims(NAME, size, rank, address, job=Claim(job, "AWS_BATCH_JOB_ID") if job else None)
