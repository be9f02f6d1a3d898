"""Makes text from traces safe and tidy for a terminal."""

import textwrap
from collections.abc import Sequence

from rich.cells import cell_len

from opdiff._printable import printable as printable

WIDTH = 100


def paragraph(text: str, indent: str = "  ", hanging: str = "") -> list[str]:
    return textwrap.wrap(
        printable(text),
        WIDTH,
        initial_indent=indent,
        subsequent_indent=indent + hanging,
        break_long_words=False,
        break_on_hyphens=False,
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def table(rows: list[list[str]], indent: str = "  ") -> list[str]:
    columns = [aligned(column) for column in zip(*rows, strict=True)]
    return [(indent + "  ".join(row)).rstrip() for row in zip(*columns, strict=True)]


def aligned(cells: Sequence[str], *, right: bool = False) -> list[str]:
    """A column, padded by width on screen: a Chinese character takes two cells."""
    shown = [printable(cell) for cell in cells]
    widths = [len(cell) if cell.isascii() else cell_len(cell) for cell in shown]
    widest = max(widths)
    gaps = (" " * (widest - width) for width in widths)
    return [gap + cell if right else cell + gap for cell, gap in zip(shown, gaps, strict=True)]
