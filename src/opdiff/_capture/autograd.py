"""Finds the forward op behind a backward op, through autograd's sequence numbers.

Autograd numbers its nodes per thread, and makes an op's node just before the op is dispatched.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from opdiff._capture.modules import ModulePath

# No graph is this large, so older nodes are forgotten and a long run's memory stays bounded.
_REMEMBERED_NODES = 1 << 19


class Checkpoint(NamedTuple):
    """Where `checkpoint` was called."""

    module: ModulePath
    stack: int


class Site(NamedTuple):
    """What a backward op takes from its forward op."""

    root: int
    module: int
    stack: int
    op: int
    name: str
    checkpoint: Checkpoint | None


running_node: Callable[[], Any] = torch._C._current_autograd_node
next_node_number = torch._C._autograd._get_sequence_nr


def accumulated_leaf(node: Any) -> torch.Tensor | None:
    """The tensor whose `.grad` the node writes, if it is such a node."""
    return node.variable if isinstance(node, torch._C._functions.AccumulateGrad) else None  # type: ignore[attr-defined]


def _letters(name: str) -> str:
    """`addmm` for both `aten.addmm_` and `AddmmBackward0`."""
    return name.rpartition(".")[2].partition("Backward")[0].replace("_", "").lower()


class _Numbering:
    def __init__(self, next_number: int) -> None:
        self.sites: dict[int, Site] = {}
        self.next_number = next_number
        self.rebased: Site | None = None
        self.last_found: Site | None = None


class ForwardSites:
    def __init__(self) -> None:
        self._own = threading.local()
        self._own.numbering = _Numbering(next_node_number())
        self._threads: list[_Numbering] = [self._own.numbering]
        self._last_use: dict[int, Site] = {}  # by the address of a leaf tensor

    def has_nothing_to_claim(self) -> bool:
        numbering = self._numbering()
        return numbering.rebased is None and numbering.next_number == next_node_number()

    def claim(self, site: Site, inputs: list[torch.Tensor], written: Sequence[int]) -> None:
        """The nodes made since this thread's previous op belong to the op at `site`."""
        numbering = self._numbering()
        first, numbering.next_number = numbering.next_number, next_node_number()
        # Writing to a view makes two more nodes afterwards, to splice it into its base.
        late = numbering.rebased
        own = first + 2 if late else first
        for number in range(first, numbering.next_number):
            numbering.sites[number] = late if late and number < own else site
            numbering.sites.pop(number - _REMEMBERED_NODES, None)
        tracked = [tensor for tensor in inputs if tensor.requires_grad]
        if own < numbering.next_number:
            self._last_use |= {tensor._cdata: site for tensor in tracked if tensor.is_leaf}
        rebases = (
            tracked and torch.is_grad_enabled() and any(inputs[at]._is_view() for at in written)
        )
        numbering.rebased = site if rebases else None

    def site_of(self, node: Any) -> Site | None:
        own = self._numbering()
        if (leaf := accumulated_leaf(node)) is not None:  # no op made this node
            return self._last_use.get(leaf._cdata, own.last_found)
        # Backward may run on another thread than forward did, and threads reuse each other's
        # numbers. The node's name tells them apart, unless they ran the same op.
        number = node._sequence_nr()
        if self._threads == [own]:
            own.last_found = own.sites.get(number)
            return own.last_found
        found = [other.sites[number] for other in (own, *self._threads) if number in other.sites]
        found.sort(key=lambda site: _letters(site.name) != _letters(node.name()))
        own.last_found = found[0] if found else None
        return own.last_found

    def _numbering(self) -> _Numbering:
        numbering: _Numbering | None = getattr(self._own, "numbering", None)
        if numbering is None:
            numbering = self._own.numbering = _Numbering(0)
            self._threads.append(numbering)
        return numbering
