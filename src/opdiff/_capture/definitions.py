"""Finds the lines that make the Python numbers which a line of code uses. They run no op."""

import ast
import functools
import linecache
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from opdiff._trace import Frame

_FURTHEST = 6  # assignments and calls between a number and its use
_NUMERIC = ("abs", "float", "int", "len", "max", "min", "pow", "round")
Function = ast.FunctionDef | ast.Module


class _Line(NamedTuple):
    """The expressions that run on a line, and what encloses them, the innermost last."""

    expressions: list[ast.expr]
    scopes: tuple[Function | ast.ClassDef, ...]


@functools.lru_cache(32)
def _lines(text: str) -> dict[int, _Line]:
    found: dict[int, _Line] = {}

    def visit(node: ast.AST, scopes: tuple[Function | ast.ClassDef, ...]) -> None:
        children = list(ast.iter_child_nodes(node))
        own = [child for child in children if isinstance(child, ast.expr)]
        for line in (n for each in own for n in range(each.lineno, (each.end_lineno or 0) + 1)):
            found[line] = _Line(own, scopes)
        if isinstance(node, ast.Module | ast.FunctionDef | ast.ClassDef):
            scopes = (*scopes, node)
        for child in children:
            if not isinstance(child, ast.expr):
                visit(child, scopes)

    try:
        visit(ast.parse(text), ())
    except (SyntaxError, ValueError, RecursionError):  # the file has changed since it was imported
        return {}
    return found


def _variables(node: ast.AST) -> Iterator[str]:
    """Such as `scale` and `self.eps`. Those that index a tensor, or are called, are left out."""
    match node:
        case ast.Name(ctx=ast.Load()) | ast.Attribute(value=ast.Name(id="self"), ctx=ast.Load()):
            yield ast.unparse(node)
        case ast.Subscript(value=value):
            yield from _variables(value)
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _variables(child)


def _is_arithmetic(node: ast.expr) -> bool:
    calls = (ast.unparse(each.func) for each in ast.walk(node) if isinstance(each, ast.Call))
    return all(name in _NUMERIC or name.startswith("math.") for name in calls)


def _has_a_number(node: ast.expr) -> bool:
    constants = (each.value for each in ast.walk(node) if isinstance(each, ast.Constant))
    return any(type(value) in (int, float) for value in constants)


@functools.lru_cache(256)
def _assignments(scope: ast.AST) -> dict[str, list[ast.expr]]:
    """By variable, in the order of the source. A module's are those at its top level."""
    found: dict[str, list[ast.expr]] = {}
    for node in scope.body if isinstance(scope, ast.Module) else ast.walk(scope):
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                pairs = [(target, node.value)]
                if isinstance(target, ast.Tuple):
                    values = getattr(node.value, "elts", [node.value] * len(target.elts))
                    pairs = list(zip(target.elts, values, strict=False))
                for name, value in pairs:
                    found.setdefault(ast.unparse(name), []).append(value)
    return {name: sorted(own, key=lambda each: each.lineno) for name, own in found.items()}


class Definitions:
    def __init__(self, filenames: Mapping[str, str]) -> None:
        self._filenames = filenames
        self._files: dict[str, dict[int, _Line]] = {}

    def behind(self, stack: Sequence[Frame]) -> list[Frame]:
        """For the innermost frame. A line that holds a string could hold a secret, and is left."""
        line = self._line(stack[-1])
        names = [name for each in line.expressions for name in _variables(each)] if line else []
        found = (frame for name in names for frame in self._of(name, stack, _FURTHEST))
        return [frame for frame in dict.fromkeys(found) if not {*"'\""} & set(frame.code)]

    def _line(self, frame: Frame) -> _Line | None:
        if frame.file not in self._files:
            text = "".join(linecache.getlines(self._filenames.get(frame.file, "")))
            self._files[frame.file] = _lines(text)
        return self._files[frame.file].get(frame.line)

    def _of(self, name: str, stack: Sequence[Frame], hops: int) -> Iterator[Frame]:
        frame, is_attribute = stack[-1], "." in name
        scopes = line.scopes if hops and (line := self._line(frame)) else ()
        for scope in (s for s in reversed(scopes) if isinstance(s, ast.ClassDef) == is_attribute):
            values = _assignments(scope).get(name, [])
            if earlier := [v for v in values if is_attribute or v.lineno < frame.line]:
                yield from self._made_by(earlier[-1], stack, hops, is_attribute)
                return
            if isinstance(scope, ast.FunctionDef) and name in _parameters(scope):
                yield from self._passed_as(name, scope, stack, hops)
                return

    def _made_by(
        self, value: ast.expr, stack: Sequence[Frame], hops: int, is_last: bool = False
    ) -> Iterator[Frame]:
        frame = stack[-1]
        code = linecache.getline(self._filenames[frame.file], value.lineno).strip()
        scopes = line.scopes if (line := self._files[frame.file].get(value.lineno)) else ()
        function = getattr(scopes[-1], "name", "<module>") if scopes else frame.function
        here = Frame(frame.file, value.lineno, function, code, frame.role)
        if _is_arithmetic(value):
            yield from [here] * (is_last or _has_a_number(value))
            for name in () if is_last else _variables(value):
                yield from self._of(name, [*stack[:-1], here], hops - 1)

    def _passed_as(
        self, name: str, function: ast.FunctionDef, stack: Sequence[Frame], hops: int
    ) -> Iterator[Frame]:
        line = self._line(stack[-2]) if len(stack) > 1 else None
        for call in (c for each in (line.expressions if line else ()) for c in ast.walk(each)):
            if not isinstance(call, ast.Call):
                continue
            is_spread = any(isinstance(each, ast.Starred) for each in call.args)
            if ast.unparse(call.func).rpartition(".")[2] != function.name or is_spread:
                continue
            names = [each for each in _parameters(function) if each not in ("self", "cls")]
            given = dict(zip(names, call.args, strict=False))
            given |= {keyword.arg or "**": keyword.value for keyword in call.keywords}
            if name in given:
                yield from self._made_by(given[name], stack[:-1], hops)
            elif "**" not in given and (default := _parameters(function)[name]):
                yield from self._made_by(default, stack, hops)


def _parameters(function: ast.FunctionDef) -> dict[str, ast.expr | None]:
    """With their defaults."""
    own = function.args
    positional = [*own.posonlyargs, *own.args]
    defaults = [*[None] * (len(positional) - len(own.defaults)), *own.defaults, *own.kw_defaults]
    return {a.arg: d for a, d in zip([*positional, *own.kwonlyargs], defaults, strict=True)}
