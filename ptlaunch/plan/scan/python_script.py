"""Reads a Python script for launchers, for spawns of ranks, and for its use of a rank.

All of the script counts. Of the modules beside it that it imports, the functions and classes that it names do.
"""

import ast
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from ptlaunch.model.plan import SPAWN
from ptlaunch.plan.scan.shell_syntax import UNKNOWN
from ptlaunch.probe import launchers, variables

_SPAWNS = tuple(f"torch.multiprocessing.{name}" for name in ("spawn", "start_processes", "spawn.spawn"))
_LAUNCHERS = {
    **{f"torch.distributed.{name}": launchers.TORCHRUN for name in ("run.main", "run.run", "launch.main")},
    **{f"torch.distributed.launcher.{api}elastic_launch": launchers.TORCHRUN for api in ("", "api.")},
    "accelerate.notebook_launcher": "notebook_launcher",
}
_RUN_A_COMMAND = (
    *(f"os.{name}" for name in ("system", "popen")),
    *(f"subprocess.{name}" for name in ("run", "call", "check_call", "check_output", "Popen", "getoutput")),
)
_BECOME_A_COMMAND = tuple(f"os.exec{kind}" for kind in ("v", "ve", "vp", "vpe", "l", "le", "lp", "lpe"))
_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")
_JOIN_A_WORLD = (
    *("init_process_group", "init_device_mesh", "init_distributed", "init_rpc"),
    *("Accelerator", "PartialState", "TrainingArguments", "Seq2SeqTrainingArguments"),
)
_READ_A_VARIABLE = ("os.getenv", "os.environ.get")
_SET_A_VARIABLE = ("os.putenv", "os.environ.setdefault")
_MOST_NEIGHBOURS = 64
_MOST_NEIGHBOURS_BYTES = 2**20

Command = str | Sequence[str]
"""Text for a shell, or a program and its arguments."""


@dataclass(frozen=True)
class Script:
    launcher: str | None = None
    """What it starts ranks with, in its own process."""
    commands: tuple[Command, ...] = ()
    """The programs that it runs."""
    has_lightning: bool = False
    lightning_ranks: int | None = None
    """The world size on which its Trainer insists."""
    joins_a_world: bool = False
    reads_local_rank: bool = False
    shows_rank: bool = False
    """It is plain that it will ask for its rank."""
    needs_rank: bool = False
    """It would fail without RANK and WORLD_SIZE."""
    sets_the_path: bool = False
    """It names PYTHONPATH, so its children may have no probe."""


def read(source: bytes, read_neighbour: Callable[[str], bytes | None]) -> Script:
    """`read_neighbour` is given a path that starts at the script's folder."""
    module = parse(source)
    try:
        return _Reader(module, read_neighbour).script() if module else Script()
    except RecursionError:
        return Script()


