"""Which values descend from a finding, from a suspected one, or from a flipped choice."""

from collections.abc import Iterable
from dataclasses import dataclass

from opdiff._findings import SIDES, Finding, Side
from opdiff._judge.compact import Versions
from opdiff._judge.pairs import Pair
from opdiff._judge.replay import parts_of
from opdiff._trace import Op, Value, Version

Inputs = list[tuple[Side, Value]]


class Taint:
    """The values of either trace that descend from something."""

    def __init__(self) -> None:
        self._versions = {side: Versions() for side in SIDES}
        self.exists = False

    def reaches(self, inputs: Iterable[tuple[Side, Value]]) -> bool:
        known = self._versions
        return self.exists and any(value.version in known[side] for side, value in inputs)

    def add(self, side: Side, values: Iterable[Value]) -> None:
        self._versions[side].update(value.version for value in values)
        self.exists |= bool(self._versions[side])

    def add_op(self, side: Side, op: Op) -> None:
        self.add(side, (value for value in op.output_values if value.writer == op.index))

    def add_pair(self, pair: Pair) -> None:
        for side, op in pair.sides:
            self.add_op(side, op)


@dataclass(slots=True, eq=False)
class Suspect:
    """A departure that may yet prove to be a harmless rewrite.

    `apart` is how far it put the sides apart in float64, and `level` how far they are now.
    """

    finding: Finding
    apart: float = 0.0
    level: float = 0.0
    is_real: bool = False
    failed_reruns: int = 0
    age: int = 0


def inputs_of(*ops: tuple[Side, Op]) -> Inputs:
    return [(side, v) for side, op in ops for part in parts_of(op) for v in part.dependencies]


def on_sides(values: tuple[Value, Value]) -> Inputs:
    return list(zip(SIDES, values, strict=True))


class Lineage:
    def __init__(self) -> None:
        self.inherited = Taint()
        self.flipped = Taint()  # by any integer or boolean that differs
        self.rerouted = Taint()  # by an index or a shape that differs
        self._suspects: dict[tuple[Side, Version], Suspect] = {}

    def suspects(self, inputs: Inputs) -> list[Suspect]:
        if not self._suspects:
            return []
        found = (self._suspects.get((side, value.version)) for side, value in inputs)
        return [suspect for suspect in found if suspect]

    def inherits(self, inputs: Inputs) -> bool:
        return self.inherited.reaches(inputs) or any(s.is_real for s in self.suspects(inputs))

    def pass_on(
        self, side: Side, op: Op, suspect: Suspect | None = None, *, is_anchor: bool = False
    ) -> None:
        """Let the op's outputs descend from what its inputs do. Suspicion ends at an anchor."""
        taints = self.inherited, self.flipped, self.rerouted
        if not (suspect or self._suspects or any(taint.exists for taint in taints)):
            return
        for part in parts_of(op):
            inputs = [(side, value) for value in part.dependencies]
            if self.inherits(inputs):
                self.inherited.add(side, part.output_values)
            for taint in (self.flipped, self.rerouted):
                if taint.reaches(inputs):
                    taint.add(side, part.output_values)
            carried = suspect or next((s for s in self.suspects(inputs) if not s.is_real), None)
            if carried and not is_anchor:
                self._suspects |= {(side, value.version): carried for value in part.output_values}
