"""Reads the user's command. Looking for its files is left to the `Files` that the caller passes."""

import difflib
import os
import re
from collections.abc import Sequence
from typing import Literal, Protocol

from ptlaunch.model import exits, phrases
from ptlaunch.model.finding import Finding, Outcome
from ptlaunch.model.plan import Command
from ptlaunch.model.settings import COMMANDS, Settings

Launcher = Literal["torchrun", "launch", "ptlaunch"]
_LAUNCHER_MODULES: dict[str, Launcher] = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "launch",
    "ptlaunch": "ptlaunch",
}


class Files(Protocol):
    cwd: str

    def which(self, name: str) -> str | None: ...
    def exists(self, path: str) -> bool: ...


def is_python(program: str) -> bool:
    return re.fullmatch(r"(python|pypy)[0-9.]*t?", os.path.basename(program)) is not None


def of_python(argv: Sequence[str]) -> Command:
    """Finds the script, module or code among the interpreter's own options."""
    words, at = list(argv), 1
    while at < len(words) and words[at].startswith("-") and words[at] not in ("-", "--"):
        if match := re.fullmatch(r"(-[a-zA-VYZ]*?([mc]))(.*)", words[at], re.DOTALL):
            words[at : at + 1] = [match[1], match[3]] if match[3] else [match[1]]
            if at + 1 == len(words):
                return Command(tuple(argv))
            return Command(tuple(words), at + 1, "module" if match[2] == "m" else "code")
        at += 2 if re.fullmatch(r"-[a-zA-VYZ]*[WX]|--check-hash-based-pycs", words[at]) else 1
    at += words[at : at + 1] == ["--"]
    return Command(tuple(words), at, "script") if at < len(words) and words[at] != "-" else Command(tuple(words))


def inner_launcher(argv: Sequence[str]) -> tuple[Launcher, list[str], str | None] | None:
    """If the command is itself a launcher: which one, its arguments, and the interpreter that was named for it."""
    name = os.path.basename(argv[0])
    if name in ("torchrun", "ptlaunch"):
        return "torchrun" if name == "torchrun" else "ptlaunch", list(argv[1:]), None
    if is_python(name):
        command = of_python(argv)
        if command.kind == "module" and command.target and command.argv[command.target] in _LAUNCHER_MODULES:
            return _LAUNCHER_MODULES[command.argv[command.target]], list(command.argv[command.target + 1 :]), argv[0]
    return None


def resolve(argv: Sequence[str], settings: Settings, python: str, files: Files) -> tuple[Command, list[str]]:
    """The command as it will be executed, and notes on what was changed. Python gets `-u`, as under torchrun."""
    first, notes = argv[0], []
    if settings.module:
        argv = [python, "-m", *argv]
    elif settings.run_path or (first.lower().endswith((".py", ".pyc", ".pyz")) and not settings.no_python):
        argv = [python, first if files.exists(first) else files.which(first) or first, *argv[1:]]
    elif not files.which(first):
        if first in ("python", "python3"):
            notes.append(f"{first} is not on PATH, so {python} is used")
            argv = [python, *argv[1:]]
        elif files.which(f"./{first}"):
            argv = [f"./{first}", *argv[1:]]
        elif files.exists(first) and first.endswith(".sh"):
            notes.append(f"{first} is not executable, so a shell runs it")
            argv = ["bash" if files.which("bash") else "sh", *argv]
    if not (is_python(argv[0]) or argv[0] == python):
        return Command(tuple(argv)), notes
    return of_python(argv if list(argv[1:2]) == ["-u"] else [argv[0], "-u", *argv[1:]]), notes


def check(command: Command, files: Files, hostname: str) -> Outcome | None:
    program = command.argv[0]
    script = command.argv[command.target] if command.kind == "script" and command.target else None
    hint = "check the spelling, the working directory and the image's volume mounts"
    if not files.which(program):
        if files.exists(program):
            message, code = f"{program} is not executable", exits.NOT_EXECUTABLE
            hint = f"run `chmod +x {program}`, or put its interpreter in front of it"
        else:
            shown = phrases.program(program)
            message, code = f"{shown} was not found" + ("" if "/" in shown else " on PATH"), exits.NOT_FOUND
            if shown != program:
                hint = "no shell reads the command: put `env` before an assignment, and `bash -c` before a quoted line"
            elif program == "help":
                hint = "`ptlaunch --help` lists the commands and options"
            elif close := difflib.get_close_matches(program, COMMANDS, 1, 0.8):
                hint = f"did you mean `ptlaunch {close[0]}`?"
    elif script is not None and not files.exists(script):
        message, code = f"the script {phrases.program(script)} was not found", exits.NOT_FOUND
    else:
        return None
    evidence = (f"the working directory is {files.cwd}",)
    return Outcome(code, Finding("command-not-found", f"{message} on {hostname}", hint, evidence, host=hostname))
