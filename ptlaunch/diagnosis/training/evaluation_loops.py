"""Finds the loops in a script that run without gradients, as an evaluation does whose name does not say so."""

import ast
import re
from collections.abc import Iterable, Iterator

_WITHOUT_GRADIENTS = {"no_grad", "inference_mode"}
_TRAINS = re.compile(r"backward|step|train|optim|parameters")
_LOOPS = (ast.For, ast.While)


def lines(module: ast.Module) -> frozenset[int]:
    """Of each loop that is inside `no_grad` or has it in its own body, and that does not look like training."""
    loops = {loop for node in ast.walk(module) for loop in _without_gradients(node) if not _trains(loop)}
    return frozenset(line for loop in loops for line in range(loop.lineno, (loop.end_lineno or 0) + 1))


def _without_gradients(node: ast.AST) -> Iterator[ast.For | ast.While]:
    if _turns_gradients_off(node):
        yield from (inner for inner in ast.walk(node) if isinstance(inner, _LOOPS))
    elif isinstance(node, _LOOPS) and any(isinstance(one, ast.With) and _turns_gradients_off(one) for one in node.body):
        yield node


def _turns_gradients_off(node: ast.AST) -> bool:
    if isinstance(node, ast.With):
        return not _WITHOUT_GRADIENTS.isdisjoint(_called(node.items))
    return isinstance(node, ast.FunctionDef) and not _WITHOUT_GRADIENTS.isdisjoint(_called(node.decorator_list))


def _trains(loop: ast.For | ast.While) -> bool:
    return any(map(_TRAINS.search, _called([loop])))


def _called(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """The last name of each function that they call."""
    for inner in (inner for node in nodes for inner in ast.walk(node)):
        if isinstance(inner, ast.Call) and isinstance(inner.func, ast.Attribute):
            yield inner.func.attr
        elif isinstance(inner, ast.Call) and isinstance(inner.func, ast.Name):
            yield inner.func.id
