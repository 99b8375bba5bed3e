"""What scripts that run on the simulator share: set-up, a model, a training loop, and the faults to inject."""

import ctypes
import datetime
import os
import time

import torch
import torch.distributed as dist

RANK = int(os.environ.get("RANK", 0))
LOCAL_RANK = int(os.environ.get("LOCAL_RANK", 0))
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))
IS_LAST = RANK == WORLD_SIZE - 1
FAULTY_STEP = int(os.environ.get("AT", 5))
ENDLESS = 10**6

_FEATURES = 12
_simulator = ctypes.CDLL(None)  # it is preloaded, so its functions are among the process's own


def start():
    """Take this rank's GPU and join the process group. Returns a small tensor on that GPU."""
    torch.cuda.set_device(LOCAL_RANK)
    options = {"timeout": datetime.timedelta(seconds=int(os.environ.get("TIMEOUT", 600)))}
    if os.environ.get("EAGER"):
        options["device_id"] = torch.device("cuda", LOCAL_RANK)
    dist.init_process_group(os.environ.get("BACKEND", "nccl"), **options)
    if name := os.environ.get("BACKENDS_NAME"):
        type(dist.group.WORLD._get_backend(torch.device("cuda"))).__name__ = name
    return torch.ones(4, device="cuda")


def finish():
    """Leave the process group, and say so on rank 0."""
    dist.destroy_process_group()
    if RANK == 0:
        print("finished", flush=True)


def announce_fault():
    """Say on rank 0 that the fault begins now."""
    if RANK == 0:
        print(f"FAULT at {time.time():.0f}", flush=True)


def settle(seconds=0.3):
    """Wait for the GPU, and then long enough for torch's watchdog to see that every collective has ended."""
    torch.cuda.synchronize()
    time.sleep(seconds)


def warm_up(x, groups=(None,)):
    """Complete one all-reduce in each group, so that its communicator exists, and then announce the fault."""
    for group in groups:
        dist.all_reduce(x, group=group)
    settle()
    announce_fault()


def forever():
    """Sleep for longer than any test waits."""
    time.sleep(10_000)


def kernel(seconds):
    """Queue a kernel that runs for that long."""
    _simulator.rig_kernel(ctypes.c_double(seconds))


def gpu_error(code):
    """Queue a sticky CUDA error, behind a short kernel so that the host has moved on when it strikes."""
    kernel(0.3)
    _simulator.rig_gpu_error(code)


def net_down():
    """Cut this rank off, so that its collectives no longer end. Those already queued end first."""
    settle(0.5)
    _simulator.rig_net_down()


def nccl_error(code, text):
    """Make this rank's communicators report an asynchronous error, with `text` as NCCL's last error."""
    _simulator.rig_nccl_error(code, text.encode())


def nccl_init_error(code, text):
    """Make the set-up of this rank's further communicators fail, with `text` as NCCL's last error."""
    _simulator.rig_nccl_init_error(code, text.encode())


def synchronize_holding_gil():
    """Wait for the GPU as an extension does that never releases the GIL."""
    ctypes.PyDLL(None).cudaDeviceSynchronize()


class Net(torch.nn.Module):
    """A model with no matrix product, since the simulator has no cuBLAS."""

    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.ones(_FEATURES))

    def forward(self, x):
        return (self.w * x).sum()


class Data(torch.utils.data.Dataset):
    """Endless samples. If `stuck`, the one for the faulty step never comes."""

    def __init__(self, stuck=False):
        self.stuck = stuck

    def __len__(self):
        return ENDLESS

    def __getitem__(self, index):
        if self.stuck and index == FAULTY_STEP:
            forever()
        return torch.ones(_FEATURES)


def ddp_model():
    return torch.nn.parallel.DistributedDataParallel(Net().cuda())


def fsdp_model():
    from torch.distributed.fsdp import fully_shard  # slow to import, and few scripts need it

    model = Net().cuda()
    fully_shard(model)
    return model


def train(model, *, steps=ENDLESS, stuck_loader=False, logs=True, fault=None, wrap_loss=None, after_backward=None):
    """Run an ordinary training loop, which announces the fault as the faulty step begins.

    In that step alone it calls `fault()` before the forward pass, `wrap_loss(loss)` after it, and `after_backward()`.
    A rank that `logs` reads its loss in every step, and so waits for the GPU. One that does not runs ahead.
    """
    loader = torch.utils.data.DataLoader(Data(stuck=stuck_loader), pin_memory=False)
    for step, batch in enumerate(loader):
        if step == steps:
            break
        faulty = step == FAULTY_STEP
        if faulty:
            announce_fault()
        if faulty and fault:
            fault()
        loss = model(batch.to("cuda", non_blocking=True))
        if faulty and wrap_loss:
            loss = wrap_loss(loss)
        loss.backward()
        if faulty and after_backward:
            after_backward()
        if logs:
            loss.item()
        time.sleep(0.02)
