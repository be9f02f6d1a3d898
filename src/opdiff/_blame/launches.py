"""Names the Triton kernel behind a mismatch. Its reference is the other side's twin.

A twin goes on from a kernel's recorded output, so its numbers are no longer exact, and cannot be
sought one by one. Whole rows can, whatever the order and the pieces in which a kernel writes them.
"""

import functools
import itertools
import math

import numpy as np

from opdiff._evidence.rows import Rows, Stock
from opdiff._findings import SIDES, Finding, Side
from opdiff._findings.wording import number, other
from opdiff._match.leftovers import Mismatch
from opdiff._match.links import Links
from opdiff._match.pairing import Pairing
from opdiff._match.twins import Twins
from opdiff._ops import traits
from opdiff._ops.numbers import is_inexact
from opdiff._thresholds import BLUR, RELATED, SAME_PROGRAM
from opdiff._trace import Op, Value
from opdiff._trace.schema import LAUNCH, NONE


def with_launches(links: Links, pairing: Pairing, findings: list[Finding]) -> list[Finding] | None:
    """In place of what was found about the sides' ops, if one side alone launches a kernel."""
    vague = [f for f in findings if f.cause in ("structure", "tolerance")]
    wrong = [each for each in pairing.mismatches if each.why == "differs" and len(each.values) == 2]
    if not (pairing.twins and vague and wrong):
        return None
    for side in reversed(SIDES):
        lone = (at for at in pairing.twins.as_recorded[side] if links.partners[side][at] == NONE)
        if not any(_is_launch(links.graphs[side].trace[at]) for at in lone):
            continue
        mismatch = min(wrong, key=functools.partial(_lateness, side))
        if found := _Search(links, pairing.twins, side).behind(mismatch):
            kept = [f for f in findings if f not in vague]
            is_echo = any(f.side == side and f.index <= found.index for f in kept)
            return kept if is_echo else [found, *kept]
    return None


def _is_launch(op: Op) -> bool:
    return op.name.startswith(LAUNCH)


def _lateness(side: Side, mismatch: Mismatch) -> tuple[int, bool, int]:
    result = mismatch.results[side]
    return result.step, result.kind not in ("output", "tensor"), result.value.writer or 0


class _Search:
    def __init__(self, links: Links, twins: Twins, side: Side) -> None:
        self._links, self._twins, self._side, self._graph = links, twins, side, links.graphs[side]
        self._own: dict[int, tuple[Rows, float]] = {}  # by serial, with its blur
        self._theirs, self._their_blur = Stock(), 0.0
        self._is_news = functools.cache(self._is_missing)
        for its, twin in twins.fresh().items():
            for op in twin.play(np.flatnonzero(~links.graphs[its].have_role("view")).tolist()):
                for value in _numbers_from(op):
                    rows, blur = Rows.of(twin.read(value)), twin.blur(value)
                    if its == side:
                        self._own[value.serial] = rows, blur
                    else:
                        self._theirs.add(rows)
                        self._their_blur = max(self._their_blur, blur)

    def behind(self, mismatch: Mismatch) -> Finding | None:
        side, result = self._side, mismatch.results[self._side]
        end = result.value
        cone = self._graph.upstream([end], lambda v: v.version == end.version or self._is_own(v))
        ops = list(filter(self._makes_news, map(self._graph.trace.__getitem__, cone)))
        apart = self._twins.apart((mismatch.values[0][1], mismatch.values[1][1]))
        effect = f" `{result.name}` ends {number(apart)} apart." if apart < math.inf else ""
        if chain := list(itertools.takewhile(_is_launch, ops)):
            return self._among(chain, effect)
        if not ops or min(self._twins.as_recorded[side]) > ops[0].index:
            return None  # the twins are exact up to there, and say more
        message = f"It is the {side}'s first op to make numbers that the {other(side)} never has."
        return Finding.at(ops[0], side, "structure", message + effect)

    def _among(self, chain: list[Op], effect: str) -> Finding:
        """Kernels that feed each other may pass on values which the other side has no use for."""
        side, theirs = self._side, other(self._side)
        chain = [op for op in chain[:-1] if not self._has_led_to_right_numbers(op)] + chain[-1:]
        op = next(filter(self._is_nearly_right, chain), chain[0])
        outputs = {op.input_values[at]: op.output_values[to] for at, to in op.written.items()}
        wrong = [
            f"`{name}`"
            for name in op.arguments
            if any(v in outputs and self._is_news(outputs[v]) for v in op.values_of(name))
        ]
        where = f" to {' and '.join(wrong)}" if wrong else ""
        message = (
            f"The {side}'s kernel is wrong, if the {theirs} is right. Up to it the sides agree, "
            f"but what it writes{where} is nowhere in the {theirs}'s twin.{effect}"
        )
        earlier = (each.name for each in chain if each.index < op.index or op is chain[0])
        others = [name for name in dict.fromkeys(earlier) if name != op.name]
        if others and (op is not chain[0] or not self._is_nearly_right(op)):
            message += f" The {theirs} cannot vouch for {', '.join(others)} either."
        return Finding.at(op, side, "kernel", message, details={"launch": True})

    def _has_led_to_right_numbers(self, op: Op) -> bool:
        """Whether a launch that read all its news wrote nothing but what the other side has."""
        news = {value.version for value in op.output_values if self._is_news(value)}
        later = (
            self._graph.trace[at] for at in self._twins.as_recorded[self._side] if at > op.index
        )
        return any(
            news <= {value.version for value in reader.input_values}
            and any(self._own[value.serial][0].totals[2] for value in _numbers_from(reader))
            and not self._makes_news(reader)
            for reader in later
        )

    def _is_nearly_right(self, op: Op) -> bool:
        news = filter(self._is_news, op.output_values)
        return any(self._theirs.resembles(self._own[value.serial][0]) for value in news)

    def _is_own(self, value: Value) -> bool:
        """Whether the other side may lack what is in its storage."""
        assert value.writer is not None
        if self._links.linked[self._side][value.writer] or not is_inexact(value.dtype):
            return False
        outputs = self._graph.trace[value.writer].output_values
        written = (each for each in outputs if each.storage == value.storage)
        return any(self._is_news(each) or not each.fills_storage for each in written)

    def _makes_news(self, op: Op) -> bool:
        least = 1 if _is_launch(op) else 2  # a lone number is often a count or a scale
        news = (v for v in op.output_values if v.numel >= least and self._is_news(v))
        return traits.role(op) == "compute" and any(True for _ in news)

    def _is_missing(self, value: Value) -> bool:
        if value.serial not in self._own:
            return False
        rows, blur = self._own[value.serial]
        allowed = min(SAME_PROGRAM + BLUR * (blur + self._their_blur), RELATED)
        return not self._theirs.has(rows, allowed)


def _numbers_from(op: Op) -> list[Value]:
    if traits.role(op) in ("read", "allocation"):
        return []
    values = (op.output_values[at] for at in traits.result_outputs(op))
    return [v for v in values if v.numel and not v.skipped and v.dtype.is_floating_point]
