"""Spells a dumped call as an aten op where that is plain, so that it can be replayed."""

import inspect
import re
from typing import Any, NamedTuple

import torch

from opdiff._import.calls import Call, Dumped
from opdiff._ops import tables, traits
from opdiff._trace.arguments import leaves

_OPERATORS = {
    "truediv": "div", "floordiv": "floor_divide", "mod": "remainder", "radd": "add", "rmul": "mul",
    "iadd": "add", "isub": "sub", "imul": "mul", "itruediv": "div", "idiv": "div",
    "cross_entropy": "cross_entropy_loss", "logsigmoid": "log_sigmoid",
}  # fmt: skip
# These take the arguments of the aten op of their name in another order or sense.
_FALSE_FRIENDS = ("Tensor.where", "Torch.embedding", "Torch.batch_norm", "Torch.instance_norm")
_RANDOM = re.compile(r"dropout|\.rand|bernoulli|multinomial|normal_?$|uniform|gumbel|rrelu|poisson")
_REDUCTIONS = {"none": 0, "mean": 1, "sum": 2}
_NOT_FOR_ATEN = ("inplace", "_stacklevel")
_SYNONYMS = {"self": "input", "indices": "input", "dim": "axis"}
_TYPES: dict[str, tuple[type, ...]] = {
    "Tensor": (Dumped,), "int": (int,), "SymInt": (int,), "float": (int, float), "bool": (bool,),
    "number": (int, float, bool), "str": (str,), "ScalarType": (torch.dtype,),
}  # fmt: skip

# msProbe sees only the last autograd node of a call, which for these is the only one. Each has its
# backward op, that op's name for the forward input or result, and the arguments passed on.
_BACKWARDS = {
    "aten.gelu": ("aten.gelu_backward", "self", ("approximate",)),
    "aten.silu": ("aten.silu_backward", "self", ()),
    "aten.relu": ("aten.threshold_backward", "self", ()),
    "aten.tanh": ("aten.tanh_backward", "output", ()),
    "aten.sigmoid": ("aten.sigmoid_backward", "output", ()),
    "aten.softmax": ("aten._softmax_backward_data", "output", ("dim",)),
    "aten.log_softmax": ("aten._log_softmax_backward_data", "output", ("dim",)),
}


class Spelling(NamedTuple):
    name: str
    overload: str
    arguments: dict[str, Any]
    is_random: bool = False


def spell(call: Call, forward: Call | None) -> Spelling:
    """A call that is no plain aten op keeps msProbe's name."""
    name = re.sub(r"^NPU\.", "npu.", call.api)
    if call.way != "forward":
        gradients = {f"grad{place}": item for place, item in enumerate(call.args)}
        suffix = "backward" if call.way == "backward" else "parameter_gradients"
        plain = _backward(call, forward) if forward else None
        return plain or Spelling(f"{name}_{suffix}", "default", gradients)
    args, kwargs = _by_name(call)
    arguments = {f"arg{place}": item for place, item in enumerate(args)} | kwargs
    if call.is_module:
        arguments |= {f"parameter {key}": item for key, item in call.parameters.items()}
    if _is_random(call, arguments):
        return Spelling(name, "default", arguments, is_random=True)
    return _forward(call.api, args, kwargs) or Spelling(name, "default", arguments)


def _by_name(call: Call) -> tuple[list[Any], dict[str, Any]]:
    """Those of `torch.nn.functional` that are written in Python have an order of their own."""
    family, _, name = call.api.partition(".")
    function = vars(torch.nn.functional).get(name) if family == "Functional" else None
    if not inspect.isfunction(function) or function.__code__.co_flags & inspect.CO_VARARGS:
        return call.args, call.kwargs
    try:
        bound = inspect.signature(function).bind(*call.args, **call.kwargs)
    except TypeError:
        return call.args, call.kwargs
    bound.apply_defaults()
    return [], dict(bound.arguments)


def _is_random(call: Call, arguments: dict[str, Any]) -> bool:
    if call.api.endswith("scaled_dot_product_attention"):
        return bool(arguments.get("dropout_p", arguments.get("arg4")))
    if arguments.get("training") is False or arguments.get("p") == 0:
        return False
    drops = arguments.get("keep_prob", 1) != 1 or bool(arguments.get("dropout_p"))
    return drops or bool(_RANDOM.search(call.api.lower()))


