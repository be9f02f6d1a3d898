"""Writes a script that shows a comparison's culprit with only torch and numpy."""

from opdiff._report.reproducer.writing import SHRINK_SECONDS, write_reproducer

__all__ = ["SHRINK_SECONDS", "write_reproducer"]
