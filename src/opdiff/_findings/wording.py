"""Small pieces of the sentences that findings are made of."""

import itertools
from collections.abc import Iterable
from typing import Any

from opdiff._findings import Side
from opdiff._trace import Op


def other(side: Side) -> Side:
    return "candidate" if side == "reference" else "reference"


def number(value: float, digits: int = 2) -> str:
    """Like `3e-7`, without the padding that Python gives exponents."""
    return f"{value:.{digits}g}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def distinguished(left: Any, right: Any) -> tuple[str, str]:
    """Two numbers, with just enough digits to show how they differ."""
    if not (isinstance(left, float | complex) and isinstance(right, float | complex)):
        return str(left), str(right)
    digits = next((n for n in range(3, 17) if f"{left:.{n}g}" != f"{right:.{n}g}"), 16) + 1
    if left == right or left != left or right != right:
        digits = 4
    return number(left, digits), number(right, digits)  # type: ignore[arg-type]


def percent(share: float) -> str:
    if 0.995 <= share < 1:  # which is not all
        return f"{int(1000 * share) / 10}%"
    return f"{number(100 * share)}%" if share < 0.1 else f"{100 * share:.0f}%"


def op_list(ops: Iterable[Op], most: int = 4) -> str:
    names = [name for name, _ in itertools.groupby(op.name for op in ops)]
    shown = ", ".join(names[:most]) or "nothing"
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown
