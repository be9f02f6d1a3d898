"""Pairs ops by call site and order, falling back on values and on the bare op sequence."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from typing import NamedTuple

from opdiff._align.likeness import are_alike, match_by_value
from opdiff._align.sequences import Match, common_subsequence, gaps, longest_ordered
from opdiff._align.subjects import subjects
from opdiff._ops import traits
from opdiff._trace import Op, Trace


class Row(NamedTuple):
    """A pair of op indices, or one op without a partner.

    `same_code` is false where only values suggest the pair, which may then be a coincidence.
    """

    reference: int | None
    candidate: int | None
    same_code: bool = False


class _Key(NamedTuple):
    """No folder, file name or line number is in it, so that moving code does not matter."""

    name: str
    phase: str
    shape: tuple[int, ...]
    module: str
    function: str
    code: str
    step: int


class _Lane(NamedTuple):
    """One thread's ops, without the views."""

    indices: list[int]
    keys: list[_Key]
    computing: list[int]  # positions in the two lists above


def align(reference: Trace, candidate: Trace) -> list[Row]:
    """Every op but the views, exactly once, in an order that keeps each thread's own."""
    traces = reference, candidate
    threads = [_threads(trace) for trace in traces]
    if len(threads[0]) != len(threads[1]):
        threads = [[_serialised(side)] for side in threads]
    named = [subjects(trace) for trace in traces]
    if set(named[0].values()) != set(named[1].values()):  # the parameters were renamed
        named = [{}, {}]
    placed: list[tuple[int, Row]] = []
    for left, right in zip(*threads, strict=True):
        position = right[0] if right else len(candidate)
        lanes = _lane(reference, left, named[0]), _lane(candidate, right, named[1])
        for row in _align_lanes(traces, *lanes):
            position = max(position, row.candidate or 0)
            placed.append((position, row))
    return [row for _, row in sorted(placed, key=lambda entry: entry[0])]


def _threads(trace: Trace) -> list[list[int]]:
    threads = defaultdict(list)
    for op in trace:
        if traits.role(op) != "view":
            threads[op.thread].append(op.index)
    return [threads[number] for number in sorted(threads)]


def _serialised(threads: list[list[int]]) -> list[int]:
    """The other threads as if each had run, whole, at the moment of its first op."""
    moments = {
        index: thread[0] if number else index
        for number, thread in enumerate(threads)
        for index in thread
    }
    return sorted(moments, key=lambda index: (moments[index], index))


def _lane(trace: Trace, indices: list[int], subject_of: dict[int, str]) -> _Lane:
    lane = _Lane(indices, [], [])
    shared: dict[_Key, _Key] = {}
    for position, index in enumerate(indices):
        op = trace[index]
        lane.keys.append(shared.setdefault(key := _key(op, subject_of.get(index, "")), key))
        if traits.role(op) == "compute":
            lane.computing.append(position)
    return lane


def _key(op: Op, subject: str) -> _Key:
    shape = op.output_values[0].shape if op.output_values else ()
    function, code = (op.source.function, op.source.code) if op.source else ("", "")
    name = traits.canonical_name(op)
    if op.phase == "optimizer":  # one line runs them all, so every clue counts
        name = f"{op.name} {subject} {shape}"
    return _Key(name, op.phase, shape, op.module, function, code, op.step)


def _align_lanes(traces: tuple[Trace, Trace], left: _Lane, right: _Lane) -> list[Row]:
    same_code = _match_computing(traces, left, right)
    matches = sorted(same_code)
    # Casts, copies and `item()` never anchor an alignment, but pair where they fit into one.
    for rows, columns in list(gaps(matches, len(left.keys), len(right.keys))):
        computing = (_positions_in(left, rows), _positions_in(right, columns))
        a = [object() if r in computing[0] else left.keys[r][:-1] for r in rows]
        b = [object() if c in computing[1] else right.keys[c][:-1] for c in columns]
        same_code |= {(rows[r], columns[c]): True for r, c in common_subsequence(a, b)}
    aligned: list[Row] = []
    row = column = 0
    for next_row, next_column in (*sorted(same_code), (len(left.keys), len(right.keys))):
        aligned += (Row(index, None) for index in left.indices[row:next_row])
        aligned += (Row(None, index) for index in right.indices[column:next_column])
        if (certain := same_code.get((next_row, next_column))) is not None:
            aligned.append(Row(left.indices[next_row], right.indices[next_column], certain))
        row, column = next_row + 1, next_column + 1
    return aligned