def parse(source: bytes) -> ast.Module | None:
    """None if this Python cannot read it."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


class _Reader:
    def __init__(self, module: ast.Module, read_neighbour: Callable[[str], bytes | None]) -> None:
        self._module = module
        self._imported: dict[str, str] = {}
        self._definitions: dict[str, list[ast.AST]] = defaultdict(list)
        self._assigned: dict[str, ast.expr] = {}
        """The first value that each variable is given."""
        self._holders = {"self", "cls"}
        """The names whose attributes are the script's own code: these, and the modules beside it."""
        self._index(module, ast.walk(module))
        self._index_neighbours(read_neighbour)

    def script(self) -> Script:
        nodes = self._reach([self._module])
        calls = [node for node in nodes if isinstance(node, ast.Call)]
        own = _Environment(ast.walk(self._module), self._name)
        environment = _Environment(nodes, self._name)
        joins = [call for call in calls if self._joins(call)]
        joins_as_given = [call for call in joins if not self._may_give_a_rank(call)]
        of_torch = [call for call in joins_as_given if self._name(call.func).endswith("init_process_group")]
        launcher = next(filter(None, map(self._launcher_in, calls)), None)
        lightning_worlds = {_lightning_world(call) for call in calls if self._is_lightnings(call)}
        needs_rank = environment.required & {"RANK", "WORLD_SIZE"} or (of_torch and not launcher)
        looked_up = {_key_in(node) for node in ast.walk(self._module)} - own.written  # perhaps in a copy of os.environ
        names_a_rank = not (own.read | looked_up).isdisjoint(variables.OF_A_RANK)
        return Script(
            launcher=launcher,
            commands=tuple(filter(None, map(self._command_in, calls))),
            has_lightning=bool(lightning_worlds),
            lightning_ranks=next(iter(lightning_worlds)) if len(lightning_worlds) == 1 else None,
            joins_a_world=bool(joins),
            reads_local_rank="LOCAL_RANK" in own.read - own.written,
            shows_rank=bool(names_a_rank or joins_as_given or lightning_worlds),
            needs_rank=bool(needs_rank) and not (environment.tested | environment.written) & {*variables.OF_A_RANK},
            sets_the_path=any(_text(node) == "PYTHONPATH" or _has_keyword(node, "PYTHONPATH") for node in nodes),
        )

    # Names

    def _index(self, module: ast.Module, definitions: Iterable[ast.AST]) -> None:
        for node in definitions:
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                self._definitions[node.name].append(node)
        for node in ast.walk(module):
            match node:
                case ast.Import(names=names):
                    self._imported = {x.asname: x.name for x in names if x.asname} | self._imported
                case ast.ImportFrom(module=package, names=names):
                    prefix = f"{package}." if package else ""
                    self._imported = {x.asname or x.name: prefix + x.name for x in names} | self._imported
                case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)) if node.value:
                    self._assigned.setdefault(name, node.value)

    def _index_neighbours(self, read_neighbour: Callable[[str], bytes | None]) -> None:
        pending, tried, size = [("", self._module)], set(), 0
        for folder, module in pending:
            for path in _imported_paths(module, folder):
                if path in tried or len(pending) > _MOST_NEIGHBOURS or size > _MOST_NEIGHBOURS_BYTES:
                    continue
                tried.add(path)
                if (source := read_neighbour(path)) and (neighbour := parse(source)):
                    size += len(source)
                    self._holders.add(path.removesuffix(".py").removesuffix("/__init__").rpartition("/")[2])
                    self._index(neighbour, neighbour.body)
                    pending.append((path.rpartition("/")[0], neighbour))

    def _name(self, node: ast.AST) -> str:
        """In full, whatever it was imported as."""
        if isinstance(node, ast.Attribute):
            return f"{self._name(node.value)}.{node.attr}"
        return self._imported.get(node.id, node.id) if isinstance(node, ast.Name) else UNKNOWN

    def _reach(self, roots: Iterable[ast.AST]) -> list[ast.AST]:
        """Every node of these, and of the functions, classes and partial calls that they name."""
        pending, followed, nodes = list(roots), set(), {}
        for root in pending:
            for node in ast.walk(root):
                nodes[id(node)] = node
                holder, _, name = self._name(node).rpartition(".")
                is_own_code = node is root or not holder or holder.rpartition(".")[2] in self._holders
                if is_own_code and name not in followed:
                    followed.add(name)
                    pending += self._definitions.get(name, ())
                    if self._is_a_partial_call(self._assigned.get(name)):
                        pending.append(self._assigned[name])
        return list(nodes.values())

    def _is_a_partial_call(self, node: ast.expr | None) -> bool:
        return isinstance(node, ast.Call) and self._name(node.func) == "functools.partial"

    # Calls

    def _joins(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Call) and self._name(node.func).rpartition(".")[2] in _JOIN_A_WORLD

    def _may_give_a_rank(self, call: ast.Call) -> bool:
        is_unpacked = _has_keyword(call, None) or any(isinstance(argument, ast.Starred) for argument in call.args)
        is_torchs = self._name(call.func).endswith("init_process_group")
        return len(call.args) >= 3 or _has_keyword(call, "rank") or (is_unpacked and is_torchs)

    def _launcher_in(self, call: ast.Call) -> str | None:
        name = self._name(call.func)
        targets = [keyword.value for keyword in call.keywords if keyword.arg in ("fn", "target")]
        if name in _SPAWNS:
            launcher, targets = SPAWN, targets or call.args[:1]
        elif name.rpartition(".")[2] == "Process":
            launcher = "multiprocessing"
        else:
            return _LAUNCHERS.get(name)
        return launcher if any(map(self._joins, self._reach(targets))) else None

    def _is_lightnings(self, call: ast.Call) -> bool:
        path = self._name(call.func).split(".")
        return path[0] in _LIGHTNING and path[-1] in ("Trainer", "Fabric")

    def _command_in(self, call: ast.Call) -> Command | None:
        name = self._name(call.func)
        if name in _RUN_A_COMMAND:
            return self._command(call.args[0]) if call.args else [UNKNOWN]
        if name in _BECOME_A_COMMAND and call.args[1:]:
            return self._command(call.args[1] if "v" in name else ast.List(call.args[1:]))
        return None

    def _command(self, node: ast.expr, followed: frozenset[str] = frozenset()) -> Command:
        """As much of its start as is written out."""
        match node:
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return [word if isinstance(word := self._command(item, followed), str) else UNKNOWN for item in items]
            case ast.JoinedStr(values=parts):
                return "".join("python" if self._is_this_python(part) else _text(part) for part in parts)
            case ast.Name(id=name) if name in self._assigned and name not in followed:
                return self._command(self._assigned[name], followed | {name})
            case ast.BinOp(left=left):
                start = self._command(left, followed)
                return f"{start} {UNKNOWN}" if isinstance(start, str) else [*start, UNKNOWN]
            case ast.Call(func=function, args=[text]) if self._name(function) == "shlex.split":
                return self._command(text, followed)
            case ast.Call(func=ast.Attribute(value=text, attr="split" | "format" | "strip")):
                return self._command(text, followed)
        return "python" if self._is_this_python(node) else _text(node)

    def _is_this_python(self, node: ast.expr) -> bool:
        return self._name(node.value if isinstance(node, ast.FormattedValue) else node) == "sys.executable"


