"""Truncates a trace at a chosen moment while it is being read."""

import contextlib
import itertools
import os
from pathlib import Path
from unittest import mock

from opdiff._trace import mapping
from opdiff._trace.heap import Heap


@contextlib.contextmanager
def cut_after(reads, path, share, *, maps_all=False):
    """To that share of its size, once the last of these reads has its bytes or their mapping."""
    read, counter = Heap._read_range, itertools.count(1)

    def read_then_cut(heap, *where):
        data = read(heap, *where)
        if heap._path.name == Path(path).name and next(counter) == reads:
            os.truncate(path, int(Path(path).stat().st_size * share))
        return data

    smallest = 1 if maps_all else mapping._SMALLEST
    with (
        mock.patch.object(Heap, "_read_range", read_then_cut),
        mock.patch.object(mapping, "_SMALLEST", smallest),
    ):
        yield
