"""Remembers answers about the latest ops. That keeps those ops, and what they hold, alive."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

_Question = TypeVar("_Question", bound=Callable[..., Any])
_clearers: list[Callable[[], None]] = []


def per_op(count: int = 512) -> Callable[[_Question], _Question]:
    def remember(question: _Question) -> _Question:
        remembering = functools.lru_cache(count)(question)
        _clearers.append(remembering.cache_clear)
        return cast(_Question, remembering)

    return remember


def forget_ops() -> None:
    """After ops whose tensors are held in memory, and not in a trace."""
    for clear in _clearers:
        clear()
