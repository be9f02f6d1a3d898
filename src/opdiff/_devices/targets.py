"""A target: a device, then `+`-joined modifiers, such as `cuda:1+autocast-bf16`."""

import contextlib
import difflib
import functools
import importlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from opdiff._devices.backend import GRAPH_DEVICES
from opdiff._errors import OpdiffError

_CASTS = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}
_AUTOCASTS = {"autocast-fp16": torch.float16, "autocast-bf16": torch.bfloat16}
_MODIFIERS = (*_CASTS, *_AUTOCASTS, "channels_last", "no-mkldnn", "sdpa-math", "tf32")
_COMPILERS = ("inductor", "aot_eager")
COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_DEVICES = ("cpu", "cuda", "npu", "mps", "xpu")
_OTHER_SPELLINGS = {
    "gpu": "cuda",
    "ascend": "npu",
    "float64": "fp64",
    "double": "fp64",
    "float32": "fp32",
    "float": "fp32",
    "float16": "fp16",
    "half": "fp16",
    "bfloat16": "bf16",
    "amp": "autocast-fp16",
}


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
        return next((name for name in self.modifiers if name not in _MODIFIERS), None)

    @property
    def uncompiled(self) -> "Target":
        return Target(self.device_name, tuple(m for m in self.modifiers if m in _MODIFIERS))

    def check_backend(self) -> None:
        """Once the user's code is loaded."""
        known = torch.compiler.list_backends(exclude_tags=())
        if self.backend and self.backend not in known:
            raise _unknown("modifier", self.backend, str(self), (*_MODIFIERS, *_COMPILERS, *known))

    def device(self) -> torch.device:
        """The device, which must be present. The user's code may have registered it."""
        kind = self.device_name.partition(":")[0]
        if kind in GRAPH_DEVICES:
            return _started(kind, self.device_name)
        if kind == "npu" and not hasattr(torch, "npu"):
            with contextlib.suppress(ImportError):
                importlib.import_module("torch_npu")
        if kind not in _DEVICES and not hasattr(getattr(torch, kind, None), "is_available"):
            raise _unknown(
                "device", kind, str(self), (*_DEVICES, *(f"cpu+{m}" for m in _MODIFIERS))
            )
        backend: Any = getattr(torch, kind, None)
        count = backend.device_count() if backend and backend.is_available() else 0
        if count <= int(self.device_name.partition(":")[2] or 0):
            has = f"this machine has {count}" if count else f"torch {torch.__version__} finds none"
            raise OpdiffError(
                f"The device {self.device_name} is not available: {has}. Record that side where "
                "it is, with `opdiff record --target`, and compare the traces."
            )
        return torch.device(self.device_name)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self.autocast_dtype is None:
            return contextlib.nullcontext()
        return torch.autocast(self.device().type, self.autocast_dtype)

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
    device_name, *words = (part.strip() for part in str(text).split("+"))
    device_name, built_in = device_name.lower(), (*_MODIFIERS, *_COMPILERS)
    modifiers = [word.lower() if word.lower() in built_in else word for word in words]
    kind, colon, index = device_name.partition(":")
    if kind in _MODIFIERS or kind in _COMPILERS:
        raise OpdiffError(f"The target {text!r} must start with a device. Did you mean cpu+{text}?")
    if not kind.isidentifier() or (colon and not index.isdecimal()):
        raise OpdiffError(f"The target {text!r} must start with a device, such as cpu or cuda:1.")
    backends = [word for word in dict.fromkeys(modifiers) if word not in _MODIFIERS]
    for word in backends:
        is_slip = word not in _COMPILERS and difflib.get_close_matches(word, _MODIFIERS, cutoff=0.7)
        if is_slip or word.lower() in _OTHER_SPELLINGS or not word:
            raise _unknown("modifier", word.lower(), text, built_in)
    if len(backends) > 1:
        Target(
            device_name, tuple(word for word in backends if word not in _COMPILERS)
        ).check_backend()
        raise OpdiffError(f"The target {text!r} has both {backends[0]} and {backends[1]}.")
    for exclusive in (_CASTS, _AUTOCASTS):
        if len(given := exclusive.keys() & modifiers) > 1:
            raise OpdiffError(f"The target {text!r} has both {' and '.join(sorted(given))}.")
    return Target(device_name, tuple(dict.fromkeys(modifiers)))


def _unknown(what: str, word: str, target: str, known: Iterable[str]) -> OpdiffError:
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)
    nearest = _OTHER_SPELLINGS.get(word) or next(iter(close), None)
    choices = ", ".join(_DEVICES if what == "device" else (*_MODIFIERS, *_COMPILERS))
    hint = f"Did you mean {nearest}?" if nearest else f"Choose from {choices}."
    return OpdiffError(f"Unknown {what} {word!r} in the target {target!r}. {hint}")
