"""Which part of a program is recorded."""

import dataclasses
import fnmatch
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from typing_extensions import Self

from opdiff._errors import OpdiffError
from opdiff._trace.schema import PHASES

GivenNumbers = int | str | Iterable[int] | None
GivenNames = str | Iterable[str] | None
_ENDLESS = 1 << 62
_RANGE = re.compile(r"(\d{1,18})\s*(?:([-\N{EN DASH}])\s*(\d{1,18})?)?")


@dataclass(frozen=True, slots=True)
class Numbers:
    """Whole numbers, as people type them: `3`, `10-12`, `100-`, or several with commas."""

    ranges: tuple[range, ...]

    @classmethod
    def parse(cls, given: GivenNumbers, what: str) -> Self | None:
        if given is None:
            return None
        if isinstance(given, str):
            ranges = [_typed_range(part, what) for part in given.split(",") if part.strip()]
        elif isinstance(given, range) and given.step == 1:
            ranges = [given]
        else:
            items = list(given) if isinstance(given, Iterable) else [given]
            if not all(hasattr(item, "__index__") and type(item) is not bool for item in items):
                raise OpdiffError(f"{what} must be whole numbers, not {given!r}.")
            ranges = [range(item, item + 1) for item in items]
        if not (ranges and all(each and each.start >= 0 for each in ranges)):
            raise OpdiffError(f"{what} count from 0, and {given!r} names none or runs backwards.")
        return cls.joined(ranges)

    @classmethod
    def joined(cls, ranges: Iterable[range]) -> Self:
        merged: list[range] = []
        for each in sorted(ranges, key=lambda each: each.start):
            if merged and each.start <= merged[-1].stop:
                merged[-1] = range(merged[-1].start, max(merged[-1].stop, each.stop))
            else:
                merged.append(each)
        return cls(tuple(merged))

    def __contains__(self, number: int) -> bool:
        return any(number in each for each in self.ranges)

    def __str__(self) -> str:
        ends = ("" if each.stop == _ENDLESS else each[-1] for each in self.ranges)
        return ",".join(
            f"{each.start}" if len(each) == 1 else f"{each.start}-{end}"
            for each, end in zip(self.ranges, ends, strict=True)
        )


def _typed_range(text: str, what: str) -> range:
    if not (found := _RANGE.fullmatch(text.strip())):
        raise OpdiffError(f"{what} are written like 3, 10-12 or 100-, not {text.strip()!r}.")
    first, dash, last = found.groups()
    return range(int(first), int(last or first) + 1 if last or not dash else _ENDLESS)


def _names(given: GivenNames, what: str) -> tuple[str, ...]:
    if given is None:
        return ()
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(item, str) for item in items):
        raise OpdiffError(f"{what} are given by name, as text, not as {given!r:.80}.")
    names = {name.strip() for item in items for name in item.split(",")} - {""}
    if not names:
        raise OpdiffError(f"{what} were to be chosen by name, but no name was given.")
    return tuple(sorted(names))


def flag_of(field: str) -> str:
    """`--ops` is taken: it lists a report's ops."""
    return "--only-ops" if field == "ops" else f"--{field}"


def as_typed(chosen: Mapping[str, Any]) -> str:
    return " ".join(f"{flag_of(field)} {item}" for field, item in chosen.items())


def in_module(path: str, pattern: str) -> bool:
    """A module holds its children."""
    return fnmatch.fnmatchcase(path, pattern) or fnmatch.fnmatchcase(path, f"{pattern}.*")


@dataclass(frozen=True, slots=True)
class Filter:
    """An op is recorded if it fits every field that is given."""

    steps: Numbers | None = None
    modules: tuple[str, ...] = ()
    ops: tuple[str, ...] = ()
    phases: tuple[str, ...] = ()
    ranks: Numbers | None = None

    @classmethod
    def parse(
        cls,
        steps: GivenNumbers = None,
        modules: GivenNames = None,
        ops: GivenNames = None,
        phases: GivenNames = None,
        ranks: GivenNumbers = None,
    ) -> Self:
        chosen_phases = _names(phases, "Phases")
        if unknown := set(chosen_phases) - set(PHASES):
            raise OpdiffError(f"Unknown phase {min(unknown)!r}. Choose from {', '.join(PHASES)}.")
        return cls(
            Numbers.parse(steps, "Steps"),
            _names(modules, "Modules"),
            tuple(name.replace("::", ".") for name in _names(ops, "Ops")),
            chosen_phases,
            Numbers.parse(ranks, "Ranks"),
        )

    def to_dict(self) -> dict[str, Any]:
        """The fields that are given, as the command line takes them."""
        fields = ((field.name, getattr(self, field.name)) for field in dataclasses.fields(self))
        return {
            name: ",".join(item) if isinstance(item, tuple) else str(item)
            for name, item in fields
            if item
        }

    def admits(self, module: str, name: str, phase: str) -> bool:
        """An op's name may lack its namespace, and `add` stands for `add_` too."""
        spellings = {name, name.partition(".")[2]}
        spellings |= {spelling.removesuffix("_") for spelling in spellings}
        return (
            (not self.phases or phase in self.phases)
            and (not self.modules or any(in_module(module, each) for each in self.modules))
            and (not self.ops or any(fnmatch.filter(spellings, each) for each in self.ops))
        )
