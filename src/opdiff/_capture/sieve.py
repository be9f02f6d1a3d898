"""Applies a filter to the ops as they run, and counts what it leaves out."""

import functools

from opdiff._capture.ranks import current_rank
from opdiff._capture.steps import Steps
from opdiff._trace.filters import Filter, as_typed


class Sieve:
    def __init__(self, chosen: Filter, steps: Steps) -> None:
        self.left_out = 0
        self._filter, self._steps = chosen, steps
        self._admits = functools.cache(chosen.admits)
        self._wants_step = functools.lru_cache(2)(self._is_wanted)
        rank = own.rank if (own := current_rank()) else 0
        self.wants_rank = chosen.ranks is None or rank in chosen.ranks

    def _is_wanted(self, step: int) -> bool:
        return self.wants_rank and (self._filter.steps is None or step in self._filter.steps)

    def rules_out_step(self) -> bool:
        """Without a look at the op. After a step's end, only its phase tells its step."""
        steps = self._steps
        if steps.has_ended and self.wants_rank:
            return False
        steps.has_ops = True
        return not self._wants_step(steps.current)

    def admits_step(self, step: int) -> bool:
        return self._wants_step(step)

    def admits(self, step: int, module: str, name: str, phase: str) -> bool:
        return self._wants_step(step) and self._admits(module, name, phase)

    def why_empty(self, modules: list[str]) -> str:
        """`modules` are the children of the outermost modules that ran."""
        text = as_typed(self._filter.to_dict())
        seen = f"The program ran steps 0 to {self._steps.current}"
        if self._filter.modules and modules:
            seen += f", and modules such as {', '.join(modules[:12])}"
        return f"no op fits {text}. {seen}"
