"""One module per scheduler. Each has `read(env)`, which gives its claims, or None if it is not the platform."""

from ptlaunch.model.claims import Claims
from ptlaunch.model.finding import LaunchError
from ptlaunch.platforms import (
    aws_batch,
    azure_ml,
    indexed_job,
    leader_worker_set,
    mpi,
    plain,
    pytorchjob,
    sagemaker,
    skypilot,
    slurm,
    statefulset,
    trainjob,
    vertex_ai,
    volcano,
)
from ptlaunch.platforms.environment import Environment

# Innermost first: mpirun runs inside Slurm, which may itself run inside Kubernetes.
_PLATFORMS = (
    azure_ml,
    mpi,
    slurm,
    sagemaker,
    vertex_ai,
    skypilot,
    aws_batch,
    leader_worker_set,
    volcano,
    trainjob,
    indexed_job,
    pytorchjob,
    statefulset,
    plain,
)


def detect(env: Environment) -> Claims:
    for platform in _PLATFORMS:
        try:
            claims: Claims | None = platform.read(env)
        except LaunchError as error:
            claims = Claims(platform.NAME, problem=error.finding)
        if claims:
            return plain.complete(claims, env)
    return plain.complete(Claims("local"), env)
