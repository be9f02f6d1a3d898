"""DTensors are recorded as the local tensors that they wrap, with a note of their placements."""

from collections import defaultdict
from typing import Any

import torch

from opdiff._capture.recorder import Recorder

_OPS_IN_A_NOTE = 4096


def _placement(placement: Any) -> list[Any]:
    if placement.is_partial():
        return ["partial", str(placement.reduce_op)]
    if placement.is_replicate():
        return ["replicate"]
    return ["shard", placement.dim] if type(placement).__name__ == "Shard" else ["other"]


def _described(spec: Any) -> dict[str, Any]:
    with torch._C._DisableTorchDispatch():
        ranks = spec.mesh.mesh.flatten().tolist()
    return {
        "shape": list(spec.shape),
        "mesh": list(spec.mesh.shape),
        "ranks": ranks,
        "placements": [_placement(each) for each in spec.placements],
    }


class Placements:
    """Ops with the same placements share an entry, and entries share a note."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._ops: defaultdict[tuple[str, tuple[Any, ...]], list[int]] = defaultdict(list)
        self._count = 0

    def add(self, index: int, name: str, outputs: list[torch.Tensor]) -> None:
        specs = tuple(getattr(tensor, "_spec", None) for tensor in outputs)
        if any(specs):
            self._ops[name, specs].append(index)
            self._count += 1
            if self._count % _OPS_IN_A_NOTE == 0:
                self.flush()

    def flush(self) -> None:
        ops, self._ops = self._ops, defaultdict(list)
        entries = [
            {"name": name, "ops": indices, "outputs": [spec and _described(spec) for spec in specs]}
            for (name, specs), indices in ops.items()
        ]
        if entries:
            self._recorder.note("placements", {"entries": entries})
