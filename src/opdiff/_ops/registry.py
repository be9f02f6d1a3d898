"""What users tell opdiff about their own ops."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from opdiff._errors import OpdiffError


@dataclass(frozen=True, slots=True)
class Registration:
    reference: Callable[..., Any] | None = None
    equivalent_to: str | None = None
    rtol: float | None = None
    atol: float | None = None


REGISTERED: dict[str, Registration] = {}


def check_tolerances(rtol: float | None, atol: float | None) -> None:
    for name, given in (("rtol", rtol), ("atol", atol)):
        if given is not None and not (isinstance(given, int | float) and 0 <= given < math.inf):
            raise OpdiffError(f"{name} must be a finite number, zero or more, but is {given!r}.")


def _qualified_name(op: object) -> str:
    name = str(getattr(op, "_qualname", op)).replace("::", ".").removeprefix("torch.ops.")
    parts = name.split(".")
    if len(parts) not in (2, 3) or not all(part.isidentifier() for part in parts):
        raise OpdiffError(f"{op!r} does not name an op. Write it as 'namespace::name'.")
    return ".".join(parts[:2])


def register_op(
    op: object,
    *,
    reference: Callable[..., Any] | None = None,
    equivalent_to: object | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Tell opdiff how to judge an op, in the process that compares. The last call wins.

    Args:
        op: `"namespace::name"`, or the op itself.
        reference: plain torch code that takes the op's arguments, with float tensors in float64,
            and returns what the op should. With it, opdiff can say which side is wrong.
        equivalent_to: another op that computes the same thing, to be paired with this one.
        rtol: with `atol`, the `torch.isclose` tolerance that replaces the rounding budget.

    Example:
        opdiff.register_op("mylib::swish", reference=lambda x: x * x.sigmoid())
    """
    check_tolerances(rtol, atol)
    if reference is not None and not callable(reference):
        raise OpdiffError(f"reference must be a function, but is {reference!r}.")
    twin = None if equivalent_to is None else _qualified_name(equivalent_to)
    REGISTERED[_qualified_name(op)] = Registration(reference, twin, rtol, atol)
