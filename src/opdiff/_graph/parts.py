"""The smallest pieces of a graph: ops, and the members of ops over lists."""

import functools
from dataclasses import dataclass, field
from typing import Any

from opdiff._ops import replayable, traits
from opdiff._ops.memo import per_op
from opdiff._trace import Op, Value


@dataclass(frozen=True, eq=False)
class Part:
    """An op, or for one over lists such as `_foreach_add`, what it does to one member.

    `whole` is the part that this one is a slab of.
    """

    op: Op
    member: int | None
    outputs: tuple[int, ...]
    whole: "Part | None" = field(default=None, kw_only=True)

    @property
    def key(self) -> tuple[int, int]:
        return self.op.index, self.member or 0

    @functools.cached_property
    def output_values(self) -> list[Value]:
        return [self.op.output_values[position] for position in self.outputs]

    @property
    def arguments(self) -> dict[str, Any]:
        if self.member is None:
            return dict(self.op.arguments)
        return {
            name: argument[self.member : self.member + 1]
            if isinstance(argument, list)
            else argument
            for name, argument in self.op.arguments.items()
        }

    @functools.cached_property
    def inputs(self) -> list[Value]:
        """The values whose elements it reads."""
        return [
            value
            for (name, place), value in traits.read_inputs(self.op).items()
            if self.member in (None, place) or not isinstance(self.op.arguments[name], list)
        ]

    @functools.cached_property
    def dependencies(self) -> list[Value]:
        """The inputs, and the earlier contents of any storage that it overwrites only in part."""
        return self.inputs + [
            self.op.input_values[before]
            for before, after in self.op.written.items()
            if after in self.outputs and not self.op.output_values[after].fills_storage
        ]


@per_op()
def parts_of(op: Op) -> list[Part]:
    places = traits.output_places(op)
    per_member = op.name.startswith(replayable.FOREACH_PREFIX)
    if not (per_member or traits.functional_name(op.name) in replayable.PER_MEMBER):
        return [Part(op, None, tuple(traits.result_outputs(op)))]
    members: dict[int, list[int]] = {}
    for place, position in places.items():
        if isinstance(place, int) or isinstance(op.arguments[place[0]], list):
            members.setdefault(place if isinstance(place, int) else place[1], []).append(position)
    return [Part(op, member, tuple(outputs)) for member, outputs in members.items()]
