"""What torch's CPU kernels take on trust. A call that breaks it may read or write anywhere.

`tools/fuzz_kernels.py` finds such kernels.
"""

import functools
import math
import re
from collections.abc import Callable

from opdiff._trace import Op, Value
from opdiff._trace.arguments import Slot

_HIGHEST_DEGREE = 10_000
_PER_CHANNEL = ("weight", "bias", "running_mean", "running_var")
_SAVED = ("save_mean", "save_invstd", "save_var")  # empty outside training


def _shape(op: Op, argument: str) -> tuple[int, ...]:
    return op.values_of(argument)[0].shape


def _is_within(value: Value, low: float, high: float, ignored: int | None = None) -> bool:
    numbers = value.peek()
    numbers = numbers if ignored is None else numbers[numbers != ignored]
    return not numbers.numel() or low <= numbers.min().item() <= numbers.max().item() < high


def _planes(op: Op) -> bool:
    """The backward of a pool or a pad has a plane of gradients for each of its input's."""
    dims = int(re.findall(r"(\d)d", op.name)[0])
    gradient, source = _shape(op, "grad_output"), _shape(op, "self")
    if gradient[:-dims] != source[:-dims] or (0 in source and 0 not in gradient):
        return False
    if "_pad" in op.name:
        return len(op.arguments["padding"]) == 2 * dims
    lowest = 0 if "adaptive" in op.name else -1  # for a window that holds only padding
    return all(
        indices.shape == gradient and _is_within(indices, lowest, math.prod(source[-dims:]))
        for indices in op.values_of("indices")
    )


def _attention(op: Op) -> bool:
    query, key, value = (_shape(op, name) for name in ("query", "key", "value"))
    results = (v.shape for name in ("out", "grad_out") for v in op.values_of(name))
    is_paired = len(query) == len(key) == len(value) and key[-2] == value[-2]
    return is_paired and 0 not in query + key + value and all(r[:-1] == query[:-1] for r in results)


def _cpu_attention(op: Op) -> bool:
    """Unlike the others, it neither broadcasts nor pads."""
    query, key = _shape(op, "query"), _shape(op, "key")
    shapes = {"value": key, "out": query, "grad_out": query, "logsumexp": query[:-1]}
    are_alike = all(v.shape == shape for name, shape in shapes.items() for v in op.values_of(name))
    return _attention(op) and are_alike and query[0] == key[0] and query[1] % key[1] == 0


def _classes(op: Op) -> bool:
    scores, (target,) = _shape(op, "self"), op.values_of("target")
    classes = scores[:2][-1]
    is_per_row = len(scores) == 1 or target.shape == (scores[0], *scores[2:])
    return is_per_row and _is_within(target, 0, classes, op.arguments["ignore_index"])


def _degree(op: Op) -> bool:
    """The kernel loops up to it."""
    degree = op.arguments.get("n", op.arguments.get("p"))
    if isinstance(degree, Slot):
        return _is_within(op.input_values[degree.position], -math.inf, _HIGHEST_DEGREE)
    return bool(degree < _HIGHEST_DEGREE)


def _normalisation(op: Op) -> bool:
    if not op.values_of("input"):
        return True
    shape, arguments = _shape(op, "input"), op.arguments
    lengths = {"grad_out": math.prod(shape)}
    if "batch_norm" in op.name:
        trains = all(arguments.get(flag, True) for flag in ("training", "train", "update"))
        if not (trains or (op.values_of("running_mean") and op.values_of("running_var"))):
            return False
        lengths |= dict.fromkeys(_PER_CHANNEL + _SAVED * trains, shape[1])
    elif op.name == "aten.native_layer_norm_backward":
        rows = math.prod(shape[: len(shape) - len(arguments["normalized_shape"])])
        lengths |= dict.fromkeys(("mean", "rstd"), rows)
    return all(v.numel == count for name, count in lengths.items() for v in op.values_of(name))


def _sampling(op: Op) -> bool:
    return _shape(op, "grad_output") == _shape(op, "input")[:2] + _shape(op, "grid")[1:-1]


def _pairwise(op: Op) -> bool:
    rows = _shape(op, "self")[0]
    return rows > 0 and _shape(op, "grad") == _shape(op, "pdist") == (math.comb(rows, 2),)


def _bags(op: Op) -> bool:
    """Indices need a bag to go to, and the kernel takes no notice of their strides."""
    lists = *op.values_of("indices"), *op.values_of("offsets")
    return all(value.layout.is_row_major for value in lists) and (
        0 in _shape(op, "indices") or _shape(op, "offsets")[0] > op.arguments["include_last_offset"]
    )


def _margins(op: Op) -> bool:
    rows = 1 if op.arguments["reduction"] else math.prod(_shape(op, "self")[:-1])
    return math.prod(_shape(op, "grad_output")) == rows


def _trilinear(op: Op) -> bool:
    """Its operands and its result agree along each dimension that they have."""
    sizes: dict[int, int] = {}
    for number in "123":
        shape, added = _shape(op, f"i{number}"), op.arguments[f"expand{number}"]
        rank = len(shape) + len(added)
        dims = sorted(set(range(rank)) - {dim % rank for dim in added})
        if any(sizes.setdefault(dim, n) != n for dim, n in zip(dims, shape, strict=True)):
            return False
    kept = sorted(set(range(rank)) - {dim % rank for dim in op.arguments["sumdim"]})
    return op.output_values[0].numel == math.prod(sizes.get(dim, 1) for dim in kept)


def _members(op: Op) -> bool:
    """A fused optimizer has a gradient and each of its moments for every weight."""
    names = (name for name, item in op.arguments.items() if isinstance(item, list) and item)
    lists = {tuple(v.shape for v in op.values_of(name)) for name in names if name != "state_steps"}
    return len(lists) <= 1


# By a pattern of the op's name. The first that fits applies.
_CONTRACTS: dict[str, Callable[[Op], bool]] = {
    r"(pool|_pad)\dd.*_backward": _planes,
    r"flash_attention_for_cpu": _cpu_attention,
    r"aten\._scaled_dot_product": _attention,
    r"nll_loss(2d)?_backward": _classes,
    r"polynomial|polygamma|mvlgamma": _degree,
    r"_norm": _normalisation,
    r"grid_sampler_\dd_backward": _sampling,
    r"_pdist_backward": _pairwise,
    r"_trilinear$": _trilinear,
    r"_fused_(sgd|ada)": _members,
    r"softmax_backward_data": lambda op: _shape(op, "grad_output") == _shape(op, "output"),
    r"aten\._fft_": lambda op: all(0 <= d < len(_shape(op, "self")) for d in op.arguments["dim"]),
    r"_embedding_bag(_forward_only)?$": _bags,
    r"multi(label)?_margin_loss_backward": _margins,
    r"aten\._ctc_loss$": lambda op: _is_within(
        op.values_of("targets")[0], 0, _shape(op, "log_probs")[-1]
    ),
}


@functools.lru_cache(4096)
def _contract_of(name: str) -> Callable[[Op], bool] | None:
    return next((holds for pattern, holds in _CONTRACTS.items() if re.search(pattern, name)), None)


def keeps_its_contract(op: Op) -> bool:
    """May raise if the arguments are malformed."""
    holds = _contract_of(op.name)
    return holds is None or holds(op)
