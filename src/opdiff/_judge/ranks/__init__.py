"""Judges jobs of several ranks: each rank alone, then its collectives, then who came first."""
