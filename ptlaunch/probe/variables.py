"""The variables through which the launcher, and each probe, tell the probes below them where they stand."""

from __future__ import annotations

from collections.abc import Mapping

RUN_DIR = "_PTLAUNCH_RUN_DIR"
SLOT = "_PTLAUNCH_SLOT"
OWNER = "_PTLAUNCH_OWNER"
"""The process that speaks for the worker. Its children inherit the variable, and so know that they do not."""
UNDER_A_LAUNCHER = "_PTLAUNCH_UNDER_A_LAUNCHER"
"""Set if the nearest Python process above is a launcher."""
LOCAL_RANK_ABOVE = "_PTLAUNCH_LOCAL_RANK_ABOVE"
"""The LOCAL_RANK with which the nearest Python process above started."""
TORCHRUN = "_PTLAUNCH_TORCHRUN"
"""The `torchruns_mark` that the process above had."""
ADOPTING = "_PTLAUNCH_ADOPTING"
"""Set if the command starts its own ranks, so that any process may be one. It holds the attempt's number."""
GIVES_THE_SIZE = "_PTLAUNCH_GIVES_THE_SIZE"
"""Set if the command tells a launcher the number of nodes, so that a torchrun which it does not tell is meant alone."""
MUST_ASK = "_PTLAUNCH_MUST_ASK"
"""Set if a process must ask the launcher before it launches ranks or joins a world, which may contradict the plan."""
OTHERS_WAIT = "_PTLAUNCH_OTHERS_WAIT"
"""Set while the node's other workers wait for this one to look up its rank."""
STORE_PORT = "_PTLAUNCH_STORE_PORT"
"""The only port at which the job's torchrun hosts a store."""
ALONE = "_PTLAUNCH_ALONE"
"""Set if this is the only worker that the job has started."""
NUMERICS = "_PTLAUNCH_NUMERICS"
"""Set by --check-numerics."""

OF_THE_JOBS_WORKER = (MUST_ASK, OTHERS_WAIT, STORE_PORT, ALONE)
"""They mean nothing to the ranks of a launcher inside the command."""
OF_A_WORKER = (
    *(SLOT, OWNER, UNDER_A_LAUNCHER, LOCAL_RANK_ABOVE, TORCHRUN, ADOPTING, GIVES_THE_SIZE, NUMERICS),
    *OF_THE_JOBS_WORKER,
)

OF_A_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_RANK", "ROLE_WORLD_SIZE")
"""torchrun's. A program that reads one of them asks for its rank."""


def torchruns_mark(environ: Mapping[str, str]) -> str:
    """What differs for each worker that a torchrun starts, and what scripts leave alone. Empty if none has."""
    if "TORCHELASTIC_RUN_ID" not in environ or "TORCHELASTIC_ERROR_FILE" not in environ:
        return ""
    return f"{environ['TORCHELASTIC_RUN_ID']} {environ['TORCHELASTIC_ERROR_FILE']}"
