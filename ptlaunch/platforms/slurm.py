"""Slurm. A step may be smaller than its allocation, so the step's variables come first."""

import itertools
import math
import re

from ptlaunch.model.claims import Claim, Claims, Task
from ptlaunch.model.finding import bad_setting
from ptlaunch.platforms.environment import Environment

NAME = "slurm"
_MOST_NODES = 100_000
_LONGEST_NAME = 253
_OF_THE_ALLOCATION = ("SLURM_JOB_NODELIST", "SLURM_NODELIST")
_NODE_LISTS = ("SLURM_STEP_NODELIST", *_OF_THE_ALLOCATION)


def read(env: Environment) -> Claims | None:
    job = env.text("SLURM_JOB_ID", "SLURM_JOBID")
    if not (job or env.claim("SLURM_STEP_NUM_NODES")):
        return None
    size = env.claim("SLURM_STEP_NUM_NODES")
    if not size:
        # SkyPilot runs the command on every node under its own srun, and unsets that step's variables.
        return None if env.claim("SKYPILOT_NODE_IPS") else _without_srun(env)
    listed = env.claim(*_NODE_LISTS)
    hosts = listed.parse(expand_hosts) if listed else []
    identity = Claim(f"{job}.{env.text('SLURM_RESTART_COUNT') or 0}", "SLURM_JOB_ID")
    step = Claim(env.text("SLURM_STEP_ID", "SLURM_STEPID") or "0", "SLURM_STEP_ID")
    if _is_typed_at_a_prompt(env):
        return Claims(NAME, Claim("1", "srun --pty"), Claim("0", "srun --pty"), job=identity)
    per_node = env.claim("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE")
    counts = per_node.parse(expand_counts) if per_node else [1]
    if not per_node or max(counts) == 1:
        rank = env.claim("SLURM_NODEID")
        return Claims(NAME, size, rank, first_node(env), job=identity, step=step, hosts=tuple(hosts))
    machine = env.number("SLURM_NODEID") or 0
    local_size = counts[machine] if machine < len(counts) else None
    task = Task(env.number("SLURM_LOCALID") or 0, "SLURM_LOCALID", local_size, machine, len(counts))
    tasks = env.claim("SLURM_STEP_NUM_TASKS") or Claim(str(sum(counts)), per_node.source)
    return Claims(NAME, tasks, env.claim("SLURM_PROCID"), first_node(env), task=task, job=identity, step=step)


def _is_typed_at_a_prompt(env: Environment) -> bool:
    """`srun --pty bash` gives the terminal to task 0, and the other tasks' shells end at once."""
    return bool(env.claim("SLURM_PTY_PORT")) and env.text("SLURM_PROCID") == "0" and not env.is_slurms_task


def first_node(env: Environment, of_allocation: bool = False) -> Claim | None:
    listed = env.claim(*_OF_THE_ALLOCATION) if of_allocation else None
    listed = listed or env.claim(*_NODE_LISTS)
    return Claim(listed.parse(expand_hosts)[0], listed.source) if listed else None


def _without_srun(env: Environment) -> Claims:
    size = env.claim("SLURM_JOB_NUM_NODES", "SLURM_NNODES")
    if size and size.text != "1":
        raise bad_setting(
            f"{size}, but this command was not started by srun, so it runs on the first node only",
            "start it with `srun ptlaunch ...`, or add --standalone to use this node alone",
        )
    return Claims(NAME, size or Claim("1", "SLURM_JOB_ID"), Claim("0", "a batch script"))


def expand_hosts(text: str) -> list[str]:
    """`rack[0-1]_n[08-09],login`, in its own order and with its zero padding."""
    expected = ValueError(f"a Slurm node list such as gpu[008-010,015],login1, of at most {_MOST_NODES:,} nodes")
    span = r"\d{1,18}(?:-\d{1,18})?"
    name = rf"(?:[\w.-]|\[{span}(?:,{span})*\])+"
    if not re.fullmatch(rf"{name}(?:[,\s]+{name})*", text):
        raise expected
    hosts: list[str] = []
    for item in re.findall(name, text):
        parts = re.split(r"[\[\]]", item)  # every second one was in brackets
        count = math.prod(sum(len(numbers) for numbers, _ in _spans(part)) for part in parts[1::2])
        # Counted before anything is made, since a short list can stand for billions of names.
        if not 0 < count <= _MOST_NODES - len(hosts):
            raise expected
        choices = [_numbers(part) if index % 2 else [part] for index, part in enumerate(parts)]
        if sum(max(map(len, choice)) for choice in choices) > _LONGEST_NAME:
            raise ValueError(f"a Slurm node list whose names have at most {_LONGEST_NAME} characters")
        hosts += map("".join, itertools.product(*choices))
    return hosts


def _spans(text: str) -> list[tuple[range, int]]:
    """The numbers of each span in `008-010,015`, and their width. None at all if one runs backwards."""
    spans = []
    for span in text.split(","):
        first, _, last = span.partition("-")
        spans.append((range(int(first), int(last or first) + 1), len(first)))
    return spans if all(numbers for numbers, _ in spans) else []


def _numbers(text: str) -> list[str]:
    return [str(number).zfill(width) for numbers, width in _spans(text) for number in numbers]


def expand_counts(text: str) -> list[int]:
    """`2(x3),1` gives [2, 2, 2, 1]."""
    expected = ValueError(f"Slurm task counts such as 2(x3),1, for at most {_MOST_NODES:,} nodes")
    counts: list[int] = []
    for item in text.lower().split(","):
        match = re.fullmatch(r"(\d{1,9})(?:\(x([1-9]\d{0,8})\))?", item.strip())
        if not match or len(counts) + int(match[2] or 1) > _MOST_NODES:
            raise expected
        counts += [int(match[1])] * int(match[2] or 1)
    return counts
