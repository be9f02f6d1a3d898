"""Targets, and what recording needs from a device."""
