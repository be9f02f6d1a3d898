"""Turns checks and links into findings, by one rule for each cause."""
