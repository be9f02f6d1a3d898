"""Pairs the ops of two traces."""

from opdiff._align.pairing import Row, align

__all__ = ["Row", "align"]
