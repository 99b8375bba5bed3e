"""Finds the loops in a script that run without gradients, as an evaluation does whose name does not say so."""

import ast
import re
from collections.abc import Iterable, Iterator

_WITHOUT_GRADIENTS = {"no_grad", "inference_mode"}
_TRAINS = re.compile(r"backward|step|train|optim|parameters")
_Loop = ast.For | ast.While | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


def lines(module: ast.Module) -> frozenset[int]:
    """Of each loop that is inside `no_grad`, or enters it on each round, and that does not look like training."""
    scopes = [node for node in ast.walk(module) if _turns_gradients_off(node)]
    functions = {scope.name for scope in scopes if isinstance(scope, ast.FunctionDef)}
    inside = [loop for scope in scopes for loop in _loops(scope)]
    around = [loop for loop in _loops(module) if _enters_no_grad(loop, functions)]
    evaluating = [loop for loop in (*inside, *around) if not _trains(loop)]
    return frozenset(line for loop in evaluating for line in range(loop.lineno, (loop.end_lineno or 0) + 1))


def _loops(scope: ast.AST) -> Iterator[_Loop]:
    return (node for node in ast.walk(scope) if isinstance(node, _Loop))


def _enters_no_grad(loop: _Loop, functions: set[str]) -> bool:
    """In its own body, or by a plain call there of one of these functions."""
    body: list[ast.AST] = [*loop.body] if isinstance(loop, (ast.For, ast.While)) else [loop]
    simple = [node for node in body if not hasattr(node, "body")]
    has_a_block = any(isinstance(node, ast.With) and _turns_gradients_off(node) for node in body)
    return has_a_block or not functions.isdisjoint(_called(simple))


def _turns_gradients_off(node: ast.AST) -> bool:
    if isinstance(node, ast.With):
        return not _WITHOUT_GRADIENTS.isdisjoint(_called(node.items))
    return isinstance(node, ast.FunctionDef) and not _WITHOUT_GRADIENTS.isdisjoint(_called(node.decorator_list))


def _trains(loop: _Loop) -> bool:
    return any(map(_TRAINS.search, _called([loop])))


def _called(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """The last name of each function that they call."""
    for inner in (inner for node in nodes for inner in ast.walk(node)):
        if isinstance(inner, ast.Call) and isinstance(inner.func, ast.Attribute):
            yield inner.func.attr
        elif isinstance(inner, ast.Call) and isinstance(inner.func, ast.Name):
            yield inner.func.id
