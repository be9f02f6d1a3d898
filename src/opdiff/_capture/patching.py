"""Temporary changes to torch and to Python."""

import contextlib


def replace(stack: contextlib.ExitStack, owner: object, name: str, replacement: object) -> None:
    """Until the stack closes. Raises `AttributeError` if there is nothing of that name."""
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, replacement)
