"""A target: a device, then `+`-joined modifiers, such as `cuda:1+autocast-bf16`."""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim.optimizer import register_optimizer_step_post_hook

from opdiff._devices.backend import GRAPH_DEVICES
from opdiff._devices.spelling import COMPILERS, DEVICES, MODIFIERS, unknown, words_of
from opdiff._errors import OpdiffError

_CASTS = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}
_AUTOCASTS = {"autocast-fp16": torch.float16, "autocast-bf16": torch.bfloat16}
COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")

_RECORD_THERE = (
    "Record that side where it is, with `opdiff record --target`, and compare the traces."
)


@dataclass(frozen=True, slots=True)
class Target:
    device_name: str
    modifiers: tuple[str, ...]

    def __str__(self) -> str:
        return "+".join((self.device_name, *self.modifiers))

    @property
    def dtype(self) -> torch.dtype | None:
        return next((_CASTS[name] for name in self.modifiers if name in _CASTS), None)

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        return next((_AUTOCASTS[name] for name in self.modifiers if name in _AUTOCASTS), None)

    @property
    def channels_last(self) -> bool:
        return "channels_last" in self.modifiers

    @property
    def backend(self) -> str | None:
        """For `torch.compile`. Any other word may be one, since the user's code registers them."""
        return next((name for name in self.modifiers if name not in MODIFIERS), None)

    @property
    def uncompiled(self) -> "Target":
        return Target(self.device_name, tuple(m for m in self.modifiers if m in MODIFIERS))

    def check_backend(self) -> None:
        """Once the user's code is loaded."""
        known = torch.compiler.list_backends(exclude_tags=())
        if self.backend and self.backend not in known:
            raise unknown("modifier", self.backend, str(self), (*MODIFIERS, *COMPILERS, *known))

    def device(self, otherwise: str = _RECORD_THERE) -> torch.device:
        """The device, which must be present. The user's code may have registered it."""
        kind = self.device_name.partition(":")[0]
        if kind in GRAPH_DEVICES:
            return _started(kind, self.device_name)
        if kind == "npu" and not hasattr(torch, "npu"):
            with contextlib.suppress(ImportError):
                importlib.import_module("torch_npu")
        if kind not in DEVICES and not hasattr(getattr(torch, kind, None), "is_available"):
            raise unknown("device", kind, str(self), (*DEVICES, *(f"cpu+{m}" for m in MODIFIERS)))
        backend: Any = getattr(torch, kind, None)
        count = backend.device_count() if backend and backend.is_available() else 0
        if count <= int(self.device_name.partition(":")[2] or 0):
            has = f"this machine has {count}" if count else f"torch {torch.__version__} finds none"
            raise OpdiffError(f"The device {self.device_name} is not available: {has}. {otherwise}")
        return torch.device(self.device_name)

    @contextlib.contextmanager
    def autocast(self) -> Iterator[None]:
        """It may span a training loop, where its cache would keep the first step's weights."""
        with contextlib.ExitStack() as stack:
            if self.autocast_dtype is not None:
                hook = register_optimizer_step_post_hook(lambda *_: torch.clear_autocast_cache())
                stack.callback(hook.remove)
                stack.enter_context(torch.autocast(self.device().type, self.autocast_dtype))
            yield

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        """Apply the modifiers that switch torch's kernels."""
        with contextlib.ExitStack() as stack:
            if "sdpa-math" in self.modifiers:
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            if "no-mkldnn" in self.modifiers:
                stack.enter_context(_assigned(torch.backends.mkldnn, "enabled", False))
            if "tf32" in self.modifiers:
                stack.enter_context(_assigned(torch.backends.cuda.matmul, "allow_tf32", True))
                stack.enter_context(_assigned(torch.backends.cudnn, "allow_tf32", True))
            yield


@functools.cache
def _started(kind: str, name: str) -> torch.device:
    """These have no module in `torch` to ask, and `lazy` raises if it is started twice."""
    with contextlib.suppress(RuntimeError, ImportError):
        if kind == "xla":
            importlib.import_module("torch_xla")
        elif not torch._C._dispatch_has_kernel_for_dispatch_key("aten::add.Tensor", "Lazy"):
            importlib.import_module("torch._lazy.ts_backend").init()
        return torch.ones(1).to(name).device
    raise OpdiffError(f"The device {name} is not available: its back end does not start here.")


@contextlib.contextmanager
def _assigned(owner: object, name: str, setting: object) -> Iterator[None]:
    previous = getattr(owner, name)
    setattr(owner, name, setting)
    try:
        yield
    finally:
        setattr(owner, name, previous)


def parse_target(text: str) -> Target:
    device_name, modifiers = words_of(text)
    backends = [word for word in modifiers if word not in MODIFIERS]
    if len(backends) > 1:
        Target(
            device_name, tuple(word for word in backends if word not in COMPILERS)
        ).check_backend()
        raise OpdiffError(f"The target {text!r} has both {backends[0]} and {backends[1]}.")
    return Target(device_name, modifiers)
