"""Azure Machine Learning, with its PyTorch or its MPI distribution."""

from dataclasses import replace

from ptlaunch.model import values
from ptlaunch.model.claims import Claim, Claims
from ptlaunch.platforms import mpi, plain
from ptlaunch.platforms.environment import Environment

NAME = "azure-ml"


def read(env: Environment) -> Claims | None:
    master = env.claim("AZ_BATCH_MASTER_NODE")
    if not (master or env.claim("AZUREML_RUN_ID") or (env.text("MASTER_PORT") == "6105" and env.claim("NODE_RANK"))):
        return None
    claims = mpi.read(env) or plain.per_process(env, NAME) or Claims(NAME)
    if master:  # its port is Azure Batch's own
        claims = replace(claims, master_addr=Claim(master.parse(values.host_and_port)[0], master.source))
    return replace(claims, platform=NAME)
