"""Judges two traces of which one or both hold only sketches."""

from opdiff._judge.sketched.verdicts import Estimate, SketchedOutcome, judge_sketches

__all__ = ["Estimate", "SketchedOutcome", "judge_sketches"]
