"""An op between its start and its record, and what may be done to it there."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from opdiff._capture.forms import Form
from opdiff._capture.places import Whereabouts
from opdiff._capture.signatures import Signature
from opdiff._capture.values import PendingWrite
from opdiff._devices.backend import rng_fingerprint


@dataclass(slots=True)
class Call:
    """An op whose inputs are recorded and which has yet to finish."""

    signature: Signature
    where: Whereabouts
    form: Form
    tensors: list[torch.Tensor]
    inputs: list[int]
    pending: Sequence[PendingWrite] = ()
    random_source: tuple[torch.device, torch.Generator | None] | None = None
    rng: int | None = None

    def note_generator(self, arguments: dict[str, Any]) -> None:
        device = arguments.get("device")
        if not isinstance(device, torch.device):
            device = self.tensors[0].device if self.tensors else torch.device("cpu")
        generator = arguments.get("generator")
        self.random_source = device, generator if isinstance(generator, torch.Generator) else None
        self.rng = rng_fingerprint(*self.random_source)

    def drew_random(self) -> bool:
        """Attention without dropout is tagged as random, and a custom op that draws is not."""
        if self.random_source is None or self.rng is None:
            return self.signature.seeded
        return rng_fingerprint(*self.random_source) != self.rng


class Correction(Protocol):
    """Changes ops of a rerun, which it knows by their index in the first run's trace."""

    def before(self, index: int, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments to use instead."""

    def after(self, outputs: list[torch.Tensor]) -> None:
        """May overwrite the outputs."""


class Distribution(Protocol):
    """Handles collectives and DTensors. `distributed/` does that, on top of the recorder."""

    is_in_use: bool

    def dispatch(
        self, mode: Any, func: Any, signature: Signature, types: Any, args: Any, kwargs: Any
    ) -> Any:
        """May take an op over from the dispatch mode."""

    def makes_gradient(self, call: Call) -> bool:
        """Whether an op in a leaf's node gives that leaf's gradient."""

    def may_repeat_collectives(self) -> bool:
        """Whether all ranks are at this point too, and will."""

    def label_again(self, module: torch.nn.Module) -> None:
        """Names the parameters that a running module has now."""

    def add_results(self, name: str, root: str, outputs: Any, thread: int) -> None:
        """As the recorder's method, for tensors that may be wrapped or still on their way."""
