"""Judges two traces of which one or both hold only sketches."""

from opdiff._judge.sketched.verdicts import SketchedOutcome, judge_sketches

__all__ = ["SketchedOutcome", "judge_sketches"]
