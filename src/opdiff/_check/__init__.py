"""Judges one run alone: each op's own error, and the run's float64 twin."""
