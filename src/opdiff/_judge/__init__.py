"""Decides whether, where and why traces differ."""

from opdiff._judge.verdicts import Progress, judge_one, judge_pair

__all__ = ["Progress", "judge_one", "judge_pair"]
