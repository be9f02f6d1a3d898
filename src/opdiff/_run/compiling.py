"""Whether and how one side of a run is compiled."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from opdiff._capture.compiled import dynamo
from opdiff._devices.targets import COMPILE_MODES, Target
from opdiff._errors import OpdiffError
from opdiff._findings import Finding, Side


@dataclass(frozen=True, slots=True)
class Compiling:
    """`eager` runs even the program's own `torch.compile` calls eagerly."""

    mode: str | None = None
    dynamic: bool | None = None
    eager: bool = False

    def check(self, targets: list[Target | None], is_script: bool) -> None:
        backends = {target.backend for target in targets if target} - {None}
        if self.eager and backends:
            raise OpdiffError(f"--eager contradicts the target {targets[0]}.")
        if self.mode is not None and self.mode not in COMPILE_MODES:
            choices = ", ".join(COMPILE_MODES)
            raise OpdiffError(f"Unknown compile mode {self.mode!r}. Choose from {choices}.")
        option = "--compile-mode" if self.mode else "--dynamic" if self.dynamic else None
        if option and is_script:
            raise OpdiffError(
                f"{option} needs FILE.py:FUNCTION. A script passes its own to torch.compile."
            )
        if option and not backends:
            raise OpdiffError(f"{option} needs a compiled target, such as cpu+inductor.")

    def by_side(self, targets: Mapping[Side, Target]) -> dict[Side, "Compiling"]:
        """Against a compiled target, a plain one means eager, whatever the program asks for."""
        is_either = any(target.backend for target in targets.values())
        return {
            side: self if target.backend else Compiling(eager=is_either)
            for side, target in targets.items()
        }

    @contextlib.contextmanager
    def applied(self, target: Target | None) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.eager:
                stack.enter_context(dynamo.running_eagerly())
            elif target and target.backend:
                stack.enter_context(dynamo.compiling_with(target.backend))
                stack.enter_context(dynamo.eager_random_numbers())
            with contextlib.suppress(dynamo.UnknownBackend):
                yield
        if target:  # only now, since a script may register its backend as it goes
            target.check_backend()

    def compile(self, model: Callable[..., Any], target: Target) -> Callable[..., Any] | None:
        if target.backend is None:
            return None
        target.check_backend()
        # A mode is a set of Inductor's options, which another backend would refuse.
        mode = self.mode if target.backend == "inductor" else None
        return torch.compile(model, backend=target.backend, mode=mode, dynamic=self.dynamic)


def mistraced(finding: Finding, targets: Mapping[Side, Target | None]) -> Finding | None:
    """Where only torch.compile sets the sides apart, it is why they run other ops or arguments."""
    reference, candidate = targets.values()
    if not (reference and candidate and finding.cause in ("argument", "structure")):
        return None
    if reference.uncompiled != candidate.uncompiled or (reference.backend and candidate.backend):
        return None
    if (backend := reference.backend or candidate.backend) is None:
        return None
    message = (
        f"{finding.message} Only torch.compile sets the sides apart, so Dynamo traced the program "
        "wrongly, or the program asks whether it is being compiled, or is not repeatable."
    )
    details = {**finding.details, "backend": backend, "stage": "tracing"}
    return dataclasses.replace(finding, cause="compiler", message=message, details=details)
