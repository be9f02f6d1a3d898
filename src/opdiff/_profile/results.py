"""What the profiles return."""

import dataclasses
from dataclasses import dataclass
from typing import Any

SCHEMA = 1


@dataclass(frozen=True, slots=True)
class ModuleRow:
    """The shapes are those of the first call. `peak_bytes` is None where the device has none."""

    module: str
    type: str
    parameter_bytes: int
    activation_bytes: int
    calls: int
    input_shapes: list[list[int]]
    output_shapes: list[list[int]]
    peak_bytes: int | None
    forward_seconds: float


@dataclass(frozen=True, slots=True)
class MemoryTotals:
    parameter_bytes: int
    activation_bytes: int
    unique_activation_bytes: int
    peak_bytes: int | None
    forward_seconds: float


@dataclass(frozen=True, slots=True)
class Memory:
    target: str
    totals: MemoryTotals
    modules: list[ModuleRow]
    notes: list[str]


@dataclass(frozen=True, slots=True)
class Launch:
    """One run of one kernel."""

    name: str
    seconds: float
    is_compiled: bool


@dataclass(frozen=True, slots=True)
class KernelRow:
    name: str
    count: int
    seconds: float
    compiled_count: int
    compiled_seconds: float


@dataclass(frozen=True, slots=True)
class KernelTotals:
    """The shares run from 0 to 1."""

    count: int
    seconds: float
    compiled_count: int
    compiled_seconds: float
    compiled_count_share: float
    compiled_time_share: float


@dataclass(frozen=True, slots=True)
class Kernels:
    target: str
    totals: KernelTotals
    kernels: list[KernelRow]
    skipped: dict[str, int]
    chrome_trace: str | None
    notes: list[str]


@dataclass(frozen=True, slots=True, repr=False)
class Profile:
    """A memory or kernel profile of one target or two. Print it for the table."""

    sides: tuple[Memory, ...] | tuple[Kernels, ...]
    table: str

    def to_dict(self) -> dict[str, Any]:
        """For one target its figures, and for two a list of such under "targets"."""
        sides = [dataclasses.asdict(side) for side in self.sides]
        return {"schema": SCHEMA} | (sides[0] if len(sides) == 1 else {"targets": sides})

    def __repr__(self) -> str:
        return self.table
