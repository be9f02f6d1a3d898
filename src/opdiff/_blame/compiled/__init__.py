"""Findings about compiled code."""
