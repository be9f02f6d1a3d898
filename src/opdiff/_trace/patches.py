"""A partial write, stored as the runs of bytes that it changed in an earlier buffer."""

import numpy as np

from opdiff._trace.schema import Bytes

_BLOCK = 64


def make_patch(before: Bytes, after: Bytes, start: int) -> Bytes:
    """The patch that turns `before` into `after`, both of which lie at byte `start`."""
    differs = np.zeros(-(-len(after) // _BLOCK) * _BLOCK, bool)
    np.not_equal(before, after, out=differs[: len(after)])
    changed = differs.view("u8").reshape(-1, _BLOCK // 8).any(axis=1)
    edges = np.flatnonzero(np.diff(changed, prepend=False, append=False)) * _BLOCK
    header = np.concatenate([[len(edges) // 2], np.minimum(edges, len(after)) + start])
    content = after[changed.repeat(_BLOCK)[: len(after)]]
    return np.concatenate([header.astype("<i8").view(np.uint8), content])


def apply_patch(data: Bytes, patch: Bytes) -> None:
    (count,) = patch[:8].view("<i8").tolist()
    position = 8 + 16 * count
    if not 8 <= position <= len(patch):
        raise ValueError("a patch has more runs than bytes")
    for begin, end in patch[8:position].view("<i8").reshape(-1, 2).tolist():
        if not 0 <= begin <= end <= min(len(data), begin + len(patch) - position):
            raise ValueError("a patch reaches outside its buffer")
        data[begin:end] = patch[position : position + end - begin]
        position += end - begin
