"""Which GPU each rank uses. NVML cannot say, since inside a container it gives the host's process ids."""

from collections.abc import Sequence

from ptlaunch.host import gpus
from ptlaunch.model.hardware import Gpu
from ptlaunch.model.plan import Plan
from ptlaunch.workers.rank import Rank


def by_rank(ranks: Sequence[Rank], devices: Sequence[Gpu], plan: Plan) -> dict[int, Gpu]:
    """Takes each rank to use the GPU of its local rank, among those that its CUDA_VISIBLE_DEVICES shows it.

    `ranks` are all of this node's, in order, and `devices` all that the driver lists.
    """
    found = {}
    for position, rank in enumerate(ranks):
        mask = rank.gpu_mask or plan.environment.get("CUDA_VISIBLE_DEVICES")
        if visible := gpus.visible(devices, mask, plan.host.gpus.driver):
            found[rank.rank] = visible[(position if rank.local_rank is None else rank.local_rank) % len(visible)]
    return found
