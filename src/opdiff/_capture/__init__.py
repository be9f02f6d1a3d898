"""Turns a running program into a trace."""

from opdiff._capture.recording import Recording, record

__all__ = ["Recording", "record"]
