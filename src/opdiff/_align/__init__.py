"""Pairs the ops of two traces."""

from opdiff._align.pairing import align
from opdiff._align.rows import Row, Rows

__all__ = ["Row", "Rows", "align"]
