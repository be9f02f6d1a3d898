"""`record --follow`: hands the program the reference's choices in place of its own.

An op's own choice is recorded and judged as ever. Where it differs, one more record gives the
reference's.
"""

from collections import defaultdict, deque
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from torch import Tensor

from opdiff._errors import OpdiffError
from opdiff._ops.choices import CHOICES, POOLS
from opdiff._trace import Frame, Trace, Value
from opdiff._trace.schema import FOLLOWED

SELECTIONS = (CHOICES - POOLS.keys()) | {"aten.multinomial"}


def _key(name: str, module: str, source: Frame | None, shape: tuple[int, ...]) -> Hashable:
    return name, module, source and source.code, shape


class Follower:
    def __init__(self, reference: Path) -> None:
        self._name = reference.name
        self._waiting: defaultdict[Hashable, deque[Tensor | None]] = defaultdict(deque)
        self._followed = self._overruled = self._alone = 0
        with Trace(reference) as trace:
            trace.require_ops()
            last: dict[int, Value] = {}
            keys: dict[int, Hashable] = {}
            for op in trace:
                indices = next(reversed(op.output_values), None)
                if indices and op.name == FOLLOWED and last:  # it followed another in its turn
                    last[next(reversed(last))] = indices
                elif indices and op.name in SELECTIONS and op.parent is None:
                    last[op.index] = indices
                    keys[op.index] = _key(op.name, op.module, op.source, indices.shape)
            for index, value in last.items():
                if not value.dtype.is_floating_point:
                    self._waiting[keys[index]].append(value.tensor())
        if not self._waiting:
            raise OpdiffError(
                f"{reference} holds no choice to follow: no argmax, top-k, sort or sampling."
            )

    def instead_of(
        self, name: str, module: str, source: Frame | None, arguments: dict[str, Any], result: Any
    ) -> Any:
        """The op's result with the reference's indices, or None to leave it as it is."""
        own = result if isinstance(result, Tensor) else result[-1]
        if own.is_floating_point() or (name in ("aten.max", "aten.min") and own is result):
            return None
        queue = self._waiting.get(_key(name, module, source, tuple(own.shape)))
        wanted, scores = queue.popleft() if queue else None, arguments["self"]
        dim = -1 if name == "aten.multinomial" else arguments.get("dim", -1)
        size = scores.numel() if dim is None or not scores.dim() else scores.shape[dim]
        if wanted is None or (wanted.numel() and not 0 <= wanted.min() <= wanted.max() < size):
            self._alone += 1
            return None
        self._followed += 1
        if (wanted := wanted.to(own.device, own.dtype).contiguous()).equal(own):
            return None
        self._overruled += 1
        if own is result:
            return wanted
        spread = wanted if wanted.dim() == scores.dim() else wanted.unsqueeze(dim)
        return scores.gather(dim, spread).view(wanted.shape), wanted

    def summary(self) -> str:
        alone = f" {self._alone:,} had no counterpart there" if self._alone else ""
        return (
            f"One side followed {self._name} in {self._followed:,} choices, and would have made "
            f"{self._overruled:,} of them otherwise.{alone}"
        )
