"""Order-preserving matching of two sequences. A match is a pair of positions."""

import bisect
from collections.abc import Hashable, Iterator, Sequence

from rapidfuzz.distance import Indel, Levenshtein

Match = tuple[int, int]
# Above this, the quadratic exact method gives way to one that is fast when edits are few.
_LARGEST_EXACT = 100_000**2


def common_subsequence(left: Sequence[Hashable], right: Sequence[Hashable]) -> list[Match]:
    numbers: dict[Hashable, int] = {}
    a, b = ([numbers.setdefault(key, len(numbers)) for key in keys] for keys in (left, right))
    if len(a) * len(b) <= _LARGEST_EXACT:
        blocks = Indel.opcodes(a, b)
    else:
        blocks = Levenshtein.opcodes(a, b, score_hint=1000)
    return [
        (block.src_start + offset, block.dest_start + offset)
        for block in blocks
        if block.tag == "equal"
        for offset in range(block.src_end - block.src_start)
    ]


def longest_ordered(matches: list[Match]) -> list[Match]:
    """The most matches that do not cross. No position may occur twice on a side."""
    ordered = sorted(matches)
    ends: list[int] = []  # for each length, the match that ends the best chain of that length
    previous = []
    for place, (_, right) in enumerate(ordered):
        length = bisect.bisect_left(ends, right, key=lambda end: ordered[end][1])
        previous.append(ends[length - 1] if length else -1)
        ends[length : length + 1] = [place]
    chain, place = [], ends[-1] if ends else -1
    while place >= 0:
        chain.append(ordered[place])
        place = previous[place]
    return chain[::-1]


def gaps(matches: list[Match], left_size: int, right_size: int) -> Iterator[tuple[range, range]]:
    """The stretches between ordered matches in which both sides have something left."""
    left = right = 0
    for next_left, next_right in (*matches, (left_size, right_size)):
        if left < next_left and right < next_right:
            yield range(left, next_left), range(right, next_right)
        left, right = next_left + 1, next_right + 1
