"""Which op of one trace feeds which."""

import dataclasses
import functools
from collections.abc import Callable, Iterable

from opdiff._findings import Side
from opdiff._judge.compact import Versions
from opdiff._judge.replay import Part, parts_of
from opdiff._ops import traits
from opdiff._trace import Op, Trace, Value, Version

# What these files draw and then never use, such as weights that a checkpoint replaces, is harmless.
_DISPOSABLE = ("torch/nn/init.py", "torch/utils/data/dataloader.py")


def _caller(op: Op) -> str:
    """The innermost file, past the one that applies a default device."""
    return next((f.file for f in reversed(op.stack) if f.file != "torch/utils/_device.py"), "")


def _wiring(op: Op) -> tuple[traits.Role, list[int], list[int], list[int]]:
    """Its role, and the places among its operands of what it reads, writes and overwrites."""
    # Whether one tensor is passed twice is no part of an op's form.
    inputs = tuple(dataclasses.replace(v, serial=at) for at, v in enumerate(op.input_values))
    parts = parts_of(dataclasses.replace(op, input_values=inputs))
    reads = [value.serial for part in parts for value in part.dependencies]
    writes = [len(inputs) + at for part in parts for at in part.outputs]
    return traits.role(op), reads, writes, list(op.written)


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
        return not dead[part.op.index] and not any(
            v.version in consumed for v in part.output_values
        )

    def is_dead(self, op: Op) -> bool:
        """Whether all that the op wrote is overwritten before it can matter."""
        return bool(self._liveness[1][op.index])

    @functools.cached_property
    def _liveness(self) -> tuple[Versions, bytearray]:
        consumed, wanted, discarded = Versions(), Versions(), Versions()
        wanted.update(result.value.version for result in self.trace.results)
        dead = bytearray(len(self.trace))
        wiring = functools.lru_cache(1 << 14)(lambda form: _wiring(self.trace[form]))
        # Asked of the op at hand, and remembered for all that share its stack.
        is_disposable = functools.cache(lambda stack: _caller(self.trace[index]) in _DISPOSABLE)
        for index, form, stack, versions in self.trace.columns.backwards():
            role, reads, writes, overwrites = wiring(form)
            if role in ("view", "allocation"):
                continue
            inputs, outputs = [versions[at] for at in reads], [versions[at] for at in writes]
            unwanted = not any(version in wanted for version in outputs)
            if unwanted and (
                is_disposable(stack) or (outputs and all(each in discarded for each in outputs))
            ):
                dead[index] = True
                discarded.update(inputs)
            else:
                wanted.update(inputs)
                if role == "compute" or any(version in consumed for version in outputs):
                    consumed.update(inputs)
            discarded.update(versions[at] for at in overwrites)
        return consumed, dead
