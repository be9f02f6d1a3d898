"""Judges a job against a single process that runs the whole model on the whole batch."""
