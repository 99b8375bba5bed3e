"""The worker of `ptlaunch doctor --job`: `python -m ptlaunch.doctor.allreduce [--cpu]`.

It writes to the file that ALL_REDUCE_RESULT names. It is the one module that imports torch, and the launcher never
imports it.
"""

import json
import os
import socket
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ptlaunch.host import gpus

_COMPUTE_SECONDS = 0.5
_GPU_TIMEOUT = 30.0


def _times(action: Callable[[], object], repeats: int, device: Any) -> list[float]:
    """After one run that is not counted."""
    times = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        action()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return times[1:]


def _compute_speed(device: Any) -> float:
    """Operations a second, over long enough for throttling to show."""
    side = 4096 if device.type == "cuda" else 256
    matrix, times = torch.ones(side, side, device=device), list[float]()
    began = time.perf_counter()
    while time.perf_counter() - began < _COMPUTE_SECONDS:
        times += _times(lambda: matrix @ matrix, 4, device)
    return 2 * side**3 / statistics.mean(times)


def _link_speed(leaders: list[int], payload: Any, device: Any) -> float | None:
    """This node's better link to its two neighbours. An all-reduce cannot tell who is slow: it is as slow for all."""
    rank, best = dist.get_rank(), None
    links = list(zip(leaders, [*leaders[1:], leaders[0]], strict=True)) if len(leaders) > 1 else []
    for pairs in (links[:-1:2], links[1:-1:2], links[-1:]):  # within a round, no node is in two pairs
        dist.barrier()
        for pair in (pair for pair in pairs if rank in pair):

            def round_trip(pair: tuple[int, int] = pair) -> None:
                for move in (dist.send, dist.recv) if rank == pair[0] else (dist.recv, dist.send):
                    move(payload, sum(pair) - rank)

            best = max(best or 0.0, 2 * payload.nbytes / min(_times(round_trip, 3, device)))
    return best


def _has_gpus() -> bool:
    """`is_available` at most warns of a broken CUDA. So if there should be a GPU, CUDA is made to say what is wrong."""
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    if gpus.hidden_on_purpose(mask):
        return False
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return True
    has_failed = any("CUDA initialization" in str(complaint.message) for complaint in complaints)
    if has_failed or gpus.count(mask, _GPU_TIMEOUT, print).visible:
        torch.cuda.init()
        raise RuntimeError("the driver shows a GPU, but CUDA finds none")
    return False


def main(result_file: str, may_use_gpus: bool) -> None:
    on_gpu = may_use_gpus and _has_gpus()
    device = (
        torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        if on_gpu
        else torch.device("cpu")
    )
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    rank, world = dist.get_rank(), dist.get_world_size()

    large = torch.full((2**24 if on_gpu else 2**18,), rank + 1, device=device, dtype=torch.int64)
    dist.all_reduce(large)
    if wrong := int((large != world * (world + 1) // 2).sum()):
        raise ArithmeticError(f"all_reduce gave the wrong sum in {wrong} of {large.numel()} elements")
    small = torch.zeros(1, device=device)
    latency = statistics.median(_times(lambda: dist.all_reduce(small), 30, device))
    bandwidth = large.nbytes / statistics.median(_times(lambda: dist.all_reduce(large.zero_()), 3, device))

    def gathered(value: object) -> list[Any]:
        values: list[Any] = [None] * world
        dist.all_gather_object(values, value)
        return values

    node = int(os.environ["GROUP_RANK"])
    nodes = gathered(node)
    leaders = [nodes.index(number) for number in sorted(set(nodes))]
    own = {"rank": rank, "node_rank": node, "host": socket.gethostname()}
    # The better of two rounds, so that a passing load does not make a node look slow.
    rounds = [(_compute_speed(device), _link_speed(leaders, large, device) or 0) for _ in range(2)]
    compute, link = map(max, zip(*rounds, strict=True))
    ranks = gathered(own | {"compute": compute, "link": link or None})
    with open(f"{result_file}.{rank}", "w") as file:
        json.dump({"backend": dist.get_backend(), "latency": latency, "bandwidth": bandwidth, "ranks": ranks}, file)
    os.replace(file.name, result_file)
    if not on_gpu:
        # In torch 2.4, freeing a gloo group joins its threads under the GIL, which one may need to free a tensor.
        os._exit(0)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(os.environ["ALL_REDUCE_RESULT"], may_use_gpus="--cpu" not in sys.argv[1:])
