"""A DDP job that counts in steps: `steps_job.py [OPTION...]`. It runs on gloo, or with `--device cuda` on NCCL.

Steps count from 1. A fault comes to the last rank, in the first `--faults` attempts. Rank 0 prints `took USE SECONDS`
for what it knows to have happened, and at the end a digest of its weights.
"""

import argparse
import contextlib
import gc
import hashlib
import os
import signal
import subprocess
import time

import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--device", default="cpu")
parser.add_argument("--backend", default="gloo")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--step", type=float, default=0.02, help="seconds")
parser.add_argument("--optimizer", default="adam")
parser.add_argument("--scheduler", choices=["step", "epoch"])
parser.add_argument("--save-every", type=int, default=0)
parser.add_argument("--save", type=float, default=0.0, help="seconds")
parser.add_argument("--resume", choices=["all", "weights", "nothing"], default="all")
parser.add_argument("--fault", default="")
parser.add_argument("--at", type=int, nargs="+", default=[25], help="for each attempt")
parser.add_argument("--faults", type=int, default=1)
parser.add_argument("--pause", type=float, default=10_000, help="seconds")
parser.add_argument("--style", default="")
parser.add_argument("--hold", action="store_true", help="train on until the file `finish` exists")
ARGS = parser.parse_args()

RANK, WORLD_SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
ATTEMPT = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
IS_LAST = RANK == WORLD_SIZE - 1
FAULTY_STEP = ARGS.at[min(ATTEMPT, len(ARGS.at) - 1)] if ARGS.faults > ATTEMPT else None


def say(*words):
    if RANK == 0:
        os.write(1, (" ".join(map(str, words)) + "\n").encode())


@contextlib.contextmanager
def timed(use):
    began = time.monotonic()
    yield
    say("took", use, time.monotonic() - began)


class Layer(nn.Module):
    """It multiplies no matrices, which the simulator cannot. Its buffer differs from rank to rank."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(1, 16)), nn.Parameter(torch.zeros(16))
        self.register_buffer("seen", torch.zeros(16))

    def forward(self, inputs):
        self.seen.copy_(inputs.detach()[0])
        return (inputs * self.weight + self.bias).tanh()


def make_optimizer(weights):
    if ARGS.optimizer == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer(weights, torch.optim.Adam, lr=0.01)
    kinds = {
        "adam": lambda: torch.optim.AdamW(weights, lr=0.01),
        "fused": lambda: torch.optim.AdamW(weights, lr=0.01, fused=True),
        "sgd": lambda: torch.optim.SGD(weights, lr=0.01),
        "momentum": lambda: torch.optim.SGD(weights, lr=0.01, momentum=0.9),
    }
    return kinds[ARGS.optimizer]()


def wrap(net):
    if ARGS.style == "sharded":
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        return fully_shard(net, mesh=init_device_mesh(ARGS.device, (WORLD_SIZE,)))
    return nn.parallel.DistributedDataParallel(net)


def save_checkpoint(state):
    torch.save(state, "draft.pt")
    time.sleep(ARGS.save)
    os.replace("draft.pt", "checkpoint.pt")


def resume(net, optimizer, scheduler):
    if ARGS.resume == "nothing" or not os.path.exists("checkpoint.pt"):
        return 0
    state = torch.load("checkpoint.pt")
    net.load_state_dict(state["net"])
    if ARGS.resume == "all":
        optimizer.load_state_dict(state["optimizer"])
        if scheduler:
            scheduler.load_state_dict(state["scheduler"])
    return state["step"]


def evaluate():
    time.sleep(ARGS.pause)


def save_slowly():
    time.sleep(ARGS.pause)


def score(net, inputs):
    """An evaluation that no name gives away."""
    until = time.monotonic() + ARGS.pause
    with torch.no_grad():
        while time.monotonic() < until:
            net(inputs.repeat(512, 1))


def judge(net, inputs):
    """Another, which is asleep whenever it is seen."""
    with torch.no_grad():
        for _ in range(int(ARGS.pause)):
            net(inputs)
            time.sleep(1)


def provoke(fault, net, inputs):
    if fault == "raise":
        raise ValueError(f"a bad batch of {time.time()} bytes")
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "hang":
        time.sleep(ARGS.pause)  # hangs
    if fault == "child":
        subprocess.run(["timeout", str(ARGS.pause), "sh", "-c", "while :; do :; done"])
    if fault == "nan":
        inputs[0, 0] = float("nan")
    if fault == "inf-weight":
        net[2].weight.data[0, 0] = float("inf")
    if fault == "nudge":
        net[2].weight.data[0, 0] += 1e-3
    if fault == "hang-without-gradients":
        with torch.no_grad():
            time.sleep(ARGS.pause)  # stands
    pauses = {"evaluate": evaluate, "save": save_slowly}
    pauses |= {"score": lambda: score(net, inputs), "judge": lambda: judge(net, inputs)}
    pauses.get(fault, lambda: None)()


def one_step(step, net, model, optimizer, scaler):
    inputs = torch.randn(8, 16).to(ARGS.device)
    if step == FAULTY_STEP and (IS_LAST or ARGS.fault == "hang-all"):
        provoke(ARGS.fault.removesuffix("-all"), net, inputs)
    time.sleep(ARGS.step)
    optimizer.zero_grad()
    with model.no_sync() if ARGS.style == "local-sgd" else contextlib.nullcontext():
        loss = (net if ARGS.style == "module" else model)(inputs).square().mean()
        scaler.scale(loss * (1e38 if ARGS.style == "scaler" and step % 7 == 0 else 1)).backward()
    scaler.step(optimizer)
    scaler.update()
    if ARGS.style == "local-sgd" and step % 10 == 0:
        for weight in net.parameters():
            dist.all_reduce(weight.data.div_(WORLD_SIZE))
    loss.item()


def is_told_to_finish():
    told = torch.tensor(float(os.path.exists("finish")))
    dist.all_reduce(told)
    return bool(told)


def train():
    torch.manual_seed(0)
    net = nn.Sequential(Layer(), Layer(), Layer()).to(ARGS.device)
    model, scaler = wrap(net), torch.amp.GradScaler(ARGS.device, enabled=ARGS.style == "scaler")
    optimizer = make_optimizer(list(model.parameters()))
    scheduler = ARGS.scheduler and torch.optim.lr_scheduler.StepLR(optimizer, 1000)
    step = resume(net, optimizer, scheduler)
    torch.manual_seed(1 + RANK)
    while (step := step + 1) <= ARGS.steps or (ARGS.hold and not is_told_to_finish()):
        with timed(f"step-{step}"):
            one_step(step, net, model, optimizer, scaler)
        if ARGS.scheduler == "step" or (scheduler and step % 10 == 0):
            scheduler.step()
        if RANK == 0 and ARGS.save_every and step % ARGS.save_every == 0:
            state = {"net": net.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            with timed("saving"):
                save_checkpoint(state | {"scheduler": scheduler and scheduler.state_dict()})
    weights = [getattr(weight, "_local_tensor", weight).detach().cpu().tolist() for weight in net.parameters()]
    say("weights", hashlib.sha256(repr(weights).encode()).hexdigest())


if __name__ == "__main__":
    if ARGS.device == "cuda":
        os.environ |= {"NCCL_HOSTID": f"host-of-rank-{RANK}", "NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("cpu:gloo,cuda:nccl" if ARGS.device == "cuda" else ARGS.backend)
    train()
    gc.collect()  # a model that outlives the group keeps gloo's threads, which can abort Python's exit
    dist.barrier()
    dist.destroy_process_group()
