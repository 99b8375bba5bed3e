"""A DDP job on gloo, or on the simulator's NCCL if RIG_DIR is set: `slow_job.py CASE`. It runs until it is stopped.

A fault lasts while the file `trouble` exists. The last rank has it. Rank 0 prints `second N` as it trains.
"""

import ctypes
import itertools
import os
import random
import sys
import time

import torch
import torch.distributed as dist

CASE = sys.argv[1]
RANK, WORLD_SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
IS_LAST = RANK == WORLD_SIZE - 1
DEVICE = "cuda" if "RIG_DIR" in os.environ else "cpu"
STEP = float(os.environ.get("STEP", 0.05))
WARM_UP = float(os.environ.get("WARM_UP", 25))
VARIES = float(os.environ.get("VARIES", 0.05))
leaked = []
slow_steps = itertools.count()


def has(*cases):
    return CASE in cases and os.path.exists("trouble")


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 10**7

    def __getitem__(self, index):
        if has("slow-input", "slow-input-ahead") or (has("slow-input-of-one") and IS_LAST):
            time.sleep(3 * STEP)  # decodes
        return torch.ones(12)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.ones(12))

    def forward(self, x):
        compute(STEP)
        return (self.w * x).sum()


def compute(seconds):
    if CASE == "one-reads":  # the GPU does the work, and only rank 0 waits for it
        ctypes.CDLL(None).rig_kernel(ctypes.c_double(seconds))
        seconds /= 2
    if has("noisy") and random.random() < 0.1:
        time.sleep(random.expovariate(1 / seconds))
    if CASE not in ("noisy", "throttled"):
        time.sleep(seconds * random.uniform(1 - VARIES, 1 + VARIES))  # computes
        return
    until = time.thread_time() + seconds / 4
    while time.thread_time() < until:
        torch.ones(1000).sum()
    time.sleep(seconds / 2)


def upload():
    """A checkpoint that nothing in the stack gives away."""
    time.sleep(15 * STEP)


def score(model):
    with torch.no_grad():
        for batch in itertools.islice(torch.utils.data.DataLoader(Data()), 30):
            model(batch.to(DEVICE))


def after_a_step(step, age, model):
    if has("straggler", "straggler-unread", "straggler-compared") and IS_LAST:
        time.sleep(0.2 * STEP)  # dawdles
    if has("slowdown"):
        leaked.append(b"x" * 2**24 if len(leaked) < 10 else b"")
        time.sleep(3 * STEP)  # crawls
    if has("slow-input-ahead") and RANK == 0 and next(slow_steps) == 3:
        upload()  # meanwhile the other ranks' loaders get ahead
    if CASE == "warm-up" and age < WARM_UP:
        time.sleep(STEP * (2 if IS_LAST else 1))
    if has("checkpoint") and RANK == 0 and step % 25 == 0:
        upload()
    if has("evaluation") and RANK == 0 and step % 40 == 0:
        score(model.module)


def data_parallel():
    model = torch.nn.parallel.DistributedDataParallel(Net().to(DEVICE))
    loader = torch.utils.data.DataLoader(Data(), num_workers=int(os.environ.get("LOADERS", 0)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    began = time.monotonic()
    for step, batch in enumerate(loader):  # loads
        after_a_step(step, time.monotonic() - began, model)
        loss = model(batch.to(DEVICE, non_blocking=True))
        loss.backward()  # syncs on gloo
        optimizer.step()
        if CASE == "straggler-compared":
            is_nonzero = not not loss  # noqa: F841, SIM208 (it waits in no call with a name)
        elif CASE != "straggler-unread" and not (CASE == "one-reads" and RANK):
            loss.item()  # syncs on NCCL
        yield


def pipeline():
    """Its last stage takes twice as long as the others."""
    x = torch.ones(4, device=DEVICE)
    while True:
        if RANK and CASE == "pipeline":
            dist.recv(x, RANK - 1)
        elif RANK:
            dist.irecv(x, RANK - 1).wait()
        x.sum().item()
        compute(STEP if IS_LAST else STEP / 2)
        if not IS_LAST and CASE == "pipeline":
            dist.send(x, RANK + 1)
        elif not IS_LAST:
            dist.isend(x, RANK + 1).wait()
        dist.all_reduce(x)
        x.sum().item()
        yield


def main():
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    began, said = None, 0
    for _ in pipeline() if CASE.startswith("pipeline") else data_parallel():
        began = began or time.monotonic()
        while RANK == 0 and said < time.monotonic() - began - 1:
            said += 1
            print("second", said, flush=True)


if __name__ == "__main__":
    main()
