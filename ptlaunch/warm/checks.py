"""Whether a worker may be forked from the template, or must start cold."""

import ast
import os
import shutil
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from ptlaunch.model.plan import Command

READ_IN_C = (
    *("OMP_", "GOMP_", "MKL_NUM_THREADS", "MKL_DYNAMIC", "OPENBLAS_", "TORCH_CPP_", "TORCH_SHOW_CPP_"),
    *("TORCH_DISTRIBUTED_DEBUG", "TORCH_ALLOW_TF32", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"),
    *("TORCH_BLAS_PREFER_", "TORCH_LINALG_PREFER_", "TRITON_", "TQDM_", "FSSPEC_"),
)
"""Prefixes of variables whose reading the template cannot observe: C reads them, or a scan of the whole environment."""


@dataclass(frozen=True)
class _Change:
    path: str
    name: str
    value: str | None = None
    """None if only running the code would tell."""
    removes: bool = False

    def alters(self, env: Mapping[str, str]) -> bool:
        if self.removes:
            return self.name in env
        return self.value is None or self.value != env.get(self.name)


def command_obstacle(command: Command, env: Mapping[str, str]) -> str | None:
    if command.target is None:
        return "the command is not a Python script"
    python = shutil.which(command.argv[0], path=env.get("PATH")) or ""
    # Two virtual environments can share one binary, so the folder counts too.
    places = {(os.path.realpath(os.path.dirname(path)), os.path.realpath(path)) for path in (python, sys.executable)}
    if len(places) > 1:
        return f"{command.argv[0]} is not ptlaunch's own interpreter, {sys.executable}"
    if options := set(command.argv[1 : command.target]) - {"-u", "-m", "-c"}:
        return f"the interpreter has options of its own ({' '.join(sorted(options))})"
    script = command.argv[command.target]
    if command.kind == "script" and (os.path.isdir(script) or script.endswith((".pyc", ".pyz", ".zip"))):
        return f"{script} is not a source file"
    return None


def import_obstacle(
    command: Command,
    env: Mapping[str, str],
    template_env: Mapping[str, str],
    read: Mapping[str, str],
    loaded: Collection[str],
) -> str | None:
    """`read` has the variables that the template's imports have read, each with the package that did."""

    def reader(name: str) -> str | None:
        return read.get(name) or ("torch" if name.startswith(READ_IN_C) else None)

    for name in sorted(differing(env, template_env)):
        if package := reader(name):
            return f"{name} differs between the workers and the template, and {package} reads it on import"
    folder = _folder(command)
    for name in loaded:
        if name not in (*sys.builtin_module_names, "__main__", "sitecustomize") and _module_file(folder, name):
            return f"{_module_file(folder, name)} has the name of a module that is already imported"
    for change in _changes(command):
        if (package := reader(change.name)) and change.alters(env):
            verb = "removes" if change.removes else "sets"
            return f"{os.path.basename(change.path)} {verb} {change.name}, which {package} reads on import"
    return None


def differing(env: Mapping[str, str], template_env: Mapping[str, str]) -> set[str]:
    return {name for name, value in env.items() if value != template_env.get(name)} - {"PYTHONPATH"}


def variables_changed(command: Command) -> set[str]:
    return {change.name for change in _changes(command)}


def imports(command: Command) -> Iterator[str]:
    """What the script and its own modules import, as `module` or `module:name`."""
    for _, node in _own_code(command):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield from (f"{node.module}:{alias.name}" for alias in node.names if alias.name != "*")


def _folder(command: Command) -> str:
    target = command.argv[command.target or 0]
    return os.path.dirname(os.path.realpath(target)) if command.kind == "script" else os.getcwd()


def _module_file(folder: str, module: str) -> str | None:
    base = os.path.join(folder, *module.split("."))
    return next(filter(os.path.isfile, (f"{base}.py", f"{base}/__init__.py")), None)


def _changes(command: Command) -> Iterator[_Change]:
    """Variables that the script's own code sets or removes by name. The worker warns of the rest."""
    for path, node in _own_code(command):
        for key, value in _set_by(node):
            if (name := _literal(key)) is not None:
                yield _Change(path, name, _literal(value))
        for key in _removed_by(node):
            if (name := _literal(key)) is not None:
                yield _Change(path, name, removes=True)


def _own_code(command: Command) -> Iterator[tuple[str, ast.AST]]:
    """Of the script, and of the modules beside it that it imports."""
    target, folder = command.argv[command.target or 0], _folder(command)
    queue: list[str | None] = [target]
    if command.kind == "module":
        queue = [_module_file(folder, name) for name in (target, f"{target}.__main__", target.partition(".")[0])]
    seen: set[str] = set()
    while queue and len(seen) < 200:
        if (path := queue.pop()) is None or path in seen:
            continue
        seen.add(path)
        is_code = command.kind == "code" and path == target
        try:
            tree = ast.parse(path if is_code else _read(path))
        except (OSError, SyntaxError, ValueError, RecursionError):
            continue
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                queue += (_module_file(folder, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                queue.append(_module_file(folder, node.module))
            yield "the -c text" if is_code else path, node


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _literal(node: ast.expr | None) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def _set_by(node: ast.AST) -> Iterator[tuple[ast.expr | None, ast.expr]]:
    if isinstance(node, ast.Assign):
        for place in node.targets:
            if isinstance(place, ast.Subscript) and ast.unparse(place.value).endswith("environ"):
                yield place.slice, node.value
    elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("setdefault", "putenv", "update"):
        called = ast.unparse(node.func)
        if called.endswith(("environ.setdefault", "os.putenv")) and len(node.args) == 2:
            yield node.args[0], node.args[1]
        elif called.endswith("environ.update"):
            yield from ((ast.Constant(keyword.arg), keyword.value) for keyword in node.keywords)
            for argument in node.args:
                if isinstance(argument, ast.Dict):
                    yield from zip(argument.keys, argument.values, strict=True)


def _removed_by(node: ast.AST) -> Iterator[ast.expr]:
    if isinstance(node, ast.Delete):
        for place in node.targets:
            if isinstance(place, ast.Subscript) and ast.unparse(place.value).endswith("environ"):
                yield place.slice
    elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("pop", "unsetenv"):
        called = ast.unparse(node.func)
        if called.endswith(("environ.pop", "os.unsetenv")):
            yield from node.args[:1]
