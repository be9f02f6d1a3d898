"""`opdiff.opaque`."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from opdiff._capture.mode import active_mode, muted
from opdiff._capture.quiet import is_tracing
from opdiff._capture.signatures import Signature
from opdiff._errors import OpdiffError

_RESERVED = ("aten.", "prims.", "opdiff.")


@contextlib.contextmanager
def opaque(name: str, *inputs: Any) -> Iterator[None]:
    """Record code that torch's dispatcher cannot see, such as a Triton kernel, as one named op.

    Its outputs are whichever of `inputs` it writes to, then the tensors that it makes inside the
    block and fills itself. Outside a recording it does nothing.

    Args:
        name: the op's name. Write it as `"namespace::name"` to give it a reference with
            `register_op`, which takes `inputs` in order.
        inputs: the tensors and numbers that the code is given.

    Example:
        with opdiff.opaque("mylib::softmax", x):
            out = torch.empty_like(x)
            softmax_kernel[grid](x, out)
    """
    if torch.compiler.is_compiling():
        yield
        return
    if not isinstance(name, str) or not name or name.replace("::", ".").startswith(_RESERVED):
        raise OpdiffError(f"opaque needs a name of your own, such as 'mylib::op', not {name!r}.")
    if is_tracing() or (mode := active_mode()) is None:
        yield
        return
    signature = Signature(name.replace("::", "."), kind="opaque")
    with muted():
        call = mode.recorder.begin(signature, signature.bind(inputs, {}), mode.thread, None)
    made: list[weakref.ref[torch.Tensor]] = []
    outer, mode.made = mode.made, made
    try:
        yield
    finally:
        mode.made = outer
    if call is not None:
        with muted():
            alive = (tensor for reference in made if (tensor := reference()) is not None)
            mode.recorder.finish_opaque(call, list(alive))
