"""Runs one side of a computation, and says from float64 alone whether a mutant differs."""

import contextlib
import linecache
import math
import tempfile
import types
from pathlib import Path

import torch

import opdiff
from opdiff._quiet import no_warnings

DIFFERS_OVER = 1e-5
EQUIVALENT_UNDER = 1e-12
# Next to the largest result, one this small is float64's rounding of an exact zero.
ZERO_UNDER = 1e-13


@contextlib.contextmanager
def loaded(computation, source):
    """The source as a module, from a file of its own, as if in another checkout."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / f"{computation}.py"
        path.write_text(source)
        module = types.ModuleType(computation)
        module.__file__ = str(path)
        with no_warnings():
            exec(compile(source, str(path), "exec"), vars(module))
        try:
            yield module
        finally:
            linecache.cache.pop(str(path), None)


def run(module, side, dtype, recording=None, *, named=False):
    """The tensors that a call of `library` or `by_hand` returns. opdiff is told if `named`."""
    # Mutants broadcast by mistake and read gradients that do not exist, and torch says so.
    with no_warnings():
        torch.manual_seed(0)
        args = module.prepare(dtype) if hasattr(module, "prepare") else (dtype,)
        if side == "by_hand" and hasattr(module, "port"):
            args = module.port(*args)
        torch.manual_seed(1)
        with recording() if recording else contextlib.nullcontext():
            returned = getattr(module, side)(*args)
            if named:
                opdiff.result("return", _tensors(returned))
    return [tensor.detach() for tensor in _tensors(returned)]


def _tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    if not isinstance(value, torch.Tensor | None):  # no trace can show a number that Python made
        raise TypeError(f"a result is a {type(value).__name__}")
    return [] if value is None else [value]


def gap(expected, actual):
    """The largest relative L2 distance; infinite if counts, shapes or non-finite values differ."""
    if [t.shape for t in expected] != [t.shape for t in actual]:
        return math.inf
    sizes, distances = [], []
    for a, b in zip(expected, actual, strict=True):
        a, b = a.double(), b.double()
        if not all(torch.equal(is_(a), is_(b)) for is_ in _NON_FINITE):
            return math.inf
        finite = a.isfinite()
        sizes.append(float(a[finite].norm()))
        distances.append(float((a - b)[finite].norm()))
    # An exact zero has no size of its own. Measuring it against the largest result ignores its
    # noise, and still sees a mutant that gives it a real value.
    largest = max(sizes) or 1.0
    return max(
        distance / (size if size > ZERO_UNDER * largest else largest)
        for size, distance in zip(sizes, distances, strict=True)
    )


_NON_FINITE = torch.isnan, torch.isposinf, torch.isneginf


def identical(expected, actual):
    return [_bits(t) for t in expected] == [_bits(t) for t in actual]


def _bits(tensor):
    flat = tensor.clone(memory_format=torch.contiguous_format).view(-1)
    return tensor.dtype, tensor.shape, flat.view(torch.uint8).numpy().tobytes()


def truth(module, expected):
    """Whether a mutant `raises`, `differs`, is `equivalent` or is `between`, and its gap."""
    try:
        actual = run(module, "by_hand", torch.float64)
        # Once it is known to run in these too, an exception while recording it is opdiff's.
        run(module, "by_hand", torch.float32)
        run(module, "by_hand", torch.bfloat16)
    except Exception:
        return "raises", math.nan
    distance = gap(expected, actual)
    if distance > DIFFERS_OVER:
        return "differs", distance
    return "equivalent" if distance < EQUIVALENT_UNDER else "between", distance
