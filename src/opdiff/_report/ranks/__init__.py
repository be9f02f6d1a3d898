"""Compares and checks folders of ranks."""
