"""Pairs ops by call site and order, falling back on values and on the bare op sequence."""

import functools
from array import array
from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from opdiff._match.align.buckets import bucket_subjects
from opdiff._match.align.likeness import match_by_value
from opdiff._match.align.rows import Rows
from opdiff._match.align.sequences import common_subsequence, gaps, longest_ordered
from opdiff._match.align.subjects import subjects
from opdiff._ops import traits
from opdiff._trace import Op, Trace
from opdiff._trace.schema import NONE, Table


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

    trace: Trace
    indices: Table
    keys: Table  # numbers for keys whose step is left at zero, the same on both sides
    computes: Table


class _Matches(NamedTuple):
    """Positions in two lanes, in order."""

    rows: Table
    columns: Table
    same_code: Table


def align(reference: Trace, candidate: Trace) -> Rows:
    """Every op but the views, exactly once, in an order that keeps each thread's own."""
    traces = reference, candidate
    threads = [_threads(trace) for trace in traces]
    if len(threads[0]) != len(threads[1]):
        threads = [[_serialised(side)] for side in threads]
    named = [subjects(trace) for trace in traces]
    if set(named[0].values()) != set(named[1].values()):  # the parameters were renamed
        named = [{}, {}]
    else:
        named = [own | bucket_subjects(trace) for own, trace in zip(named, traces, strict=True)]
    pieces, moments = [], [np.empty(0, np.int32)]
    for left, right in zip(*threads, strict=True):
        numbers: dict[_Key, int] = {}
        lanes = (
            _lane(reference, left, named[0], numbers),
            _lane(candidate, right, named[1], numbers),
        )
        matches = _with_moves(*lanes, _match_computing(*lanes, list(numbers)))
        pieces.append(rows := _interleaved(left, right, matches))
        start = right[0] if len(right) else len(candidate)
        moments.append(np.maximum.accumulate(np.maximum(rows.candidate, start)))
    return Rows.joined(pieces)[np.concatenate(moments).argsort(kind="stable")]


def _threads(trace: Trace) -> list[Table]:
    is_kept = trace.columns.by_form(lambda index: traits.role(trace[index]) != "view", bool)
    indices = np.flatnonzero(is_kept).astype(np.int32)
    threads = trace.columns.ops["thread"][indices]
    starts = np.unique(threads, return_counts=True)[1].cumsum()
    return np.split(indices[threads.argsort(kind="stable")], starts)[:-1]


def _serialised(threads: list[Table]) -> Table:
    """The other threads as if each had run, whole, at the moment of its first op."""
    if not threads:
        return np.empty(0, np.int32)
    indices = np.concatenate(threads)
    moments = [threads[0], *(np.full_like(thread, thread[0]) for thread in threads[1:])]
    return indices[np.lexsort((indices, np.concatenate(moments)))]


def _lane(
    trace: Trace, indices: Table, subject_of: dict[int, str], numbers: dict[_Key, int]
) -> _Lane:
    @functools.cache
    def number(form: int, subject: str = "") -> int:
        return numbers.setdefault(_key(trace[form], subject), len(numbers))

    columns = trace.columns
    keys = columns.by_form(number, np.int32, indices)
    for at in np.flatnonzero(np.isin(indices, list(subject_of))).tolist():
        keys[at] = number(int(columns.forms[indices[at]]), subject_of[int(indices[at])])
    computes = columns.by_form(lambda form: traits.role(trace[form]) == "compute", bool, indices)
    return _Lane(trace, indices, keys, computes)


def _key(op: Op, subject: str) -> _Key:
    shape = op.output_values[0].shape if op.output_values else ()
    function, code = (op.source.function, op.source.code) if op.source else ("", "")
    name = traits.canonical_name(op)
    if op.phase == "optimizer":  # one line runs them all, so every clue counts
        name = f"{op.name} {subject} {shape}"
    elif subject:
        name = f"{name} {subject}"
    return _Key(name, op.phase, shape, op.module, function, code, 0)


