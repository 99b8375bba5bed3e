"""job.py CASE: ordinary NCCL training code with one fault, to run on the simulator.

Each case's docstring states the truth that a diagnosis should find. "Last" is the highest rank.
"""

import argparse
import os
import time

import rig
import torch
import torch.distributed as dist

PAUSE = float(os.environ.get("PAUSE", 15))

# Values of cudaError_t and ncclResult_t.
CUDA_ECC_UNCORRECTABLE = 214
CUDA_NVLINK_UNCORRECTABLE = 220
CUDA_ILLEGAL_ADDRESS = 700
CUDA_ASSERT = 710
NCCL_SYSTEM_ERROR = 2
NCCL_REMOTE_ERROR = 6

CASES = {}


def case(name):
    def register(function):
        CASES[name] = function
        return function

    return register


# Nothing is wrong


@case("healthy")
def healthy():
    """Nothing is wrong."""
    rig.start()
    rig.train(rig.ddp_model(), steps=20)


class SlowBackward(torch.autograd.Function):
    """Pauses in the backward pass, as torch.compile does when it compiles the backward graph on first use."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(PAUSE)
        return gradient


@case("compile_backward")
def compile_backward():
    """Nothing is wrong: every rank pauses in one backward pass."""
    rig.start()
    rig.train(rig.ddp_model(), steps=20, wrap_loss=SlowBackward.apply)


def send_to_rank0(x, rank1_delay):
    if rig.RANK == 0:
        works = [dist.irecv(x, 1), dist.irecv(x.clone(), 2)]
    else:
        if rig.RANK == 1:
            time.sleep(rank1_delay)
        works = [dist.isend(x, 0)]
    for work in works:
        work.wait()
    torch.cuda.synchronize()


@case("p2p_healthy")
def p2p_healthy():
    """Nothing is wrong (3 ranks): two transfers end out of order, then every rank does long work of its own."""
    x = rig.start()
    send_to_rank0(x, rank1_delay=0)
    send_to_rank0(x, rank1_delay=1)
    rig.announce_fault()
    time.sleep(PAUSE)


# A rank is absent


@case("loader")
def loader():
    """Last is stuck in its data loader, under DDP."""
    rig.start()
    rig.train(rig.ddp_model(), stuck_loader=rig.IS_LAST)


@case("fsdp")
def fsdp():
    """Last is stuck in its data loader, under FSDP."""
    rig.start()
    rig.train(rig.fsdp_model(), stuck_loader=rig.IS_LAST)


@case("gil")
def gil():
    """Last is stuck in its data loader, and rank 1 waits for it with the GIL held."""
    rig.start()
    after_backward = rig.synchronize_holding_gil if rig.RANK == 1 else None
    rig.train(rig.ddp_model(), stuck_loader=rig.IS_LAST, after_backward=after_backward)


@case("late_init")
def late_init():
    """Last never reaches init_process_group."""
    torch.cuda.set_device(rig.LOCAL_RANK)
    rig.announce_fault()
    if rig.IS_LAST:
        rig.forever()
    rig.start()
    rig.train(rig.ddp_model())


@case("constructor")
def constructor():
    """Last never reaches DDP's constructor, as if it were still loading the model."""
    rig.start()
    rig.announce_fault()
    if rig.IS_LAST:
        rig.forever()
    rig.train(rig.ddp_model())


@case("barrier")
def barrier():
    """Last never comes to a barrier."""
    x = rig.start()
    rig.warm_up(x)
    if rig.IS_LAST:
        rig.forever()
    dist.barrier()


@case("funcol")
def funcol():
    """Last never comes to a functional collective."""
    import torch.distributed._functional_collectives as functional  # slow to import, and no other case needs it

    x = rig.start()
    rig.warm_up(x)
    if rig.IS_LAST:
        rig.forever()
    functional.all_reduce(x, "sum", dist.group.WORLD).sum().item()


@case("graph")
def graph():
    """Last stops replaying a CUDA graph that holds a collective."""
    x = rig.start()
    rig.warm_up(x)
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        dist.all_reduce(x)
    for step in range(rig.ENDLESS):
        if rig.IS_LAST and step == rig.FAULTY_STEP:
            rig.forever()
        captured.replay()
        x.sum().item()


def exchange(x):
    """Send to the next rank of a ring, and receive from the one before."""
    send = dist.P2POp(dist.isend, x, (rig.RANK + 1) % rig.WORLD_SIZE)
    receive = dist.P2POp(dist.irecv, x.clone(), (rig.RANK - 1) % rig.WORLD_SIZE)
    for work in dist.batch_isend_irecv([send, receive]):
        work.wait()
    x.sum().item()


def miss_third_exchange(collectives_before):
    x = rig.start()
    dist.all_reduce(x)
    exchange(x)
    exchange(x)
    for _ in range(collectives_before):
        dist.all_reduce(x)
    rig.settle()
    rig.announce_fault()
    if rig.IS_LAST:
        rig.forever()
    exchange(x)


@case("p2p")
def p2p():
    """Last never comes to a batch of sends and receives."""
    miss_third_exchange(collectives_before=0)


@case("p2p_after_collectives")
def p2p_after_collectives():
    """Last never comes to a batch of sends and receives, in a group that has made more collectives than those."""
    miss_third_exchange(collectives_before=10)


