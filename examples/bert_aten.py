"""One float16 BERT encoder layer, in raw aten calls and in `nn` modules.

The two forms share their weights and input, and no line of their computation:

    opdiff record -o modules.h5 examples/bert_aten.py --form modules --mask strided
    opdiff record -o aten.h5 examples/bert_aten.py --form aten --mask strided
    opdiff compare modules.h5 aten.h5
"""

import argparse
import math
from dataclasses import dataclass, fields

import torch
from torch import Tensor, nn

aten, prims = torch.ops.aten, torch.ops.prims

MASKED = -10_000.0
EPS = 1e-12

# Whether query i may attend to key j, given a window of w positions.
MASKS = {
    "lower-triangle": lambda i, j, w: j <= i,
    "strided": lambda i, j, w: (j <= i) & ((i - j < w) | ((i - j) % w == 0)),
    "fixed": lambda i, j, w: (j <= i) & ((i // w == j // w) | (j % w == w - 1)),
    "sliding-window": lambda i, j, w: (i - j).abs() <= w,
    "dilated-sliding": lambda i, j, w: ((i - j).abs() <= 2 * w) & ((i - j) % 2 == 0),
    "global-sliding": lambda i, j, w: ((i - j).abs() <= w) | (i < 2) | (j < 2),
}


@dataclass(frozen=True)
class Size:
    batch: int = 2
    length: int = 64
    hidden: int = 128
    heads: int = 4
    intermediate: int = 512
    window: int = 8


class ModulesLayer(nn.Module):
    """The layer as one would write it."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.heads = size.heads
        self.query = nn.Linear(size.hidden, size.hidden)
        self.key = nn.Linear(size.hidden, size.hidden)
        self.value = nn.Linear(size.hidden, size.hidden)
        self.softmax = nn.Softmax(dim=-1)
        self.merge = nn.Linear(size.hidden, size.hidden)
        self.attention_norm = nn.LayerNorm(size.hidden, eps=EPS)
        self.up = nn.Linear(size.hidden, size.intermediate)
        self.gelu = nn.GELU()
        self.down = nn.Linear(size.intermediate, size.hidden)
        self.output_norm = nn.LayerNorm(size.hidden, eps=EPS)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        q = self.query(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        k = self.key(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        v = self.value(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        scores = q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])
        weights = self.softmax(scores + (1.0 - mask) * MASKED)
        context = (weights @ v).transpose(1, 2).flatten(2)
        x = self.attention_norm(self.merge(context) + x)
        return self.output_norm(self.down(self.gelu(self.up(x))) + x)


class AtenLayer(nn.Module):
    """The layer as a compiler sees it. The module only holds the weights."""

    def __init__(self, weights: dict[str, Tensor], heads: int) -> None:
        super().__init__()
        self.heads = heads
        for name, weight in weights.items():
            self.register_parameter(name.replace(".", "_"), nn.Parameter(weight))

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        q = split_heads(linear(x, self.query_weight, self.query_bias), self.heads)
        k = split_heads(linear(x, self.key_weight, self.key_bias), self.heads)
        v = split_heads(linear(x, self.value_weight, self.value_bias), self.heads)
        scores = aten.div(matmul(q, aten.permute(k, [0, 1, 3, 2])), math.sqrt(q.shape[-1]))
        weights = softmax(aten.add(scores, aten.mul(aten.rsub(mask, 1.0), MASKED)))
        context = aten.reshape(aten.permute(matmul(weights, v), [0, 2, 1, 3]), x.shape)
        x = aten.add(linear(context, self.merge_weight, self.merge_bias), x)
        x = layer_norm(x, self.attention_norm_weight, self.attention_norm_bias)
        hidden = gelu(linear(x, self.up_weight, self.up_bias))
        x = aten.add(linear(hidden, self.down_weight, self.down_bias), x)
        return layer_norm(x, self.output_norm_weight, self.output_norm_bias)


class Convert(torch.autograd.Function):
    """`prims.convert_element_type`, which has no derivative of its own."""

    @staticmethod
    def forward(ctx, x: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.dtype = x.dtype
        return prims.convert_element_type(x, dtype)

    @staticmethod
    def backward(ctx, gradient: Tensor) -> tuple[Tensor, None]:
        return prims.convert_element_type(gradient, ctx.dtype), None


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    rows = aten.view(x, [-1, x.shape[-1]])
    return aten.view(aten.addmm(bias, rows, aten.permute(weight, [1, 0])), [*x.shape[:-1], -1])


def split_heads(x: Tensor, heads: int) -> Tensor:
    return aten.permute(aten.view(x, [*x.shape[:-1], heads, -1]), [0, 2, 1, 3])


def matmul(a: Tensor, b: Tensor) -> Tensor:
    product = aten.bmm(aten.reshape(a, [-1, *a.shape[2:]]), aten.reshape(b, [-1, *b.shape[2:]]))
    return aten.view(product, [*a.shape[:-1], -1])


def widen(x: Tensor) -> Tensor:
    return Convert.apply(x, torch.promote_types(x.dtype, torch.float32))


def softmax(x: Tensor) -> Tensor:
    wide = widen(x)
    powers = aten.exp(aten.sub(wide, aten.amax(wide, [-1], True)))
    return Convert.apply(aten.div(powers, aten.sum(powers, [-1], True)), x.dtype)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    wide = widen(x)
    variance, mean = aten.var_mean(wide, [-1], correction=0, keepdim=True)
    normal = aten.mul(aten.sub(wide, mean), aten.rsqrt(aten.add(variance, EPS)))
    return Convert.apply(aten.add(aten.mul(normal, weight), bias), x.dtype)


def gelu(x: Tensor) -> Tensor:
    wide = widen(x)
    gate = aten.add(aten.erf(aten.mul(wide, math.sqrt(0.5))), 1.0)
    return Convert.apply(aten.mul(aten.mul(wide, 0.5), gate), x.dtype)


def make_mask(name: str, size: Size) -> Tensor:
    """A (length, length) mask: true where the row's query may attend to the column's key."""
    positions = torch.arange(size.length)
    return MASKS[name](positions[:, None], positions[None, :], size.window)


def build(
    form: str = "aten",
    mask: str = "lower-triangle",
    size: Size | None = None,
    *,
    dtype: torch.dtype = torch.float16,
    device: str = "cpu",
) -> tuple[nn.Module, tuple[Tensor, Tensor]]:
    """The layer in one form and its arguments: `layer, args = build("aten"); layer(*args)`."""
    size = size or Size()
    # Drawn on the CPU, so that every form and device starts from the same numbers.
    with torch.device("cpu"):
        torch.manual_seed(0)
        modules = ModulesLayer(size)
        for name, weight in modules.named_parameters():
            centre = 1.0 if name.endswith("norm.weight") else 0.0
            nn.init.uniform_(weight, centre - 0.1, centre + 0.1)
        x = torch.empty(size.batch, size.length, size.hidden).uniform_(-1.0, 1.0)
        allowed = make_mask(mask, size)
    layer = {"modules": modules, "aten": AtenLayer(modules.state_dict(), size.heads)}[form]
    return layer.to(device, dtype), (x.to(device, dtype), allowed.to(device, dtype))


def main() -> None:
    parser = argparse.ArgumentParser(description="One float16 BERT encoder layer.")
    parser.add_argument("--form", choices=["aten", "modules"], default="aten")
    parser.add_argument("--mask", choices=list(MASKS), default="lower-triangle")
    parser.add_argument("--backward", action="store_true", help="also run the backward pass")
    parser.add_argument("--device", default="cpu", help="a torch device (default: cpu)")
    for field in fields(Size):
        parser.add_argument(
            f"--{field.name}", type=int, default=field.default, help="default: %(default)s"
        )
    options = parser.parse_args()
    size = Size(**{field.name: getattr(options, field.name) for field in fields(Size)})
    if size.hidden % size.heads:
        parser.error("--hidden must be a multiple of --heads")

    layer, args = build(options.form, options.mask, size, device=options.device)
    with torch.set_grad_enabled(options.backward):
        output = layer(*args)
    # The plain sum of a layer norm's output has almost no gradient, so weigh it by the input.
    loss = (output.float() * args[0]).sum() / size.batch / size.length
    if options.backward:
        loss.backward()
    print(f"loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