class _Environment:
    """The variables that some code names, by what it does with them."""

    def __init__(self, nodes: Iterable[ast.AST], name_of: Callable[[ast.AST], str]) -> None:
        self.required: set[str] = set()
        self.tested: set[str] = set()
        """It copes without these."""
        self.written: set[str] = set()
        for node in nodes:
            match node:
                case ast.Subscript(value=mapping, slice=key, ctx=use) if name_of(mapping) == "os.environ":
                    (self.required if isinstance(use, ast.Load) else self.written).add(_text(key))
                case ast.Compare(left=key, comparators=[mapping]) if name_of(mapping) == "os.environ":
                    self.tested.add(_text(key))
                case ast.Call(func=function, args=[key, *_]) if name_of(function) in _READ_A_VARIABLE:
                    self.tested.add(_text(key))
                case ast.Call(func=function, args=[key, *_]) if name_of(function) in _SET_A_VARIABLE:
                    self.written.add(_text(key))
                case ast.Call(func=function) if name_of(function) == "os.environ.update":
                    self.written.update(keyword.arg or "" for keyword in node.keywords)
                    self.written.update(_text(part) for mapping in node.args for part in ast.walk(mapping))

    @property
    def read(self) -> set[str]:
        return self.required | self.tested


def _imported_paths(module: ast.Module, folder: str) -> Iterator[str]:
    """Where the modules that it imports would lie, if they were the script's own. `folder` is the module's."""
    for node in ast.walk(module):
        if isinstance(node, ast.Import):
            bases = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            above = [folder or ".", *[".."] * (node.level - 1)] if node.level else []
            package = [*above, *filter(None, (node.module or "").split("."))]
            bases = [package, *([*package, alias.name] for alias in node.names)]
        else:
            continue
        for base in bases:
            yield "/".join(base) + ".py"
            yield "/".join(base) + "/__init__.py"


def _lightning_world(call: ast.Call) -> int | None:
    given = {keyword.arg: keyword.value for keyword in call.keywords}
    match given.get("devices"), given.get("num_nodes", ast.Constant(1)):
        case ast.Constant(value=int(devices)), ast.Constant(value=int(nodes)) if devices > 0 and None not in given:
            return devices * nodes
    return None


def _key_in(node: ast.AST) -> str | None:
    """The text that `mapping[text]` or `mapping.get(text)` looks up."""
    match node:
        case ast.Subscript(slice=key, ctx=ast.Load()) | ast.Call(func=ast.Attribute(attr="get"), args=[key, *_]):
            return _text(key)
    return None


def _has_keyword(node: ast.AST, name: str | None) -> bool:
    return isinstance(node, ast.Call) and any(keyword.arg == name for keyword in node.keywords)


def _text(node: ast.AST) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else UNKNOWN