def _forward(api: str, args: list[Any], kwargs: dict[str, Any]) -> Spelling | None:
    """An in-place call becomes the pure op, since its input is dumped before it runs."""
    family, _, short = api.partition(".")
    short = short.strip("_") if short.endswith("__") else short.removesuffix("_")
    short = _OPERATORS.get(short, short)
    name = f"aten.{short}"
    if family not in ("Functional", "Torch", "Tensor") or api in _FALSE_FRIENDS:
        return None
    has_tensor = any(isinstance(leaf, Dumped) for leaf in leaves([args, kwargs]))
    if not has_tensor or name in tables.MOVES or "foreach" in name or "fused" in name:
        return None
    packet = getattr(torch.ops.aten, short, None) if short.isidentifier() else None
    for overload in packet.overloads() if isinstance(packet, torch._ops.OpOverloadPacket) else ():
        is_replayable = traits.allowed_kernel(name, overload) or short.startswith("scaled_dot")
        if is_replayable and (schema := getattr(packet, overload)._schema).is_mutable is False:
            bound = _bind(schema, args, _adapted(name, kwargs))
            if bound is not None:
                return Spelling(name, overload, bound)
    return None


def _adapted(name: str, kwargs: dict[str, Any]) -> dict[str, Any]:
    kwargs = {key: item for key, item in kwargs.items() if key not in _NOT_FOR_ATEN}
    if isinstance(reduction := kwargs.get("reduction"), str):
        kwargs["reduction"] = _REDUCTIONS.get(reduction, reduction)
    if name == "aten.embedding":  # the rest matter to its gradient alone
        return {key: kwargs.get(key) for key in ("input", "weight", "max_norm")}
    if name == "aten.batch_norm":
        kwargs["cudnn_enabled"] = False
        if kwargs.get("training"):  # msProbe does not dump what it writes to these
            kwargs |= {"running_mean": None, "running_var": None}
    return kwargs


def _bind(schema: Any, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """The arguments by the schema's names, if every one that is given fits."""
    positional = [parameter.name for parameter in schema.arguments if not parameter.kwarg_only]
    given = dict(zip(positional, args, strict=False))
    if len(args) > len(positional) or given.keys() & kwargs.keys():
        return None
    given |= kwargs
    bound = {}
    for parameter in schema.arguments:
        name, kind = parameter.name, str(parameter.real_type)
        if (key := name if name in given else _SYNONYMS.get(name)) in given:
            item = given.pop(key)
            if type(item) is int and re.search(r"List\[(int|SymInt)\]", kind):
                item = [item] * (parameter.N or 1) if name != "dim" else [item]
            if not _fits(item, kind):
                return None
            bound[name] = item
        elif not parameter.has_default_value():
            return None
        elif not re.search("ScalarType|Layout|MemoryFormat", kind):
            bound[name] = parameter.default_value
    return bound if all(item is None for item in given.values()) else None


def _fits(item: Any, kind: str) -> bool:
    if kind.startswith("Optional["):
        return item is None or _fits(item, kind[len("Optional[") : -1])
    if kind.startswith("List["):
        return type(item) is list and all(_fits(each, kind[len("List[") : -1]) for each in item)
    return type(item) in _TYPES.get(kind, ())


def _backward(call: Call, forward: Call) -> Spelling | None:
    spelled = spell(forward, None)
    is_in_place = forward.api.endswith("_") or _by_name(forward)[1].get("inplace")
    # In place on a view, the node is that of the whole base tensor.
    if spelled.name not in _BACKWARDS or is_in_place:
        return None
    name, saved, passed_on = _BACKWARDS[spelled.name]
    tensors = [spelled.arguments["self"], *leaves([forward.outputs, call.args, call.outputs])]
    if len(tensors) != 4 or not all(isinstance(tensor, Dumped) for tensor in tensors):
        return None
    if len({(tensor.shape, tensor.dtype) for tensor in tensors}) > 1:
        return None
    source, result, gradient, _ = tensors
    arguments = {"grad_output": gradient, saved: source if saved == "self" else result}
    arguments |= {key: spelled.arguments[key] for key in passed_on}
    if spelled.name == "aten.relu":
        arguments["threshold"] = 0
    elif "dim" in arguments:
        arguments["input_dtype"] = source.dtype
    return Spelling(name, "default", arguments)
