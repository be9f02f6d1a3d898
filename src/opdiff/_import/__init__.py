"""Turns msProbe dumps into traces, and judges such traces, whose dataflow has gaps."""

from opdiff._import.converting import import_dump
from opdiff._import.judging import judge_imported
from opdiff._import.writing import is_imported

__all__ = ["import_dump", "is_imported", "judge_imported"]
