"""Runs users' programs under a recording."""

from opdiff._run.pair import run

__all__ = ["run"]
