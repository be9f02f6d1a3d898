"""A value whose elements are held in memory, and not in a trace."""

import dataclasses

from torch import Tensor

from opdiff._trace.model import Layout, Value

ALIGNMENT = 64  # an offset is kept modulo this many elements, which keeps any misalignment


def held_in(memory: Tensor, value: Value, layout: Layout, offset: int = 0) -> Value:
    """It keeps the value's place in the dataflow. `memory` is flat."""
    return dataclasses.replace(
        value,
        layout=layout,
        offset=offset,
        skipped=None,
        storage_bytes=memory.nbytes,
        content_hash=None,
        read_memory=lambda: memory,
    )
