"""Pairs the ops of two traces."""

from opdiff._match.align.pairing import align
from opdiff._match.align.rows import Row, Rows

__all__ = ["Row", "Rows", "align"]
