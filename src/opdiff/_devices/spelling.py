"""How a target is written. This does not import torch, so a slip is refused at once."""

import difflib
from collections.abc import Iterable

from opdiff._errors import OpdiffError

_CASTS = "fp64", "fp32", "fp16", "bf16"
_AUTOCASTS = "autocast-fp16", "autocast-bf16"
MODIFIERS = (*_CASTS, *_AUTOCASTS, "channels_last", "no-mkldnn", "sdpa-math", "tf32")
COMPILERS = ("inductor", "aot_eager")
DEVICES = ("cpu", "cuda", "npu", "mps", "xpu")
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


def words_of(text: str) -> tuple[str, tuple[str, ...]]:
    """The device, and the modifiers."""
    device_name, *words = (part.strip() for part in str(text).split("+"))
    device_name, built_in = device_name.lower(), (*MODIFIERS, *COMPILERS)
    modifiers = [word.lower() if word.lower() in built_in else word for word in words]
    kind, colon, index = device_name.partition(":")
    if kind in MODIFIERS or kind in COMPILERS:
        raise OpdiffError(f"The target {text!r} must start with a device. Did you mean cpu+{text}?")
    if not kind.isidentifier() or (colon and not index.isdecimal()):
        raise OpdiffError(f"The target {text!r} must start with a device, such as cpu or cuda:1.")
    backends = [word for word in dict.fromkeys(modifiers) if word not in MODIFIERS]
    for word in backends:
        is_slip = word not in COMPILERS and difflib.get_close_matches(word, MODIFIERS, cutoff=0.7)
        if is_slip or word.lower() in _OTHER_SPELLINGS or not word:
            raise unknown("modifier", word.lower(), text, built_in)
    for exclusive in (_CASTS, _AUTOCASTS):
        if len(given := set(exclusive) & set(modifiers)) > 1:
            raise OpdiffError(f"The target {text!r} has both {' and '.join(sorted(given))}.")
    return device_name, tuple(dict.fromkeys(modifiers))


def unknown(what: str, word: str, target: str, known: Iterable[str]) -> OpdiffError:
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)
    nearest = _OTHER_SPELLINGS.get(word) or next(iter(close), None)
    choices = ", ".join(DEVICES if what == "device" else (*MODIFIERS, *COMPILERS))
    hint = f"Did you mean {nearest}?" if nearest else f"Choose from {choices}."
    return OpdiffError(f"Unknown {what} {word!r} in the target {target!r}. {hint}")
