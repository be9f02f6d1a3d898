"""Scalar arguments and results, as JSON. Decoding builds only numbers, text and torch constants."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

_CONSTANT_TYPES = (torch.dtype, torch.layout, torch.memory_format)
CONSTANTS: dict[str, Any] = {
    str(constant).removeprefix("torch."): constant
    for constant in vars(torch).values()
    if issubclass(type(constant), _CONSTANT_TYPES)
}


@dataclass(frozen=True, slots=True)
class Slot:
    """Stands for a tensor: its position among the op's inputs, or among its outputs."""

    position: int

    def __repr__(self) -> str:
        return f"<tensor {self.position}>"


@dataclass(frozen=True, slots=True)
class Device:
    """A device by name. `torch.device` would refuse one whose backend is not installed here."""

    name: str

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, slots=True)
class Unrecorded:
    """Stands for an object that a trace cannot hold, such as a generator or a function."""

    type_name: str

    def __repr__(self) -> str:
        return f"<{self.type_name}>"


def encode(item: Any, tensors: list[torch.Tensor]) -> Any:
    """`item` as JSON-ready data. Its tensors are appended to `tensors` and replaced by slots."""
    kind = type(item)
    if item is None or kind is int or kind is bool or kind is str:
        return item
    if isinstance(item, torch.Tensor):
        tensors.append(item)
        return {"tensor": len(tensors) - 1}
    if isinstance(item, list | tuple):
        return [encode(member, tensors) for member in item]
    if isinstance(item, float):
        return float(item) if math.isfinite(item) else {"float": str(float(item))}
    if isinstance(item, complex):
        return {"complex": [str(item.real), str(item.imag)]}
    if isinstance(item, _CONSTANT_TYPES):
        return {"torch": str(item).removeprefix("torch.")}
    if isinstance(item, torch.device):
        return {"device": str(item)}
    if isinstance(item, dict):
        return {"dict": {str(key): encode(member, tensors) for key, member in item.items()}}
    return {"object": kind.__name__}


def decode(data: Any, slots: int) -> Any:
    """The inverse of `encode`, for an op with that many tensors."""
    match data:
        case list():
            return [decode(member, slots) for member in data]
        case {"tensor": int(position)} if 0 <= position < slots:
            return Slot(position)
        case {"float": str(text)}:
            return float(text)
        case {"complex": [str(real), str(imaginary)]}:
            return complex(float(real), float(imaginary))
        case {"torch": str(name)}:
            return CONSTANTS.get(name, Unrecorded(name))
        case {"device": str(name)}:
            return Device(name)
        case {"dict": dict(members)}:
            return {key: decode(member, slots) for key, member in members.items()}
        case {"object": str(name)}:
            return Unrecorded(name)
        case int() if not -(1 << 63) <= data < 1 << 64:  # no op takes it, and no float holds it
            return Unrecorded("int")
        case dict():
            raise ValueError("an argument is of no known kind")
    return data


def leaves(item: Any) -> Iterator[Any]:
    if isinstance(item, list | tuple | dict):
        for member in item.values() if isinstance(item, dict) else item:
            yield from leaves(member)
    else:
        yield item


def map_leaves(convert: Callable[[Any], Any], item: Any) -> Any:
    if isinstance(item, list | tuple):
        return [map_leaves(convert, member) for member in item]
    if isinstance(item, dict):
        return {key: map_leaves(convert, member) for key, member in item.items()}
    return convert(item)


def positions(item: Any) -> list[int]:
    """The position of each tensor in an argument."""
    return [leaf.position for leaf in leaves(item) if isinstance(leaf, Slot)]
