"""Kubeflow Trainer v2. It sets PET_* variables, which are read as settings."""

import re

from ptlaunch.model.claims import Claim, Claims
from ptlaunch.platforms import pods
from ptlaunch.platforms.environment import Environment

NAME = "kubeflow-trainjob"


def read(env: Environment) -> Claims | None:
    match = re.fullmatch(r"(.+)-node-0-[0-9]+", env.short_name)
    if not (match and env.claim("PET_NODE_RANK") and env.claim("JOB_COMPLETION_INDEX")):
        return None
    job = match[1]
    return Claims(
        NAME,
        master_addr=Claim(f"{job}-node-0-0.{job}", "the pod's name"),
        host_pattern=(f"{job}-node-0-", 0),
        dns_hint=pods.DNS_HINT,
    )
