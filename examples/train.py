"""A small DDP training on synthetic data, for GPUs (NCCL) or CPUs (gloo).

It resumes from its checkpoint, and saves one when it gets SIGTERM. Each step's global batch depends only on the step's
number, so the result is the same however many workers there are, even if that changes on the way.

    ptlaunch --nproc-per-node 2 -- python examples/train.py
"""

import argparse
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

FEATURES, CLASSES, BATCH = 32, 4, 240


def say(text):
    sys.stdout.write(f"{text}\n")  # one write, so that the ranks' lines do not mix


def batch(step):
    teacher = torch.randn(FEATURES, CLASSES, generator=torch.Generator().manual_seed(0))
    inputs = torch.randn(BATCH, FEATURES, generator=torch.Generator().manual_seed(step))
    return inputs, (inputs @ teacher).argmax(1)


def save(path, **state):
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".tmp")
    torch.save(state, draft)
    draft.replace(path)  # a kill in the middle leaves the last checkpoint whole


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument(
        "--checkpoint", type=Path, default=Path("checkpoints/train.pt"), help="rank 0 reads and writes it"
    )
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--step-seconds", type=float, default=0, help="slow each step down, to watch a job")
    args = parser.parse_args()

    stop = []
    signal.signal(signal.SIGTERM, lambda *_: stop.append(True))
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    say(f"rank {rank} of {world} (local rank {os.environ['LOCAL_RANK']}) on {device}")

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(FEATURES, 64), nn.ReLU(), nn.Linear(64, CLASSES)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    saved = [None]
    if rank == 0 and args.checkpoint.exists():
        saved = [torch.load(args.checkpoint, map_location="cpu", weights_only=True)]
        say(f"resuming after step {saved[0]['step']}")
    dist.broadcast_object_list(saved)
    if saved[0]:
        model.load_state_dict(saved[0]["model"])
        optimizer.load_state_dict(saved[0]["optimizer"])
    parallel = nn.parallel.DistributedDataParallel(model)

    for step in range(saved[0]["step"] + 1 if saved[0] else 1, args.steps + 1):
        inputs, labels = (tensor[rank::world].to(device) for tensor in batch(step))
        loss = nn.functional.cross_entropy(parallel(inputs), labels, reduction="sum") / BATCH
        optimizer.zero_grad()
        (loss * world).backward()  # DDP averages the ranks' gradients
        optimizer.step()
        time.sleep(args.step_seconds)

        # The ranks get SIGTERM at different moments, and must agree on the step at which they stop.
        totals = torch.tensor([loss.item(), len(stop)], device=device)
        dist.all_reduce(totals)
        stopping = totals[1].item() > 0
        if rank == 0 and (stopping or step % args.save_every == 0 or step == args.steps):
            save(args.checkpoint, step=step, model=model.state_dict(), optimizer=optimizer.state_dict())
            say(f"step {step}: loss {totals[0].item():.4f} with {world} workers, saved")
        if stopping:
            say(f"rank {rank} stops after step {step}")
            break
    else:
        if rank == 0:
            say("training finished")
    del parallel  # if DDP outlives its group, freeing it can deadlock with gloo's threads
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