@case("wrong_group")
def wrong_group():
    """Rank 0 waits for rank 2 (4 ranks). Rank 1, its peer in another group, is idle too, but nobody waits for it."""
    x = rig.start()
    tensor_groups = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    data_groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    tensor_group = tensor_groups[rig.RANK // 2]
    data_group = data_groups[rig.RANK % 2]
    rig.warm_up(x, groups=[tensor_group, data_group])
    dist.all_reduce(x, group=tensor_group)
    torch.cuda.synchronize()
    if rig.RANK != 0:
        rig.forever()
    dist.all_reduce(x, group=data_group)
    x.sum().item()


# The ranks disagree


@case("skip")
def skip():
    """Last leaves out a collective."""
    x = rig.start()
    rig.warm_up(x)
    if not rig.IS_LAST:
        dist.all_reduce(torch.ones(1, device="cuda"))
    dist.all_reduce(x)
    x.sum().item()


@case("mismatch")
def mismatch():
    """Last calls a broadcast where the others call an all-reduce."""
    x = rig.start()
    rig.warm_up(x)
    if rig.IS_LAST:
        dist.broadcast(x, 0)
    else:
        dist.all_reduce(x)
    x.sum().item()


@case("destroy")
def destroy():
    """Last makes one more collective than the others, before they all destroy the process group."""
    x = rig.start()
    rig.warm_up(x)
    if rig.IS_LAST:
        dist.all_reduce(x)
        time.sleep(0.2)


@case("exit0")
def exit0():
    """Last runs out of batches before the others, and exits with code 0."""
    rig.start()
    rig.train(rig.ddp_model(), steps=5 if rig.IS_LAST else 20)


# The network fails


@case("network")
def network():
    """The network is down."""
    rig.start()
    rig.train(rig.ddp_model(), fault=rig.net_down)


@case("network_rank0_logs")
def network_rank0_logs():
    """The network is down. Only rank 0 blocks, and the others run ahead."""
    rig.start()
    rig.train(rig.ddp_model(), fault=rig.net_down, logs=rig.RANK == 0)


def break_infiniband():
    rig.net_down()
    if rig.IS_LAST:
        text = "NET/IB: Got completion from peer node7<41234> with status=12 opcode=0 len=0 vendor err 129 (Recv)"
        rig.nccl_error(NCCL_REMOTE_ERROR, f"{text} hca mlx5_3")


@case("ib_error")
def ib_error():
    """The network is down, and NCCL on last reports an InfiniBand error."""
    rig.start()
    rig.train(rig.ddp_model(), fault=break_infiniband)


@case("init_error")
def init_error():
    """NCCL cannot set up a communicator on last: it returns CODE, and gives TEXT as the reason."""
    if rig.IS_LAST:
        code = int(os.environ.get("CODE", NCCL_SYSTEM_ERROR))
        rig.nccl_init_error(code, os.environ["TEXT"])
    rig.start()
    rig.train(rig.ddp_model())


# A GPU fails, or the script misuses it


def train_with_fault_on_last(fault, logs=True):
    rig.start()
    rig.train(rig.ddp_model(), fault=fault if rig.IS_LAST else None, logs=logs)


def endless_kernel():
    rig.kernel(4000)


@case("gpu_hang")
def gpu_hang():
    """A kernel of last never ends. Without timing events, this cannot always be told from a network that is down."""
    train_with_fault_on_last(endless_kernel)


@case("gpu_hang_rank0_logs")
def gpu_hang_rank0_logs():
    """A kernel of last never ends. Only rank 0 blocks, and the others run ahead."""
    train_with_fault_on_last(endless_kernel, logs=rig.RANK == 0)


@case("ecc")
def ecc():
    """Last's GPU is faulty: it has an uncorrectable ECC error."""
    train_with_fault_on_last(lambda: rig.gpu_error(CUDA_ECC_UNCORRECTABLE))


@case("ecc_in_watchdog")
def ecc_in_watchdog():
    """Last's GPU has an ECC error, which the watchdog meets first because the main thread is busy on the host."""
    x = rig.start()
    rig.warm_up(x)
    if rig.IS_LAST:
        rig.gpu_error(CUDA_ECC_UNCORRECTABLE)
    dist.all_reduce(x)
    time.sleep(3)
    x.sum().item()


@case("nvlink")
def nvlink():
    """Last's GPU is faulty: it has an uncorrectable NVLink error."""
    train_with_fault_on_last(lambda: rig.gpu_error(CUDA_NVLINK_UNCORRECTABLE))


@case("illegal")
def illegal():
    """Last's script is at fault: a kernel touches an illegal address."""
    train_with_fault_on_last(lambda: rig.gpu_error(CUDA_ILLEGAL_ADDRESS))


@case("assert")
def device_assert():
    """Last's script is at fault: a kernel fails an assertion."""
    train_with_fault_on_last(lambda: rig.gpu_error(CUDA_ASSERT))


@case("oom")
def oom():
    """Last's script is at fault: it asks for more memory than the GPU has."""
    train_with_fault_on_last(lambda: torch.empty(2**40, device="cuda"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES, metavar="CASE", help="one of: %(choices)s")
    run_case = CASES[parser.parse_args().case]
    run_case()
    rig.finish()


if __name__ == "__main__":
    main()
