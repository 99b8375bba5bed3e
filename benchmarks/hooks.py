"""What the probe's hooks cost a step, with and without --check-numerics.

That is far below a machine's noise, so the job times each of them. That leaves out torch's call of a hook.
"""

import sys
import time
from pathlib import Path

SECONDS = 30
WIDTHS = (32, 512, 2048)
LAUNCHERS = ("ptlaunch", "ptlaunch --check-numerics")


def work(width):
    import torch
    import torch.distributed as dist
    from torch.optim import optimizer as optimizers

    dist.init_process_group("gloo")
    net = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(4)))
    model, optimizer = torch.nn.parallel.DistributedDataParallel(net), torch.optim.AdamW(net.parameters())
    clock = {"inside": 0.0}

    def timed(hook):
        def timed_hook(*arguments):
            began = time.perf_counter()
            hook(*arguments)
            clock["inside"] += time.perf_counter() - began

        return timed_hook

    def step():
        optimizer.zero_grad()
        model(torch.randn(64, width)).square().mean().backward()
        optimizer.step()

    for hooks in (optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks):
        assert hooks, "the probe has registered none"
        hooks.update({key: timed(hook) for key, hook in hooks.items()})
    register_hook = torch.Tensor.register_hook
    torch.Tensor.register_hook = lambda tensor, hook: register_hook(tensor, timed(hook))
    step()
    first, clock["inside"] = clock["inside"], 0.0
    began, steps, is_over = time.perf_counter(), 0, torch.zeros(1)
    while not is_over:
        for _ in range(10):
            step()
        steps += 10
        dist.all_reduce(is_over.fill_(time.perf_counter() > began + SECONDS))
    if dist.get_rank() == 0:
        print("timed", first, (time.perf_counter() - began) / steps, clock["inside"] / steps, flush=True)
    time.sleep(SECONDS)


def cost():
    from benchmarks import harness

    print(f"\nThe hooks' share of a step, over {SECONDS} s of DDP with AdamW on two ranks")
    for width in WIDTHS:
        for launcher in LAUNCHERS:
            with harness.lab() as lab:
                job = lab.pod("solo").run(*launcher.split(), "--nproc-per-node=2", Path(__file__), width)
                first, step, inside = map(float, job.says(r"^timed (\S+) (\S+) (\S+)\n")[0])
            extra = f"{1e6 * inside:6.0f} us, {inside / step:.2%}"
            print(f"  {launcher:28} steps of {1e3 * step:6.1f} ms: {extra}; the first {1e3 * first:.0f} ms", flush=True)


if __name__ == "__main__":
    work(int(sys.argv[1]))
