"""Numbers the calls of the outermost module in a step, as `generate()` makes one for each token."""

import bisect
import dataclasses
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from opdiff._findings import SIDES, Finding, Outcome, Side, Token
from opdiff._ops.numbers import as_float64
from opdiff._trace import Op, Trace

_PICKS = ("aten.argmax", "aten.multinomial")


class _Calls:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        ends: defaultdict[tuple[int, str], set[int]] = defaultdict(set)
        for result in trace.results:
            if result.root and result.after and result.name.startswith("output"):
                ends[trace.step_before(result.after), result.root].add(result.after)
        # A step's busiest module is its model: the others are losses and the like.
        ranked = sorted(ends.items(), key=lambda entry: len(entry[1]))
        self._models = {step: (root, sorted(at)) for (step, root), at in ranked if len(at) > 1}

    def number_of(self, op: Op) -> int | None:
        """What runs between two calls, such as picking a token, belongs to the earlier one."""
        if op.step not in self._models or op.phase != "forward":
            return None
        root, ends = self._models[op.step]
        finished = bisect.bisect_right(ends, op.index)
        return min(finished, len(ends) - 1) if op.root == root else max(finished - 1, 0)

    def picks(self) -> dict[tuple[int, int], Op]:
        """By step and call: the last op to pick an index before the next call."""
        found = {}
        for op in self._trace.named(*_PICKS) if self._models else ():
            if not op.raised and (call := self.number_of(op)) is not None:
                root, ends = self._models[op.step]
                if op.root != root and op.index >= ends[0]:
                    found[op.step, call] = op
        return found


def _margin(op: Op, row: int, own: int, other: int) -> float | None:
    """How far its own token's logit is above the other's. A sampler is given probabilities."""
    scores, chosen = op.input_values[0], op.output_values[0]
    dim = -1 if op.name == "aten.multinomial" else op.arguments.get("dim")
    if scores.skipped or not scores.shape or not (dim is None or isinstance(dim, int)):
        return None
    table = as_float64(scores.peek())
    table = table.flatten()[None] if dim is None else table.movedim(dim, -1)
    table = table.reshape(-1, scores.numel if dim is None else scores.shape[dim])
    if len(table) != chosen.numel or not 0 <= min(own, other) <= max(own, other) < table.shape[1]:
        return None
    pair = table[row, [own, other]]
    pair = pair.log() if op.name == "aten.multinomial" else pair
    return float(pair[0] - pair[1])


def _first_differing_token(calls: Mapping[Side, _Calls]) -> Token | None:
    reference, candidate = (calls[side].picks() for side in SIDES)
    for step, call in sorted(reference.keys() & candidate.keys()):
        ops = reference[step, call], candidate[step, call]
        left, right = (op.output_values[0] for op in ops)
        if left.skipped or right.skipped or left.shape != right.shape:
            continue
        a, b = (value.peek().reshape(-1).numpy() for value in (left, right))
        if len(rows := np.flatnonzero(a != b)):
            row = int(rows[0])
            mine, theirs = int(a[row]), int(b[row])
            margins = _margin(ops[0], row, mine, theirs), _margin(ops[1], row, theirs, mine)
            return Token(step, call, row, mine, theirs, *margins)
    return None


def with_calls(outcome: Outcome, traces: Mapping[Side, Trace]) -> Outcome:
    calls = {side: _Calls(trace) for side, trace in traces.items()}

    def numbered(finding: Finding) -> Finding:
        op = traces[finding.side][finding.index]
        return dataclasses.replace(finding, call=calls[finding.side].number_of(op))

    token = _first_differing_token(calls) if len(calls) == 2 else None
    return dataclasses.replace(
        outcome, findings=tuple(map(numbered, outcome.findings)), token=token
    )
