"""Pieces of worker scripts."""

PLAIN = """\
import json, os, signal, sys, time
rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
def say(*words): os.write(1, (" ".join(map(str, words)) + "\\n").encode())
def wait_for(name):
    while not os.path.exists(name): time.sleep(0.02)
def touch(name): open(name, "w").close()
"""
# Sparing torch's modules the garbage collector saves a third of each worker's start and exit.
TORCH = PLAIN + (
    "import gc; gc.disable(); import datetime, torch, torch.distributed as dist; gc.freeze(); gc.enable()\n"
    "x = torch.ones(4)\n"
)
# A script that is to succeed must destroy the group, or gloo's threads now and then abort it as Python exits.
GROUP = TORCH + 'dist.init_process_group("gloo")\n'

SUM = 'dist.all_reduce(x); say("sum", int(x[0]), "on rank", rank); dist.destroy_process_group()'
HOLD = 'say("up", attempt, "rank", rank, "of", world); wait_for("finish")'
LOOP = """
say("up", attempt, "rank", rank, "of", world)
step = 0
while True:
    done = torch.tensor([float(os.path.exists("finish"))])
    dist.all_reduce(done)
    if done: break
    step += 1
    if step % 10 == 0: say("step", step)
    time.sleep(0.05)
dist.destroy_process_group()
"""


def line_of(path, marker):
    """`train.py:12` for the line that has the marker."""
    return next(f"{path.name}:{n}" for n, line in enumerate(path.read_text().splitlines(), 1) if marker in line)
