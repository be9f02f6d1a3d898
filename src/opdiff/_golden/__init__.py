"""Goldens, in pytest and without it. Every pytest run loads this, so it imports nothing."""
