"""Temporary changes to torch and to Python."""

import contextlib

from torch.nn.modules import module


def replace(stack: contextlib.ExitStack, owner: object, name: str, replacement: object) -> None:
    """Until the stack closes. Raises `AttributeError` if there is nothing of that name."""
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, replacement)


def hide_global_hooks(stack: contextlib.ExitStack) -> None:
    """From torch 2.8 on, a compiled module warns that they, which are opdiff's, see its wrapper."""
    if hasattr(module, "_has_any_global_hook"):
        replace(stack, module, "_has_any_global_hook", lambda: False)
