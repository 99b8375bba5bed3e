"""Goes through every program that a command may run, on any branch, and notes what bears on how to run it."""

import os
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from ptlaunch.model import phrases
from ptlaunch.model.plan import Scan
from ptlaunch.plan.command import is_python, of_python
from ptlaunch.plan.scan import programs, python_script, shell_syntax
from ptlaunch.plan.scan.shell_syntax import UNKNOWN, Simple
from ptlaunch.plan.scan.variables import Variables
from ptlaunch.probe import variables as probes_variables

LARGEST_SCRIPT = 2**19
_DEEPEST = 8
_MOST_COMMANDS = 5000
_MOST_FOLDERS = 32
_ASSIGNMENT = re.compile(r"(\w+)(\+?)=(.*)", re.DOTALL)
_DECLARATIONS = ("export", "local", "declare", "readonly")
_COMMENT = re.compile(r"(?:^|\s)#.*")
_READS_LOCAL_RANK = re.compile(r"\$\{?LOCAL_RANK\b")
_SETS_LOCAL_RANK = re.compile(r"(?<!\S)(?<!echo )LOCAL_RANK=(?!\"?\$\{?LOCAL_RANK\b)")
_READS_NODES_RANK = re.compile(r"\$\{?(?:RANK|WORLD_SIZE)\b(:?[-=+])?")
"""The group is there if it copes without the variable."""
_NAMES_A_RANK = re.compile(rf"\b(?:{'|'.join(probes_variables.OF_A_RANK)})\b")
_KEEPS_THE_PROBE_OUT = re.compile(r"-[a-zA-Z]*[IES]")
_GIVES_THE_SIZE = re.compile(r"(?:^| )--(?:nnodes?|num[-_](?:machines|nodes))[= ](?!1(?::1)?(?: |$))")
_TOO_LONG = "it is too long to read"
_IGNORES_THE_PATH = "Python's -I, -E and -S keep the probe out"
_REPLACES_THE_PATH = "it replaces PYTHONPATH, through which the probe is loaded"

Read = Callable[[str], bytes | None]
"""The bytes of a script, by its path or its name on PATH; None if it cannot be read or is over `LARGEST_SCRIPT`."""


@dataclass(frozen=True)
class _Place:
    """Where a program is named."""

    arguments: Sequence[str] = ()
    depth: int = 0
    is_in_a_workers_script: bool = False
    """That script, or one that runs it, reads LOCAL_RANK."""
    is_on_a_branch: bool = False
    is_fed: bool = False
    folder: str = "."
    """That of the shell script that names it."""


@dataclass(frozen=True)
class _Launch:
    launcher: str
    argv: Sequence[str]
    is_on_a_branch: bool


def scan(argv: Sequence[str], environ: Mapping[str, str], read: Read) -> Scan:
    scanner = _Scanner(environ, read)
    scanner.command(argv, _Place())
    return scanner.result(argv)


