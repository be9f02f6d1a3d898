"""`opdiff.diff` and `opdiff.assert_same`: two callables, recorded in this process."""

import contextlib
import copy
import os
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from opdiff._capture.naming import pytree_leaves
from opdiff._capture.recording import Recording
from opdiff._devices.targets import Target, parse_target
from opdiff._errors import OpdiffError
from opdiff._evidence.metrics import Tolerance
from opdiff._findings import SIDES, Side
from opdiff._ops.registry import check_tolerances
from opdiff._report import Report
from opdiff._report.comparing import compare_files, no_progress
from opdiff._run.calling import check_returns, record_call
from opdiff._run.compiling import Compiling
from opdiff._run.keeping import kept_unless_matching
from opdiff._run.loading import describe_error
from opdiff._run.models import Built, moved


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Options for `diff` and `assert_same`, whose own keywords all go to the two callables.

    Args:
        reference, candidate: a target, such as `"cuda+bf16"`. The arguments, and a callable that
            is a module, are moved there. Without one, they stay where they are.
        backward: also compare the gradients of every leaf that the results depend on.
        rtol, atol: a fixed tolerance, as in `compare`.
        sync_rng: draw the same random numbers on any device and in any dtype.
        keep: a folder for both traces. Without it, they are kept only if the runs do not match.
        overwrite: replace traces that are already in `keep`.

    Example:
        opdiff.Comparison(backward=True, candidate="cpu+bf16").assert_same(theirs, mine, x)
    """

    reference: str | None = None
    candidate: str | None = None
    backward: bool = False
    rtol: float | None = None
    atol: float | None = None
    sync_rng: bool = False
    keep: str | os.PathLike[str] | None = None
    overwrite: bool = False

    def diff(
        self,
        reference: Callable[..., Any],
        candidate: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Report:
        """Call both, each under seed 0 with its own copy of the arguments, and compare.

        What they return are the results: tensors and numbers, in any pytree. The two may share no
        code. The random generators are left as they were. For options, see `Comparison`.

        Example:
            print(opdiff.diff(F.silu, lambda x: x * x.sigmoid(), torch.randn(8)))
        """
        check_tolerances(self.rtol, self.atol)
        given: dict[Side, Any] = {"reference": self.reference, "candidate": self.candidate}
        targets = {side: parse_target(text or "cpu") for side, text in given.items()}
        compiling = Compiling().by_side(targets)
        calls = {
            side: _prepared(side, Built(function, args, kwargs), given[side] and targets[side])
            for side, function in zip(SIDES, (reference, candidate), strict=True)
        }

        def compare(traces: dict[Side, Path]) -> Report:
            for side, built in calls.items():
                target, sync_rng = targets[side], self.sync_rng
                recording = Recording(traces[side], self.overwrite, sync_rng=sync_rng)
                with _hinting(kwargs), _own_generators(), compiling[side].applied(target):
                    compiled = compiling[side].compile(built.model, target)
                    record_call(built._replace(compiled=compiled), target, recording, self.backward)
            check_returns(traces)
            tolerance = Tolerance(self.rtol, self.atol)
            return compare_files(traces["reference"], traces["candidate"], tolerance, no_progress)

        keep = None if self.keep is None else Path(self.keep)
        return kept_unless_matching(keep, self.overwrite, compare)

    def assert_same(
        self,
        reference: Callable[..., Any],
        candidate: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """As `diff`, but raise `AssertionError`, with the report, unless they match.

        Example:
            opdiff.assert_same(nn.RMSNorm(64), MyNorm(64), torch.randn(4, 64))
        """
        __tracebackhide__ = True
        if (report := self.diff(reference, candidate, *args, **kwargs)).verdict != "match":
            raise AssertionError(str(report))


diff, assert_same = Comparison().diff, Comparison().assert_same


def _prepared(side: Side, built: Built, target: Target | None) -> Built:
    if not callable(built.model):
        raise OpdiffError(
            f"The {side} must be a function or a module, not a {type(built.model).__name__}. "
            "Pass what computes the tensors, as in diff(f, g, x), and not its results."
        )
    has_weights = isinstance(getattr(built.model, "__self__", built.model), nn.Module)
    inputs = [leaf for _, leaf in pytree_leaves("", (built.args, built.kwargs))]
    can_cast = has_weights or any(isinstance(leaf, Tensor | nn.Module) for leaf in inputs)
    if target and (target.dtype or target.channels_last) and not can_cast:
        raise OpdiffError(
            f"The target {target} casts modules and arguments, and the {side} has none."
        )
    copies: dict[int, Any] = {}
    try:
        for tensor in (t for t in inputs if isinstance(t, Tensor) and not t.is_leaf):
            copies[id(tensor)] = copy.deepcopy(tensor.detach(), copies).requires_grad_()
        args, kwargs = copy.deepcopy((built.args, built.kwargs), copies)
        model = copy.deepcopy(built.model, copies) if target and has_weights else built.model
    except (TypeError, RuntimeError) as error:
        raise OpdiffError(
            f"The {side} gets its own copy of its module and arguments, and copying raised "
            f"{describe_error(error)}. Put what cannot be copied in a closure."
        ) from None
    built = Built(model, args, kwargs)
    return moved(built, target, target.device()) if target else built


@contextlib.contextmanager
def _own_generators() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    devices = range(torch.accelerator.device_count()) if accelerator else []
    try:
        with torch.random.fork_rng(devices, device_type=accelerator.type if accelerator else "cpu"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextlib.contextmanager
def _hinting(kwargs: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        for name in (field.name for field in fields(Comparison)):
            if name in kwargs and repr(name) in str(error):
                hint = f"For opdiff's own option, use opdiff.Comparison({name}=...)."
                vars(error).setdefault("__notes__", []).append(hint)  # Python 3.10 has no add_note
        raise
