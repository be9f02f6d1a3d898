"""Finds the forward op behind a backward op, through autograd's sequence numbers.

Autograd numbers its nodes per thread, and makes an op's node just before the op is dispatched.
"""

import threading
from typing import Any, NamedTuple

import torch


class Site(NamedTuple):
    """What a backward op takes from its forward op."""

    root: int
    module: int
    stack: int
    op: int


def running_node() -> Any:
    return torch._C._current_autograd_node()


def accumulated_leaf(node: Any) -> torch.Tensor | None:
    """The tensor whose `.grad` the node writes, if it is such a node."""
    return node.variable if isinstance(node, torch._C._functions.AccumulateGrad) else None  # type: ignore[attr-defined]


class _Numbering:
    def __init__(self) -> None:
        self.sites: dict[int, Site] = {}
        self.next_number: int = torch._C._autograd._get_sequence_nr()
        self.rebased: Site | None = None


class ForwardSites:
    def __init__(self) -> None:
        self._own = threading.local()
        self._threads: list[_Numbering] = []
        self._numbering()

    def claim(self, site: Site, wrote_to_view: bool) -> None:
        """The nodes made since this thread's previous op belong to the op at `site`."""
        numbering = self._numbering()
        first, numbering.next_number = numbering.next_number, torch._C._autograd._get_sequence_nr()
        for number in range(first, numbering.next_number):
            # Writing to a view makes two more nodes afterwards, to splice it into its base.
            late = numbering.rebased if number < first + 2 else None
            numbering.sites[number] = late or site
        numbering.rebased = site if wrote_to_view else None

    def site_of(self, node: Any) -> Site | None:
        """A device runs backward on a thread of its own, so other threads are searched too."""
        number = node._sequence_nr()
        for numbering in (self._numbering(), *self._threads):
            if number in numbering.sites:
                return numbering.sites[number]
        return None

    def _numbering(self) -> _Numbering:
        numbering: _Numbering | None = getattr(self._own, "numbering", None)
        if numbering is None:
            numbering = self._own.numbering = _Numbering()
            numbering.next_number = 0 if self._threads else numbering.next_number
            self._threads.append(numbering)
        return numbering
