"""Where an FX node came from in the user's code, and which node is running."""

import linecache
import re
import sys
import weakref
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import fx, nn

_FRAME = re.compile(r'File "(.+)", line (\d+), in (.+)')
_ASSIGNED = re.compile(r"(?:^|;)\s*(\w+)(?:\s*: [^=]+)? = ")
_VARIABLE = re.compile(r"\b([LG])\['(\w+)'\]")
_ATTRIBUTE = re.compile(r"'([^']+)'|(\w+)")


class Origin(NamedTuple):
    """`modules` spells the running modules as Dynamo does: `L['self'].blocks.0`."""

    node: str
    target: str
    frames: tuple[tuple[str, int, str], ...]
    modules: tuple[str, ...]


def origin_of(node: fx.Node) -> Origin:
    """A node that a pass made has no stack, and takes that of the nearest one before it."""
    known = node
    while not known.meta.get("stack_trace") and known.prev.op != "root":
        known = known.prev
    frames = _FRAME.findall(known.meta.get("stack_trace") or "")
    modules = known.meta.get("nn_module_stack") or known.meta.get("fwd_nn_module_stack") or {}
    target = node.meta.get("original_aten") or node.target
    return Origin(
        node.name,
        str(getattr(target, "overloadpacket", None) or getattr(target, "__name__", target)),
        tuple((file, int(line), function) for file, line, function in frames),
        tuple(str(path) for path, _ in modules.values()),
    )


_origins_by_line: weakref.WeakKeyDictionary[CodeType, tuple[str, dict[int, Origin]]]
_origins_by_line = weakref.WeakKeyDictionary()


def _generated_lines(frame: FrameType) -> dict[int, Origin]:
    code = frame.f_code
    # Equal code is one key, though it may stand for another graph.
    file, lines = _origins_by_line.get(code, ("", {}))
    if file != code.co_filename:
        module, lines = frame.f_locals.get("self"), {}
        nodes = (
            {n.name: n for n in module.graph.nodes} if isinstance(module, fx.GraphModule) else {}
        )
        for number, text in enumerate(linecache.getlines(code.co_filename), 1):
            if name := next((name for name in _ASSIGNED.findall(text) if name in nodes), None):
                lines[number] = origin_of(nodes.pop(name))
        _origins_by_line[code] = code.co_filename, lines
    return lines


def _running_nodes() -> Iterator[Origin]:
    """Innermost first, out to the call of the graph."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "run_graph":
        code = frame.f_code
        if code.co_name == "forward" and code.co_filename.startswith("<"):
            if origin := _generated_lines(frame).get(frame.f_lineno):
                yield origin
        elif code is fx.Interpreter.run_node.__code__:
            yield origin_of(frame.f_locals["n"])
        frame = frame.f_back


def run_graph(function: Any, arguments: Any) -> Any:
    """Marks the stack, for `running_origin`."""
    return function(*arguments)


def running_origin() -> Origin | None:
    """Inside a subgraph, such as a checkpoint's: its node's line, under the outer node's name."""
    nodes = list(_running_nodes())
    return nodes[0]._replace(node=nodes[-1].node) if nodes else None


def module_at(path: str, variables: Mapping[str, Mapping[str, Any]]) -> nn.Module | None:
    """Follows one of `Origin.modules` from the compiled frame's locals (L) or globals (G)."""
    if (start := _VARIABLE.search(path)) is None:
        return None
    found = variables[start[1]].get(start[2])
    if isinstance(owner := getattr(found, "__self__", None), nn.Module):
        found = owner
    for quoted, bare in _ATTRIBUTE.findall(path[start.end() :]):
        name = quoted or bare
        if isinstance(found, nn.Module) and name in found._modules:
            found = found._modules[name]
        elif isinstance(found, list | tuple) and name.isdecimal() and int(name) < len(found):
            found = found[int(name)]
        elif isinstance(found, dict):
            found = found.get(name)
        elif name not in ("_modules", "__self__", "__dict__"):
            found = getattr(found, "__dict__", {}).get(name)  # not `getattr`, which may run code
    return found if isinstance(found, nn.Module) else None
