"""Small computations, one to a file, each written with a library and again by hand.

A file defines the two sides, `library` and `by_hand`, which return the same tensors in the same
order. It may also define:

    prepare(dtype)  the sides' arguments, made before the recording; otherwise they get the dtype
    port(*args)     turns those into `by_hand`'s arguments, also before the recording
    build(dtype)    weights and data that the sides make inside the recording

`by_hand` and every other function and class are mutated, one statement to a line. The exception
is `by_hand`'s `return`, which should only name tensors: a recording sees what was computed, and
cannot see which of it was returned.
"""

import torch


def draw(dtype, *shape, scale=1.0, mean=0.0):
    """Drawn in float32 and cast, so that every dtype gets the same values."""
    return (torch.randn(shape) * scale + mean).to(dtype)


def weight(dtype, *shape, mean=0.0):
    """Scaled so that a product over the last dimension keeps its input's size."""
    return draw(dtype, *shape, scale=shape[-1] ** -0.5, mean=mean).requires_grad_()


def redrawn(module, dtype):
    """Default biases of zero and gains of one would hide every mistake in their use."""
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            is_gain = parameter.ndim == 1 and name.endswith("weight")
            scale = 0.25 if parameter.ndim == 1 else parameter[0].numel() ** -0.5
            parameter.copy_(draw(torch.float32, *parameter.shape, scale=scale, mean=is_gain))
    return module.to(dtype)