def _positions_in(lane: _Lane, stretch: range) -> set[int]:
    start, stop = (bisect.bisect_left(lane.computing, end) for end in (stretch.start, stretch.stop))
    return set(lane.computing[start:stop])


def _match_computing(traces: tuple[Trace, Trace], left: _Lane, right: _Lane) -> dict[Match, bool]:
    """Matches between the lanes' computing ops, and whether each is the same code."""
    a, b = ([lane.keys[position] for position in lane.computing] for lane in (left, right))

    def op_at(side: int, position: int) -> Op:
        lane = (left, right)[side]
        return traces[side][lane.indices[lane.computing[position]]]

    if [key[:-1] for key in a] == [key[:-1] for key in b]:
        found = dict.fromkeys(zip(range(len(a)), range(len(b)), strict=True), True)
    else:
        found = _match_differing(traces, a, b, op_at)
    return {(left.computing[r], right.computing[c]): certain for (r, c), certain in found.items()}


def _match_differing(
    traces: tuple[Trace, Trace], a: list[_Key], b: list[_Key], op_at: Callable[[int, int], Op]
) -> dict[Match, bool]:
    counts = Counter(a), Counter(b)
    # A line that runs other ops on one side, or runs more often, fits in several ways.
    unsure = {_site(key) for key in {*a, *b} if counts[0][key] != counts[1][key]}
    names = [{(_site(key), key.name) for key in keys} for keys in (a, b)]
    rewritten = {site for site, _ in names[0] ^ names[1]}
    matches = [
        (r, c)
        for r, c in common_subsequence(a, b)
        if _site(a[r]) not in unsure or are_alike(traces, op_at(0, r), op_at(1, c))
    ]
    if [key[:3] for key in a] == [key[:3] for key in b] and len(matches) < len(a) / 2:
        return dict.fromkeys(zip(range(len(a)), range(len(b)), strict=True), True)  # all renamed
    rows = sorted(set(range(len(a))) - {r for r, _ in matches})
    columns = sorted(set(range(len(b))) - {c for _, c in matches})
    if rows and columns:
        alike = match_by_value(traces, [op_at(0, r) for r in rows], [op_at(1, c) for c in columns])
        matches = longest_ordered(matches + [(rows[r], columns[c]) for r, c in alike])
    for view in (_ignoring_step, _ignoring_shape):
        for gap_rows, gap_columns in list(gaps(matches, len(a), len(b))):
            common = common_subsequence(
                [view(a[r]) for r in gap_rows], [view(b[c]) for c in gap_columns]
            )
            matches += [(gap_rows[r], gap_columns[c]) for r, c in common]
        matches.sort()
    for gap_rows, gap_columns in list(gaps(matches, len(a), len(b))):
        if [a[r][:3] for r in gap_rows] == [b[c][:3] for c in gap_columns]:  # an edited line
            matches += zip(gap_rows, gap_columns, strict=True)
    only_edited = len(matches) == len(a) == len(b)
    return {
        (r, c): only_edited or (_site(a[r]) == _site(b[c]) and _site(a[r]) not in rewritten)
        for r, c in matches
    }


def _site(key: _Key) -> Hashable:
    return key.phase, key.module, key.function, key.code


def _ignoring_step(key: _Key) -> Hashable:
    return key[:-1]


def _ignoring_shape(key: _Key) -> Hashable:
    return key.name, _site(key)
