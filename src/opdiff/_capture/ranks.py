"""Which rank this process is."""

import os
from typing import NamedTuple

import torch.distributed as dist


class Rank(NamedTuple):
    rank: int
    world_size: int


def current_rank() -> Rank | None:
    """None outside a distributed job."""
    if dist.is_available() and dist.is_initialized():
        return Rank(dist.get_rank(), dist.get_world_size())
    given = [os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE")]
    return Rank(*map(int, given)) if all(text.isdecimal() for text in given) else None
