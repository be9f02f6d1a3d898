"""Lists a computation's mutants, each one line of its source with one expression changed."""

import ast
import copy
import functools
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from mutation import rules

FOLDER = Path(__file__).parent / "computations"
COMPUTATIONS = sorted(path.stem for path in FOLDER.glob("[a-z]*.py"))
NOT_MUTATED = {"library", "prepare", "port", "build"}


@dataclass(frozen=True)
class Mutant:
    """`text` replaces line `line`, in which the expression `before` has become `after`."""

    computation: str
    line: int
    number: int
    rule: str
    before: str
    after: str
    text: str

    @property
    def id(self):
        return f"{self.computation}:{self.line}:{self.number}"

    @property
    def source(self):
        lines = source_of(self.computation).splitlines()
        lines[self.line - 1] = self.text
        return "\n".join(lines) + "\n"

    @property
    def change(self):
        return f"`{self.before}` -> `{self.after}`"


@functools.cache
def source_of(computation):
    return (FOLDER / f"{computation}.py").read_text()


@functools.cache
def mutants_of(computation):
    """Every mutant, in the order of the source. Many raise: only running them tells."""
    mutants, seen, on_line = [], set(), Counter()
    for statement, sites in _statements(source_of(computation)):
        line = statement.lineno
        seen.add((line, _text(statement)))
        for site in sites:
            for rule in rules.RULES:
                for replacement in rule(site):
                    text = _text(_replaced(statement, site.node, replacement))
                    if (line, text) not in seen:
                        seen.add((line, text))
                        on_line[line] += 1
                        change = rule.__name__, ast.unparse(site.node), ast.unparse(replacement)
                        mutants.append(Mutant(computation, line, on_line[line], *change, text))
    return tuple(mutants)


def _text(statement):
    return " " * statement.col_offset + ast.unparse(statement).splitlines()[0]


def _replaced(node, old, new):
    """Shares every subtree that does not hold `old`."""
    if node is old:
        return new
    if isinstance(node, list):
        return [_replaced(item, old, new) for item in node]
    if not isinstance(node, ast.AST) or not _may_hold(node, old):
        return node
    changed = copy.copy(node)
    for field, value in ast.iter_fields(node):
        setattr(changed, field, _replaced(value, old, new))
    return changed


def _may_hold(node, inner):
    return not isinstance(node, ast.expr) or (
        node.col_offset <= inner.col_offset < node.end_col_offset
    )


def _statements(source):
    """Each hand-written statement, without the body if it has one, and its expressions."""
    has_backward = "backward(" in source or "autograd.grad(" in source
    for top in ast.parse(source).body:
        if not isinstance(top, ast.FunctionDef | ast.ClassDef) or top.name in NOT_MUTATED:
            continue
        attributes = _bound(top, ast.Attribute)
        for function in top.body if isinstance(top, ast.ClassDef) else [top]:
            found = [node for node in ast.walk(function) if isinstance(node, ast.stmt)]
            variables = ()
            for statement in sorted(found, key=lambda node: node.lineno):
                header = _header(statement)
                if function.name != "by_hand" or not isinstance(statement, ast.Return):
                    yield header, _sites(header, variables, attributes, has_backward)
                variables = tuple(dict.fromkeys(_bound(header, ast.Name) + variables))


def _header(statement):
    header = copy.copy(statement)
    if hasattr(header, "body"):
        header.body, header.orelse, header.decorator_list = [ast.Pass()], [], []
    if any(n.end_lineno != header.lineno for n in ast.walk(header) if isinstance(n, ast.expr)):
        raise ValueError(f"To be mutated, this must fit on one line: {ast.unparse(header)}")
    return header


def _bound(tree, kind):
    """The variables or attributes that are assigned in the tree, latest first."""
    names = []
    for node in ast.walk(tree):
        if isinstance(node, kind) and isinstance(node.ctx, ast.Store):
            names.append(node.id if kind is ast.Name else node.attr)
        elif kind is ast.Name and isinstance(node, ast.arg) and node.arg not in ("self", "ctx"):
            names.append(node.arg)
    return tuple(dict.fromkeys(reversed(names)))


def _sites(statement, variables, attributes, has_backward):
    own = [_bound(n, ast.Name) for n in ast.walk(statement) if isinstance(n, ast.comprehension)]
    variables = tuple(dict.fromkeys(sum(own, ()) + variables))
    for node, parent, is_index in _expressions(statement, False):
        yield rules.Site(node, parent, variables, attributes, is_index, has_backward)


def _expressions(parent, is_index):
    """Each expression that is read, its parent, and whether it is part of an index or a bound."""
    if rules.number(parent) is not None:
        return
    is_range = isinstance(parent, ast.Call) and ast.unparse(parent.func).endswith("range")
    for node in ast.iter_child_nodes(parent):
        if isinstance(parent, ast.Subscript):
            inside = node is parent.slice
        else:
            inside = is_index or (is_range and node is not parent.func)
        if isinstance(node, ast.expr) and not isinstance(getattr(node, "ctx", None), ast.Store):
            yield node, parent, inside
        yield from _expressions(node, inside)
