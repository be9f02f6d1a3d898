"""Reads the values that ops of one form have at one place, as one tensor."""

import torch
from torch import Tensor

from opdiff._trace.model import span
from opdiff._trace.reader import Trace, heap_of
from opdiff._trace.schema import Table

_SMALL = 1 << 16  # bytes of a storage that is read whole for any view of it


def are_one(trace: Trace, serials: Table) -> bool:
    """Whether all have the same elements, as the uses of a weight do."""
    values = trace.columns.values.take(serials)
    return all((values[name] == values[name][0]).all() for name in ("buffer", "offset"))


def stacked(trace: Trace, serials: Table) -> Tensor:
    """Along a new first dimension. They have one layout."""
    values, first = trace.columns.values.take(serials), trace.value(int(serials[0]))
    layout, (count, rest) = first.layout, divmod(first.storage_bytes, first.dtype.itemsize)
    is_alike = (values["offset"] == first.offset).all() and not (layout.conj or layout.neg or rest)
    if is_alike and first.numel and first.storage_bytes <= _SMALL:
        data = heap_of(trace).gather(values["buffer"])
        if data is not None and first.offset + span(layout.shape, layout.strides) <= count:
            memory = torch.from_numpy(data).view(first.dtype)
            strides = memory.shape[1], *layout.strides
            return memory.as_strided((len(serials), *layout.shape), strides, first.offset)
    return torch.stack([trace.value(serial).peek() for serial in serials.tolist()])