def _with_moves(left: _Lane, right: _Lane, matches: _Matches) -> _Matches:
    """Casts, copies and `item()` never anchor an alignment, but pair where they fit into one."""
    if np.array_equal(left.keys, right.keys) and np.array_equal(left.computes, right.computes):
        return _one_to_one(len(left.keys))
    rows = np.concatenate([[-1], matches.rows, [len(left.keys)]])
    columns = np.concatenate([[-1], matches.columns, [len(right.keys)]])
    a, b = np.where(left.computes, -1, left.keys), np.where(right.computes, -2, right.keys)
    more_rows, more_columns = array("i"), array("i")
    for at in np.flatnonzero((np.diff(rows) > 1) & (np.diff(columns) > 1)):
        top, side = int(rows[at]) + 1, int(columns[at]) + 1
        between = a[top : rows[at + 1]].tolist(), b[side : columns[at + 1]].tolist()
        for r, c in common_subsequence(*between):
            more_rows.append(top + r)
            more_columns.append(side + c)
    more = _Matches(np.asarray(more_rows), np.asarray(more_columns), np.ones(len(more_rows), bool))
    joined = [np.concatenate(both) for both in zip(matches, more, strict=True)]
    order = joined[0].argsort()
    return _Matches(*(column[order] for column in joined))


def _one_to_one(count: int) -> _Matches:
    positions = np.arange(count, dtype=np.int32)
    return _Matches(positions, positions, np.ones(count, bool))


def _interleaved(left: Table, right: Table, matches: _Matches) -> Rows:
    """Before each pair come the reference's unpaired ops, and then the candidate's."""
    rows = np.delete(np.arange(len(left)), matches.rows)
    columns = np.delete(np.arange(len(right)), matches.columns)
    pieces = [
        Rows(left[rows], np.full(len(rows), NONE, np.int32), np.zeros(len(rows), bool)),
        Rows(np.full(len(columns), NONE, np.int32), right[columns], np.zeros(len(columns), bool)),
        Rows(left[matches.rows], right[matches.columns], matches.same_code),
    ]
    next_pairs = matches.rows.searchsorted(rows), matches.columns.searchsorted(columns)
    order = np.concatenate([*next_pairs, np.arange(len(matches.rows))]).argsort(kind="stable")
    return Rows.joined(pieces)[order]


def _match_computing(left: _Lane, right: _Lane, keys: list[_Key]) -> _Matches:
    lanes = left, right
    rows, columns = computing = [np.flatnonzero(lane.computes) for lane in lanes]
    if np.array_equal(left.keys[rows], right.keys[columns]):
        return _Matches(rows, columns, np.ones(len(rows), bool))

    @functools.cache
    def in_step(number: int, step: int) -> _Key:
        return keys[number]._replace(step=step)

    def keys_of(lane: _Lane) -> list[_Key]:
        steps = lane.trace.columns.ops["step"][lane.indices[lane.computes]]
        return list(map(in_step, map(int, lane.keys[lane.computes]), map(int, steps)))

    def op_at(side: int, position: int) -> Op:
        return lanes[side].trace[lanes[side].indices[computing[side][position]]]

    found = _match_differing((left.trace, right.trace), keys_of(left), keys_of(right), op_at)
    return _Matches(rows[found.rows], columns[found.columns], found.same_code)


def _match_differing(
    traces: tuple[Trace, Trace], a: list[_Key], b: list[_Key], op_at: Callable[[int, int], Op]
) -> _Matches:
    counts = Counter(a), Counter(b)
    # A line that runs other ops on one side, or runs more often, fits in several ways.
    unsure = {_site(key) for key in {*a, *b} if counts[0][key] != counts[1][key]}
    names = [{(_site(key), key.name) for key in keys} for keys in (a, b)]
    rewritten = {site for site, _ in names[0] ^ names[1]}
    matches = [(r, c) for r, c in common_subsequence(a, b) if _site(a[r]) not in unsure]
    if [key[:3] for key in a] == [key[:3] for key in b] and len(matches) < len(a) / 2:
        return _one_to_one(len(a))  # all renamed
    rows = np.delete(np.arange(len(a)), [r for r, _ in matches]).tolist()
    columns = np.delete(np.arange(len(b)), [c for _, c in matches]).tolist()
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
    matches.sort()
    same_code = [
        only_edited or (_site(a[r]) == _site(b[c]) and _site(a[r]) not in rewritten)
        for r, c in matches
    ]
    positions = np.fromiter(matches, np.dtype((np.int32, 2)), len(matches))
    return _Matches(positions[:, 0], positions[:, 1], np.array(same_code, bool))


def _site(key: _Key) -> Hashable:
    return key.phase, key.module, key.function, key.code


def _ignoring_step(key: _Key) -> Hashable:
    return key[:-1]


def _ignoring_shape(key: _Key) -> Hashable:
    return key.name, _site(key)
