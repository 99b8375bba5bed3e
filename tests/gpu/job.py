"""job.py CASE: ordinary training with one fault, with every rank on GPU 0. Without a GPU it runs on gloo.

"Last" is the highest rank. A healthy case trains until the file `finish` exists.
"""

import gc
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

RANK, WORLD_SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
IS_LAST = RANK == WORLD_SIZE - 1
ON_A_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_A_GPU else torch.device("cpu")
FAULTY_STEP = 5
CYCLES_PER_SECOND = 1.7e9
LONG = 12
"""Seconds, and more than the tests' limits."""


def forever():
    time.sleep(10_000)


def wait_for_the_gpu():
    torch.zeros(1, device=DEVICE).item()


def kernel(seconds):
    torch.cuda._sleep(int(seconds * CYCLES_PER_SECOND))


def compute(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        sum(range(10**5))


class Data(torch.utils.data.Dataset):
    def __init__(self, on_the_faulty_step):
        self._on_the_faulty_step = on_the_faulty_step

    def __len__(self):
        return 10**9

    def __getitem__(self, index):
        if index == FAULTY_STEP:
            self._on_the_faulty_step()
        return torch.ones(64)


def is_told_to_finish():
    told = torch.tensor(float(os.path.exists("finish")), device=DEVICE)
    dist.all_reduce(told)
    return bool(told)


def ddp(model):
    return nn.parallel.DistributedDataParallel(model)


def fsdp(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=init_device_mesh(DEVICE.type, (WORLD_SIZE,)))


def compiled(model):
    return torch.compile(ddp(model), mode="reduce-overhead")


def train(wrap=ddp, on_all=lambda: None, on_last=lambda: None):
    """The two calls are made as the faulty step's batch is loaded."""
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 4)).to(DEVICE))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    data = Data(lambda: (on_all(), IS_LAST and on_last()))
    for step, inputs in enumerate(torch.utils.data.DataLoader(data)):
        optimizer.zero_grad()
        loss = model(inputs.to(DEVICE)).square().mean()
        loss.backward()
        optimizer.step()
        loss.item()
        if step == FAULTY_STEP - 1:
            print("training", flush=True)
        if step > FAULTY_STEP and is_told_to_finish():
            return
        time.sleep(0.02)


def warmed_up():
    x = torch.ones(4, device=DEVICE)
    dist.all_reduce(x)
    wait_for_the_gpu()
    print("training", flush=True)
    return x


def without_last(call):
    x = warmed_up()
    if IS_LAST:
        forever()
    call(x)
    wait_for_the_gpu()


def exchange(x):
    send = dist.P2POp(dist.isend, x, (RANK + 1) % WORLD_SIZE)
    receive = dist.P2POp(dist.irecv, x.clone(), (RANK - 1) % WORLD_SIZE)
    for work in dist.batch_isend_irecv([send, receive]):
        work.wait()
    wait_for_the_gpu()


def transfers():
    exchange(warmed_up())
    without_last(exchange)


def replay(while_capturing=lambda: None, on_last=lambda: None):
    x, graph = warmed_up(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(x)
        while_capturing()
    for step in range(100):
        if IS_LAST and step == FAULTY_STEP:
            on_last()
        graph.replay()
        wait_for_the_gpu()
    while not is_told_to_finish():
        time.sleep(0.02)


def index_out_of_range():
    torch.ones(4, device=DEVICE)[torch.tensor([99], device=DEVICE)].sum().item()


CASES = {
    "healthy": train,
    "healthy_fsdp": lambda: train(fsdp),
    "healthy_compiled": lambda: train(compiled),
    "healthy_long_work": lambda: train(on_all=lambda: compute(LONG)),
    "healthy_long_kernel": lambda: train(on_all=lambda: (kernel(LONG / WORLD_SIZE), wait_for_the_gpu())),
    "healthy_slow_capture": lambda: replay(while_capturing=lambda: compute(LONG)),
    "loader": lambda: train(on_last=forever),
    "fsdp_loader": lambda: train(fsdp, on_last=forever),
    "compiled_loader": lambda: train(compiled, on_last=forever),
    "barrier": lambda: without_last(lambda _: dist.barrier()),
    "transfers": transfers,
    "graph": lambda: replay(on_last=forever),
    "frozen": lambda: train(on_last=lambda: os.kill(os.getpid(), signal.SIGSTOP)),
    "raise": lambda: train(on_last=lambda: int("no number")),
    "kill": lambda: train(on_last=lambda: os.kill(os.getpid(), signal.SIGKILL)),
    "oom": lambda: train(on_last=lambda: torch.empty(2**40, device=DEVICE)),
    "assert": lambda: train(on_last=index_out_of_range),
}

if __name__ == "__main__":
    # NCCL refuses two ranks on one GPU only if it takes them to be on one host.
    os.environ |= {"NCCL_HOSTID": f"host-of-rank-{RANK}", "NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    if ON_A_GPU:
        torch.cuda.set_device(DEVICE)
        dist.init_process_group("nccl", device_id=DEVICE)
    else:
        dist.init_process_group("gloo")
    CASES[sys.argv[1]]()
    gc.collect()  # if DDP outlives its group, freeing it can deadlock with gloo's threads
    dist.destroy_process_group()
    print("finished", flush=True)