class _Scanner:
    def __init__(self, environ: Mapping[str, str], read: Read) -> None:
        self._read_file = read
        self._variables = Variables(environ)
        self._functions: set[str] = set()
        self._folders = ["."]
        """Those that a relative path may start from, the likeliest last."""
        self._commands = 0
        self._has_own_path = False
        self._launches: list[_Launch] = []
        self._scripts: list[tuple[str, python_script.Script]] = []
        self._has_tools = False
        self._has_python = False
        self._blind_spots: list[str] = []
        """Its parts that neither this scan nor the probe can see into."""
        self._names_a_rank = False
        self._needs_rank = False
        self._may_read_rank = False
        self._python: str | None = None
        self._words: list[str] = []
        self._checksum = 0

    def result(self, argv: Sequence[str]) -> Scan:
        scripts = [script for _, script in self._scripts]
        launches = [] if self._is_a_worker_with_a_side_job() else self._launches
        shows_rank = self._names_a_rank or any(script.shows_rank for script in scripts)
        unranked = [*self._never_launched(), *(script for script in scripts if script.launcher)]
        is_plain = not (self._blind_spots or shows_rank or self._launches)
        return Scan(
            launcher=launches[0].launcher if launches else None,
            has_lightning=any(script.has_lightning for script in scripts),
            lightning_ranks=next((script.lightning_ranks for script in scripts if script.lightning_ranks), None),
            is_only_tools=is_plain and self._has_tools and not self._has_python,
            shows_rank=shows_rank or bool(self._launches),
            blind_spot=next(iter(self._blind_spots), None),
            has_python=self._has_python,
            needs_rank=self._needs_rank or any(script.needs_rank for script in unranked),
            may_read_rank=self._may_read_rank or any(script.launcher or script.has_lightning for script in scripts),
            gives_the_size=any(_GIVES_THE_SIZE.search(" ".join(launch.argv)) for launch in launches),
            python=self._python,
            words=(*argv, *self._words),
            checksum=self._checksum,
        )

    def _is_a_worker_with_a_side_job(self) -> bool:
        """True if it launches only on branches, and runs some other script that cannot do without a rank.

        Once per node, that script would do one rank's share of the work, and join no world that could show it.
        """
        has_a_worker = any(script.needs_rank and not script.joins_a_world for script in self._never_launched())
        return has_a_worker and all(launch.is_on_a_branch for launch in self._launches)

    def _never_launched(self) -> list[python_script.Script]:
        """The Python scripts that no launcher is given. One that is gets its rank from that launcher."""
        launched = {os.path.basename(word) for launch in self._launches for word in launch.argv}
        return [script for name, script in self._scripts if os.path.basename(name) not in launched]

    # Programs

    def command(self, argv: Sequence[str], place: _Place) -> None:
        name = os.path.basename(argv[0])
        self._commands += 1
        if place.depth > _DEEPEST or self._commands > _MOST_COMMANDS:
            self._blind_spots.append(_TOO_LONG)
        elif inner := programs.without_prefix(argv):
            self._has_own_path |= name not in ("exec", "time", "nohup", "command")
            self._blind_if(programs.may_drop_the_probe(argv[: -len(inner)]), f"{name} may keep the probe out")
            self.command(inner, place)
        elif name in programs.SHELLS:
            self._shell(argv[1:], place)
        elif is_python(name):
            self._interpreter(argv, place)
        elif not self._is_well_known(argv, place):
            self._file(argv, place)

    def _is_well_known(self, argv: Sequence[str], place: _Place) -> bool:
        if launcher := programs.launcher(argv):
            self._launched(launcher, argv, place)
            return True
        is_a_tool = programs.is_a_tool(argv)
        self._has_tools |= is_a_tool
        return is_a_tool

    def _launched(self, launcher: str, argv: Sequence[str], place: _Place) -> None:
        if not place.is_in_a_workers_script:
            self._launches.append(_Launch(launcher, argv, place.is_on_a_branch))

    def _prompt(self, place: _Place) -> None:
        """For a shell with no script, which runs whatever it is fed."""
        self._has_tools = True
        self._blind_if(place.is_fed, "a shell in it reads its commands from standard input")

    def _blind_if(self, holds: bool, blind_spot: str) -> None:
        if holds:
            self._blind_spots.append(blind_spot)

    def _interpreter(self, argv: Sequence[str], place: _Place) -> None:
        if "/" not in argv[0] and not self._has_own_path:
            self._python = self._python or argv[0]
        command = of_python(argv)
        self._blind_if(any(map(_KEEPS_THE_PROBE_OUT.match, command.argv[1 : command.target])), _IGNORES_THE_PATH)
        if command.target is None:
            self._has_tools = True
            self._has_python |= place.is_fed or "-" in argv
            return
        target = command.argv[command.target :]
        is_installed = command.kind == "module" or os.path.isabs(target[0])
        if command.kind == "code":
            self._python_source("-c", os.fsencode(target[0]), ".", place)
        elif is_installed and self._is_well_known(target, place):
            pass
        elif command.kind == "module":
            paths = (target[0].replace(".", "/") + ending for ending in (".py", "/__main__.py"))
            _, source = next(filter(None, map(self._find, paths)), ("", b""))
            self._python_source(target[0], source, self._folders[-1], place)
        else:
            path, source = self._find(target[0]) or ("", b"")
            self._python_source(target[0], source, os.path.dirname(path), place)

    def _python_source(self, name: str, source: bytes, folder: str, place: _Place) -> None:
        script = python_script.read(source, lambda path: self._read_file(os.path.join(folder or ".", path)))
        self._has_python = True
        self._scripts.append((name, script))
        is_a_worker = place.is_in_a_workers_script or script.reads_local_rank
        inside = replace(place, depth=place.depth + 1, is_in_a_workers_script=is_a_worker, is_fed=False)
        if script.launcher:
            self._launched(script.launcher, [name], inside)
        self._blind_if(script.sets_the_path, _REPLACES_THE_PATH)
        had_own_path, self._has_own_path = self._has_own_path, True
        for command in script.commands:
            if isinstance(command, str):
                self._text(command, inside)
            else:
                self.command(command, inside)
        self._has_own_path = had_own_path

    def _shell(self, args: Sequence[str], place: _Place) -> None:
        has_text, rest = programs.text_or_script(args)
        if not rest:
            self._prompt(place)
        elif has_text:
            self._text(rest[0], replace(place, arguments=rest[1:]))
        else:
            self._shell_file(rest[0], replace(place, arguments=rest))

    def _file(self, argv: Sequence[str], place: _Place) -> None:
        path, source = self._find(argv[0]) or ("", b"")
        first_line = source.partition(b"\n")[0].decode("utf-8-sig", "replace")
        interpreter = re.split(r"[\s/]+", first_line) if first_line.startswith("#!") else []
        if argv[0].endswith(".py") or any(map(is_python, interpreter)):
            self._blind_if(any(_KEEPS_THE_PROBE_OUT.match(x) for x in interpreter if x != "-S"), _IGNORES_THE_PATH)
            self._python_source(argv[0], source, os.path.dirname(path), place)
        elif argv[0].endswith(".sh") or set(interpreter) & set(programs.SHELLS):
            self._shell_file(argv[0], replace(place, arguments=argv))
        else:
            self._blind_spots.append(f"it runs {_named(argv[0])}, which is not Python")

    def _find(self, name: str) -> tuple[str, bytes] | None:
        """A script's path and text: in a folder that the command may be in, the latest first, or else on PATH."""
        for path in (*(os.path.join(folder, name) for folder in reversed(self._folders)), name):
            if (source := self._read_file(path)) is not None:
                if b"\0" not in source:
                    self._checksum = self._checksum or zlib.crc32(source)  # a later one may depend on the node
                return path, source
        return None

    # Shell scripts

    def _shell_file(self, name: str, place: _Place) -> None:
        if found := self._find(name):
            folder = os.path.dirname(found[0]) or "."
            self._folders = [folder, *self._folders[-_MOST_FOLDERS:]]
            self._text(found[1].decode("utf-8-sig", "replace"), replace(place, folder=folder))
        else:
            self._blind_spots.append(f"it runs {_named(name)}, which cannot be read")

    def _text(self, text: str, place: _Place) -> None:
        try:
            script = shell_syntax.Script(text)
        except (shell_syntax.Unreadable, RecursionError):
            self._blind_spots.append("it has shell text that cannot be parsed")
            return
        code = _COMMENT.sub("", text)
        defaults = _READS_NODES_RANK.findall(code)
        self._may_read_rank |= bool(defaults)
        self._needs_rank |= "" in defaults
        self._names_a_rank |= bool(_NAMES_A_RANK.search(code))
        reads_local_rank = bool(_READS_LOCAL_RANK.search(code)) and not _SETS_LOCAL_RANK.search(code)
        place = replace(
            place, depth=place.depth + 1, is_in_a_workers_script=place.is_in_a_workers_script or reads_local_rank
        )
        self._functions |= script.functions
        self._blind_if(len(script.commands) > _MOST_COMMANDS, _TOO_LONG)
        # Assignments go first, since a function may use a variable that is set below it.
        commands = [self._without_assignments(simple, place) for simple in script.commands[:_MOST_COMMANDS]]
        for simple in commands:
            is_on_a_branch = place.is_on_a_branch or simple.is_on_a_branch
            here = replace(place, is_on_a_branch=is_on_a_branch, is_fed=simple.is_fed)
            for argv in self._variables.expand(" ".join(simple.words), place.arguments):
                self._run(list(map(_without_computed_start, argv)), here)

    def _without_assignments(self, simple: Simple, place: _Place) -> Simple:
        words = simple.words
        if words[0] in _DECLARATIONS:
            words = tuple(word for word in words if _ASSIGNMENT.fullmatch(word))
        while words and (assignment := _ASSIGNMENT.fullmatch(words[0])):
            name, plus, text = assignment.groups()
            self._has_own_path |= name == "PATH"
            self._blind_if(name == "PYTHONPATH" and not re.search(r"\$\{?PYTHONPATH\b", text), _REPLACES_THE_PATH)
            self._words += (f"{name}={x}" for x in self._variables.assign(name, text, bool(plus), place.arguments))
            words = words[1:]
        return replace(simple, words=words)

    def _run(self, argv: Sequence[str], place: _Place) -> None:
        self._words += argv
        match argv:
            case [] | ["exec"] | ["command", "-v" | "-V", *_]:
                pass
            case [name, *args] if name in self._functions:
                if args and programs.is_known(args):  # as in `retry torchrun ...`
                    self.command(args, place)
            case ["eval", *text]:
                self._text(" ".join(text), place)
            case ["trap", text, *_]:
                self._text(text.removeprefix("-"), place)
            case ["source" | ".", name, *_]:
                self._has_own_path = True
                self._shell_file(name, place)
            case ["cd" | "pushd", *folder]:
                if folder and UNKNOWN not in folder[0]:
                    paths = (os.path.join(start, folder[0]) for start in (place.folder, self._folders[-1]))
                    self._folders = [*self._folders[-_MOST_FOLDERS:], *paths]
            case ["conda" | "mamba" | "micromamba" | "module", "activate" | "load", *_]:
                self._has_own_path = True
            case [name, *args] if name in programs.BUILT_INS:
                self._blind_if(name == "unset" and "PYTHONPATH" in args, _REPLACES_THE_PATH)
            case _:
                self.command(argv, place)


def _without_computed_start(word: str) -> str:
    """A path such as `$(dirname "$0")/common.sh` is looked for in the folders that are known, its script's included."""
    return f".{word[1:]}" if word.startswith(f"{UNKNOWN}/") else word


def _named(program: str) -> str:
    return "a program with a computed name" if UNKNOWN in program else os.path.basename(phrases.program(program))
