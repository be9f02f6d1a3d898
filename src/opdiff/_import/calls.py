"""Parses one step of a dump into calls: of Python APIs and modules, forward and backward."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from opdiff._errors import OpdiffError
from opdiff._import.files import read_json
from opdiff._import.stacks import read_stacks
from opdiff._trace import Frame
from opdiff._trace.arguments import CONSTANTS, Unrecorded
from opdiff._trace.model import Statistics

_API = re.compile(r"(?P<api>\w+\.[\w.]+)\.(?P<count>\d+)\.(?P<way>forward|backward)")
_MODULE = re.compile(
    r"Module\.(?:(?P<path>.*)\.)?(?P<type>[^.]+)\.(?P<way>forward|backward|parameters_grad)"
    r"(?:\.(?P<count>\d+))?"
)
_DEVICE = re.compile(r"(cpu|cuda|npu|xpu|mps)(:\d+)?")
_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_OPTIMIZERS = ("torch/optim/", "torch/nn/utils/clip_grad.py")
_TASKS = ("statistics", "tensor")
_DEEPEST = 32
_LONGEST_NAME = 4096


@dataclass(frozen=True, slots=True)
class Dumped:
    """A tensor as dump.json describes it. A dtype that this torch lacks is None."""

    dtype: torch.dtype | None
    shape: tuple[int, ...]
    statistics: Statistics
    file: str | None


@dataclass(frozen=True, slots=True)
class Call:
    """`api` is `Functional.gelu`, or for a module `Module.Linear`. `forward` is a call's key."""

    key: str
    api: str
    way: str
    phase: str
    module: str
    forward: str | None
    stack: tuple[Frame, ...]
    args: list[Any]
    kwargs: dict[str, Any]
    outputs: Any
    parameters: dict[str, Any]  # of the module that it is, or that it runs in

    @property
    def is_module(self) -> bool:
        return self.api.startswith("Module.")


def read_calls(folder: Path) -> list[Call]:
    """In the order in which they finished."""
    path = folder / "dump.json"
    dump = read_json(path)
    if not isinstance(data := dump.get("data"), dict):
        raise OpdiffError(f"{path} is not msProbe's: it has no `data`.")
    if (framework := dump.get("framework", "pytorch")) != "pytorch":
        raise OpdiffError(f"{path} is a dump of {framework!r:.40}. Only PyTorch's can be imported.")
    if (task := dump.get("task")) not in _TASKS:
        raise OpdiffError(f"{path} is of the task {task!r:.40}. Dump 'statistics' or 'tensor'.")
    parents = read_json(folder / "construct.json", optional=True)
    stacks = read_stacks(folder / "stack.json")
    calls = []
    for key in data:
        try:
            calls.append(_call(key, data, parents, stacks))
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
            raise OpdiffError(f"{path} has a malformed entry, {key:.200}: {error}.") from None
    return calls


def _call(
    key: str, data: dict[str, Any], parents: dict[str, Any], stacks: dict[str, tuple[Frame, ...]]
) -> Call:
    entry = data[key]
    owner: object
    if found := _MODULE.fullmatch(key):
        api, path = f"Module.{found['type']}", f"{found['path']}." if found["path"] else ""
        forward = owner = f"Module.{path}{found['type']}.forward.{found['count'] or 0}"
    elif found := _API.fullmatch(key):
        api, forward = found["api"], f"{found['api']}.{found['count']}.forward"
        owner = parents.get(forward)
        owner = owner[0] if isinstance(owner, list) and owner else owner  # with its micro-step
    else:
        raise ValueError("its name is neither an API's nor a module's")
    if max(len(key), len(str(owner))) > _LONGEST_NAME:
        raise ValueError(f"its name, or its module's, has more than {_LONGEST_NAME:,} characters")
    way, stack = found["way"], stacks.get(forward, ())
    args, kwargs = entry.get("input_args", entry.get("input", [])), entry.get("input_kwargs", {})
    if way == "parameters_grad":
        args, kwargs, outputs = [], {}, dict(sorted(entry.items()))
    else:
        outputs = entry.get("output", [])
    parameters = data.get(str(owner), {}).get("parameters", {}) if way == "forward" else {}
    return Call(
        key=key,
        api=api,
        way=way,
        phase=_phase(way, stack, entry.get("is_recompute") is True),
        module=_module_path(str(owner)),
        forward=None if way == "forward" else forward,
        stack=stack,
        args=[_item(item) for item in args or ()],
        kwargs={name: _item(item) for name, item in (kwargs or {}).items()},
        outputs=_item(outputs),
        parameters={name: _item(item) for name, item in (parameters or {}).items()},
    )


def _phase(way: str, stack: tuple[Frame, ...], is_recomputed: bool) -> str:
    if way != "forward" or is_recomputed:
        return "backward"
    inner = [frame for frame in stack if frame.file.startswith(_OPTIMIZERS)]
    # A closure runs the user's forward pass inside the optimizer's step.
    runs_closure = inner and any(f.role == "user" for f in stack[stack.index(inner[-1]) :])
    return "optimizer" if inner and not runs_closure else "forward"


def _module_path(key: str) -> str:
    found = _MODULE.fullmatch(key)
    parts = [part for part in ((found and found["path"]) or "").split(".") if part not in _WRAPPERS]
    return ".".join(parts).removeprefix("module.")


def _item(data: Any, depth: int = 0) -> Any:
    if depth > _DEEPEST:
        raise ValueError("its arguments are nested too deeply")
    match data:
        case list():
            return [_item(member, depth + 1) for member in data]
        case {"type": "numpy.ndarray"}:
            return Unrecorded("ndarray")
        case {"type": str(), "dtype": str(), "shape": _}:
            return _tensor(data)
        case {"type": "torch.dtype", "value": str(name)}:
            name = name.removeprefix("torch.")
            return None if name == "None" else CONSTANTS.get(name, Unrecorded(name))
        case {"type": "slice", "value": list(bounds)}:
            return {"slice": _item(bounds, depth + 1)}
        case {"type": str(kind), "value": value} if kind != "torch.device":
            return _item(value, depth + 1)
        case {"type": str(kind)}:
            return Unrecorded(kind)
        case dict():
            return {name: _item(member, depth + 1) for name, member in data.items()}
        case str() if _DEVICE.fullmatch(data):  # the sides are meant to differ in this
            return Unrecorded("torch.device")
        case int() if abs(data) >= 1 << 64:
            return Unrecorded("int")
    return data


def _tensor(data: dict[str, Any]) -> Dumped:
    shape, file = tuple(data["shape"]), data.get("data_name")
    if len(shape) > 64 or not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError("a shape is not a list of sizes")
    if math.prod(max(size, 1) for size in shape) > 1 << 40:
        raise ValueError("a shape is too large")
    dtype = CONSTANTS.get(data["dtype"].removeprefix("torch."))
    numbers = (data.get(name) for name in ("Max", "Min", "Mean", "Norm"))
    return Dumped(
        dtype if isinstance(dtype, torch.dtype) and "qint" not in str(dtype) else None,
        shape,
        Statistics(*(None if number is None else float(number) for number in numbers)),
        file if isinstance(file, str) and file != "-1" else None,
    )
