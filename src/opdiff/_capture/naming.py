"""Names the tensors inside a model's arguments or output, as in `output.logits`."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils._pytree import SUPPORTED_NODES


def named_leaves(name: str, item: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """`depth` bounds the nesting, which may have no end."""
    members: Any
    if isinstance(item, Mapping):
        members = ((f"{name}.{key}", member) for key, member in item.items())
    elif isinstance(item, list | tuple):
        members = ((f"{name}[{place}]", member) for place, member in enumerate(item))
    elif dataclasses.is_dataclass(item) and not isinstance(item, torch.Tensor):
        members = (
            (f"{name}.{f.name}", getattr(item, f.name, None)) for f in dataclasses.fields(item)
        )
    else:
        yield name, item
        return
    for path, member in members if depth else ():
        yield from named_leaves(path, member, depth - 1)


def named_tensors(name: str, item: Any) -> Iterator[tuple[str, torch.Tensor]]:
    leaves = named_leaves(name, item, 6)
    return ((path, leaf) for path, leaf in leaves if isinstance(leaf, torch.Tensor))


def pytree_leaves(name: str, item: Any) -> Iterator[tuple[str, Any]]:
    """Also those in the classes that a library has registered with torch."""
    for path, leaf in named_leaves(name, item, 64):
        if node := SUPPORTED_NODES.get(type(leaf)):
            yield from pytree_leaves(path, list(node.flatten_fn(leaf)[0]))
        else:
            yield path, leaf


def held_tensors(name: str, item: Any, depth: int = 3) -> Iterator[tuple[str, torch.Tensor]]:
    """Those of any other object, such as a module, a cache or a distribution."""
    if isinstance(item, torch.nn.Module):
        yield from named_tensors(name, item.state_dict(keep_vars=True))
    elif depth and not (callable(item) or inspect.ismodule(item)):
        for path, leaf in named_leaves(name, getattr(item, "__dict__", {}), 3):
            is_tensor = isinstance(leaf, torch.Tensor)
            yield from [(path, leaf)] if is_tensor else held_tensors(path, leaf, depth - 1)
