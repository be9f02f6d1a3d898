"""Turns msProbe dumps into traces."""

from opdiff._import.converting import import_dump

__all__ = ["import_dump"]
