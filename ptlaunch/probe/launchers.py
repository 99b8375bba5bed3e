"""Knows the programs that start ranks. The plan asks about a command, and the probe about its own process."""

from __future__ import annotations

import os
import sys
from collections.abc import MutableMapping, Sequence

TORCHRUN = "torchrun"
PTLAUNCH = "ptlaunch"
ACCELERATE = "accelerate launch"
DEEPSPEED = "deepspeed"
OF_WHOLE_JOBS = ("horovodrun", "mpirun", "mpiexec")
_BY_NAME = {
    "torchrun": TORCHRUN,
    "torch.distributed.run": TORCHRUN,
    "torch.distributed.launch": TORCHRUN,
    "accelerate-launch": ACCELERATE,
    "accelerate.commands.launch": ACCELERATE,
    "deepspeed": DEEPSPEED,
    "ds": DEEPSPEED,
    "deepspeed.launcher.runner": DEEPSPEED,
    "deepspeed.launcher.launch": DEEPSPEED,
    **{name: name for name in ("ft_launcher", "composer", *OF_WHOLE_JOBS)},
}
_WITH_A_VERB = (ACCELERATE, "fabric run", "colossalai run")
_ONLY_ASKS = ("-h", "--help", "--version")
_OTHER_COMMANDS_OF_OURS = ("plan", "doctor", "status", "stacks", "explain")
_PLACE_IN_THE_JOB = ("PET_NNODES", "PET_NODE_RANK", "PET_MASTER_ADDR", "PET_MASTER_PORT", "PET_RDZV_ENDPOINT")


def name_of(program: str, args: Sequence[str]) -> str | None:
    """The launcher that this program or Python module is, given its arguments."""
    name = os.path.basename(program)
    if not args or set(args[:2]) & set(_ONLY_ASKS):
        return None
    if name == PTLAUNCH:
        return None if args[0] in _OTHER_COMMANDS_OF_OURS else PTLAUNCH
    if name == "tune" and args[0] == "run":  # it calls torchrun only if options come before the recipe
        return "tune run" if "".join(args[1:2]).startswith("-") else None
    with_verb = f"{name} {args[0]}"
    return with_verb if with_verb in _WITH_A_VERB else _BY_NAME.get(name)


def of_this_process() -> str | None:
    program, args = sys.argv[0], sys.argv[1:]
    if program == "-m":  # until the module has been found
        program = "".join(getattr(sys, "orig_argv", [])[-len(args) - 1 :][:1])
    return name_of(program, args)


def leave_alone_if_meant(args: Sequence[str], others_are_told: bool, environ: MutableMapping[str, str]) -> None:
    """A torchrun that is meant for one node would still take the rest of its place from the job's, and then hang.

    `others_are_told`: the command gives another launcher the number of nodes.
    """
    words = [part for word in args for part in word.split("=", 1)]
    script_at = next((at for at, word in enumerate(words) if word.endswith(".py")), len(words))
    options = words[:script_at]
    sizes = [size for name, size in zip(options, options[1:]) if name in ("--nnodes", "--nnode")]  # noqa: B905, RUF007
    if "--standalone" in options or sizes[-1:] in (["1"], ["1:1"]) or (others_are_told and not sizes):
        for name in _PLACE_IN_THE_JOB:
            environ.pop(name, None)
