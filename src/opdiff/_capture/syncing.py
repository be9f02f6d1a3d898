"""`sync_rng`: every device, dtype and layout draws the same numbers.

Each random op takes one seed from the CPU's generator, so the program's own seeding and a
checkpoint's rerun work as before. From that seed it is drawn on the CPU, contiguous, in float64.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from opdiff._capture.kernels import run_kernel
from opdiff._capture.signatures import Signature
from opdiff._devices.backend import rng_fingerprint
from opdiff._ops.tables import names
from opdiff._ops.traits import functional_name

_BELOW_ONE = names("rand rand_like")
_DRAWN_ON_THE_CPU = _BELOW_ONE | names("""
    randn randn_like randint randint_like randperm uniform normal normal_functional random
    exponential cauchy geometric log_normal multinomial poisson binomial _standard_gamma
    _sample_dirichlet
""")
_OUT_OF_REACH = (
    "--sync-rng cannot reach the random numbers inside {name}. Set its dropout to 0, or for "
    "attention use a target with +sdpa-math, or torch.nn.attention.sdpa_kernel(SDPBackend.MATH)"
)

Runner = Callable[[Signature, Any, Any, dict[str, Any]], Any]


def _on_the_cpu(item: Any) -> Any:
    if isinstance(item, Tensor):
        tensor = item.detach().cpu()
        dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
        return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format).contiguous()
    if isinstance(item, torch.Generator | torch.memory_format):
        return None
    return torch.device("cpu") if isinstance(item, torch.device) else item


def _below(probability: Any, shape: torch.Size) -> Tensor:
    """Not `bernoulli_`, which draws otherwise where torch has no MKL, as on an NPU's Arm host."""
    return torch.rand(shape, dtype=torch.float64, device="cpu") < _on_the_cpu(probability)  # type: ignore[no-any-return]


def _masked(tensor: Tensor, mask: Tensor, scale: float) -> Tensor:
    return tensor * mask.to(tensor.dtype).mul_(scale)


class SyncedRandomness:
    """`remark` is told what cannot be synchronised."""

    def __init__(self, remark: Callable[[str], None]) -> None:
        self._remark = remark
        self._lock = threading.RLock()
        self._stand_ins: dict[tuple[int, int], torch.Generator] = {}
        self._unreached: set[str] = set()
        torch.manual_seed(0)

    def run(
        self, signature: Signature, func: Any, args: Any, kwargs: dict[str, Any], plainly: Runner
    ) -> Any:
        name = functional_name(signature.name)
        if name == "aten.native_dropout_backward" and args[1].dtype == torch.bool:
            return _masked(*args)  # an NPU's own kernel expects packed bits
        if not signature.may_draw:
            return run_kernel(func, args, kwargs)
        arguments = signature.bind(args, kwargs)
        is_dropout = name == "aten.native_dropout" and arguments["train"] is not False
        if not (name in _DRAWN_ON_THE_CPU or name == "aten.bernoulli" or is_dropout):
            return self._run_as_it_is(signature, func, args, kwargs, plainly)
        with self._seeded(arguments.get("generator")) as reseed:
            before = tree_map(_on_the_cpu, arguments) if not is_dropout else {}
            result = run_kernel(func, args, kwargs)  # for its dtype, device and strides
            reseed()
            if is_dropout:
                keep, tensor = 1 - arguments["p"], arguments["input"]
                mask = _below(keep, tensor.shape).to(tensor.device)
                return result[0].copy_(_masked(tensor, mask, keep and 1 / keep)), mask
            if name == "aten.bernoulli":
                default = 0.5 if signature.name.endswith("_") else before["self"]
                return result.copy_(_below(before.get("p", default), result.shape))
            return result.copy_(self._drawn(name, func, before, result))

    @staticmethod
    def _drawn(name: str, func: Any, arguments: dict[str, Any], like: Tensor) -> Tensor:
        takes = {each.name for each in func._schema.arguments}
        is_float = like.is_floating_point()
        overrides = {"device": torch.device("cpu"), "pin_memory": None}
        overrides["dtype"] = torch.float64 if is_float else like.dtype  # type: ignore[assignment]
        if name == "aten.random" and is_float:  # its range is that of the dtype
            arguments = arguments | {"self": arguments["self"].to(like.dtype)}
        drawn: Tensor = func(**arguments | {k: v for k, v in overrides.items() if k in takes})
        if name in _BELOW_ONE and is_float:  # rounding must not reach 1
            drawn = drawn.clamp(max=1 - torch.finfo(like.dtype).eps / 2)
        return drawn.to(like.dtype)

    @contextlib.contextmanager
    def _seeded(self, generator: torch.Generator | None) -> Iterator[Callable[[], Any]]:
        """Whatever is drawn inside, the stream moves on by one number."""
        with self._lock:
            source = self._source(generator)
            seed = int(torch.randint(1 << 62, (), generator=source, device="cpu"))
            states = [(g, g.get_state()) for g in (source, torch.default_generator)]
            try:
                yield lambda: torch.default_generator.manual_seed(seed)
            finally:
                for each, state in states:
                    each.set_state(state)

    def _source(self, generator: torch.Generator | None) -> torch.Generator:
        if generator is None or generator.device.type == "cpu":
            return generator or torch.default_generator
        key = generator._cdata, generator.initial_seed()  # type: ignore[attr-defined]
        return self._stand_ins.setdefault(key, torch.Generator().manual_seed(key[1]))

    def _run_as_it_is(
        self, signature: Signature, func: Any, args: Any, kwargs: dict[str, Any], plainly: Runner
    ) -> Any:
        tensors = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        device = next((tensor.device for tensor in tensors), torch.device("cpu"))
        before, stream = rng_fingerprint(device, None), torch.get_rng_state()
        name, result = signature.name, plainly(signature, func, args, kwargs)
        if rng_fingerprint(device, None) != before:
            torch.set_rng_state(stream)
            with self._seeded(None):  # as the other side's one mask does, to keep later ones alike
                pass
            if name not in self._unreached:
                self._unreached.add(name)
                self._remark(_OUT_OF_REACH.format(name=name))
        return result
