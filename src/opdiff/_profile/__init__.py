"""Profiles of one call of a model: its memory by module, and its kernels."""
