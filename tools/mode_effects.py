"""Lists the ops whose CPU results change while they are being recorded.

Runs samples from torch's OpInfo database with and without a recording, and compares outputs and
gradients bit for bit. `docs/limits.md` holds the result.
"""

import argparse
import contextlib
import itertools
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import opdiff

Bits = list[tuple[torch.dtype, torch.Size, bytes] | None]
# These differ from run to run anyway: they return uninitialised memory, or read some.
UNSTABLE = ("empty", "new_empty", "resize_", "linalg.lstsq")
SETTINGS = {
    "float32": (torch.float32, {"forward", "backward", "inference"}),
    "bfloat16": (torch.bfloat16, {"forward", "backward"}),
    "complex64": (torch.complex64, {"forward", "backward", "inference"}),
    "autocast": (torch.float32, {"backward", "inference"}),
}


class PassThrough(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def recording() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, opdiff.record(Path(folder, "sweep.h5")):
        yield


def bits(tensors: Any) -> Bits:
    found: Bits = []
    for tensor in tensors:
        if tensor is None:
            found.append(None)
            continue
        with torch.inference_mode():
            dense = tensor.to_dense().resolve_conj().resolve_neg().contiguous().detach()
        data = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().tobytes()
        found.append((dense.dtype, dense.shape, data))
    return found


def tensors_in(item: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(item) if isinstance(leaf, torch.Tensor)]


def run(op: Any, sample: Any, how: str, autocast: bool) -> dict[str, Any]:
    """The outputs and gradients from a fresh copy of the sample, or nothing if it raises."""

    def fresh(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().clone().requires_grad_(how == "backward" and tensor.requires_grad)

    given = tree_map_only(torch.Tensor, fresh, (sample.input, sample.args, sample.kwargs))
    leaves = [tensor for tensor in tensors_in(given) if tensor.requires_grad]
    torch.default_generator.manual_seed(0)
    try:
        with torch.inference_mode(how == "inference"), torch.autocast("cpu", enabled=autocast):
            result = op(given[0], *given[1], **given[2])
        found = {"inference_mode" if how == "inference" else "forward": tensors_in(result)}
        outputs = [t for t in tensors_in(sample.output_process_fn_grad(result)) if t.requires_grad]
        if outputs and leaves:
            cotangents = [torch.randn_like(output) for output in outputs]
            gradients = torch.autograd.grad(outputs, leaves, cotangents, allow_unused=True)
            found["backward"] = list(gradients)
    except Exception:
        return {}
    return found


def sweep(op: Any, setting: str, samples: int, mode: Callable[[], Any]) -> set[str]:
    """The phases in which the mode changes the op's results."""
    dtype, hows = SETTINGS[setting]
    if not op.supports_dtype(dtype, "cpu"):
        return set()
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    every = list(itertools.islice(op.sample_inputs("cpu", dtype, differentiable), 200))
    cases = list(itertools.product(every[:: -(-len(every) // samples) or 1], hows))

    def run_all() -> list[dict[str, Any]]:
        return [run(op, sample, how, setting == "autocast") for sample, how in cases]

    plain, again = run_all(), run_all()
    with mode():
        changed = run_all()
    return {
        phase if phase in third else "raises"
        for first, second, third in zip(plain, again, changed, strict=True)
        for phase in first
        if bits(first[phase]) == bits(second[phase]) != bits(third.get(phase, [None]))
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ops", nargs="*", metavar="OP", help="OpInfo names (default: all)")
    parser.add_argument("--samples", type=int, default=8, help="per op and setting")
    parser.add_argument("--bare", action="store_true", help="use a mode that only passes ops on")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    from torch.testing._internal.common_methods_invocations import op_db  # takes seconds

    ops = [op for op in op_db if not op.name.startswith(UNSTABLE)]
    ops = [op for op in ops if op.name in options.ops or not options.ops]
    for op, setting in itertools.product(ops, SETTINGS):
        if found := sweep(op, setting, options.samples, PassThrough if options.bare else recording):
            print(f"{op.full_name:45} {setting:10} {', '.join(sorted(found))}", flush=True)
    print(f"Swept {len(ops)} OpInfo entries on torch {torch.__version__}.")


if __name__ == "__main__":
    main()
