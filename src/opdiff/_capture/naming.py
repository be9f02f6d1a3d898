"""Names the tensors inside a model's arguments or output, as in `output.logits`."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch


def named_tensors(name: str, item: Any, depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    members: Any = ()
    if isinstance(item, torch.Tensor):
        yield name, item
    elif isinstance(item, Mapping):
        members = ((f"{name}.{key}", member) for key, member in item.items())
    elif isinstance(item, list | tuple):
        members = ((f"{name}[{place}]", member) for place, member in enumerate(item))
    elif dataclasses.is_dataclass(item):
        members = (
            (f"{name}.{f.name}", getattr(item, f.name, None)) for f in dataclasses.fields(item)
        )
    for path, member in members if depth < 6 else ():
        yield from named_tensors(path, member, depth + 1)
