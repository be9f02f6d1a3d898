"""Counts training steps."""

import functools
from collections.abc import Callable
from typing import Any


class Steps:
    """A step that has ended stays current until the next forward or backward op."""

    def __init__(self) -> None:
        self.current = 0
        self.has_ops = False
        self.has_ended = False

    def end(self) -> None:
        self.has_ended = self.has_ops

    def admit(self, phase: str) -> int:
        """The step of the next op."""
        if self.has_ended and phase != "optimizer":
            self.current += 1
            self.has_ended = False
        self.has_ops = True
        return self.current


def mark_closure(_optimizer: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """An optimizer pre-hook. A closure runs inside `step`, yet its ops are not the optimizer's."""
    if callable(kwargs.get("closure")):
        return args, kwargs | {"closure": _marked(kwargs["closure"])}
    if len(args) > 1 and callable(args[1]):
        return (args[0], _marked(args[1]), *args[2:]), kwargs
    return None


def _marked(closure: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(closure)
    def optimizer_closure(*args: Any, **kwargs: Any) -> Any:  # `stacks` looks for this name
        return closure(*args, **kwargs)

    return optimizer_closure
