"""Which op of one trace feeds which."""

import functools
from collections.abc import Callable, Iterable

from opdiff._findings import Side
from opdiff._judge.replay import Part, parts_of
from opdiff._ops import traits
from opdiff._trace import Op, Trace, Value, Version

# What these files draw and then never use, such as weights that a checkpoint replaces, is harmless.
_DISPOSABLE = ("torch/nn/init.py", "torch/utils/data/dataloader.py")


def _caller(op: Op) -> str:
    """The innermost file, past the one that applies a default device."""
    return next((f.file for f in reversed(op.stack) if f.file != "torch/utils/_device.py"), "")


class TooManyOps(Exception):
    pass


class Dataflow:
    def __init__(self, side: Side, trace: Trace) -> None:
        self.side = side
        self.trace = trace
        self.parts = functools.lru_cache(4096)(lambda index: parts_of(trace[index]))

    def writer(self, value: Value) -> Op | None:
        return None if value.writer is None else self.trace[value.writer]

    def writing_parts(self, value: Value) -> list[Part]:
        """More than one only where a list op writes several views of one storage."""
        if value.writer is None or traits.role(self.trace[value.writer]) == "allocation":
            return []
        parts = self.parts(value.writer)
        return [p for p in parts if any(out.version == value.version for out in p.output_values)]

    def ancestors(
        self, values: Iterable[Value], enters: Callable[[Part], bool], limit: int | None = None
    ) -> list[Part]:
        """The parts that the values come from, in order, going back only through `enters`."""
        found: dict[tuple[int, int], Part] = {}
        seen: set[Version] = set()
        pending = list(values)
        while pending:
            value = pending.pop()
            if value.version in seen:
                continue
            seen.add(value.version)
            for part in self.writing_parts(value):
                if part.key not in found and enters(part):
                    found[part.key] = part
                    pending += part.dependencies
            if limit is not None and len(found) > limit:
                raise TooManyOps
        return [found[key] for key in sorted(found)]

    def is_scratch(self, value: Value) -> bool:
        """Whether the value is a workspace, or memory that nothing has written."""
        return value.writer is not None and not self.writing_parts(value)

    def is_end(self, part: Part) -> bool:
        """Whether no later op computes with what the part wrote."""
        consumed, dead = self._liveness
        return part.op.index not in dead and not any(
            v.version in consumed for v in part.output_values
        )

    def is_dead(self, op: Op) -> bool:
        """Whether all that the op wrote is overwritten before it can matter."""
        return op.index in self._liveness[1]

    @functools.cached_property
    def _liveness(self) -> tuple[set[Version], set[int]]:
        consumed: set[Version] = set()
        wanted = {result.value.version for result in self.trace.results}
        discarded: set[Version] = set()
        dead: set[int] = set()
        for index in reversed(range(len(self.trace))):
            op = self.trace[index]
            role = traits.role(op)
            if role in ("view", "allocation"):
                continue
            parts = parts_of(op)
            outputs = [value.version for part in parts for value in part.output_values]
            inputs = {value.version for part in parts for value in part.dependencies}
            disposable = _caller(op) in _DISPOSABLE
            unwanted = not any(version in wanted for version in outputs)
            if unwanted and (disposable or (outputs and discarded.issuperset(outputs))):
                dead.add(index)
                discarded |= inputs
            else:
                wanted |= inputs
                if role == "compute" or any(version in consumed for version in outputs):
                    consumed |= inputs
            discarded.update(op.input_values[position].version for position in op.written)
        return consumed, dead
