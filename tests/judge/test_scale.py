"""The short cuts that make comparing fast and small give the answers of the long way."""

import dataclasses
import gc
import math
import random

import pytest
import torch
from faults import noisy, one_element, planted, scaled, shifted, swapped_rows
from support import assert_match, blamed, trace_of
from torch.nn import functional as F

import opdiff
from opdiff._check import rating
from opdiff._check.projecting import screen_matmul
from opdiff._check.slabs import cut_of
from opdiff._compare.driver import compare_traces
from opdiff._evidence import chunking, metrics
from opdiff._evidence.metrics import Tolerance, gap, measure
from opdiff._findings import packed
from opdiff._graph.parts import parts_of
from opdiff._graph.versions import NumberPairs
from opdiff._match import identical
from opdiff._match.align import align
from opdiff._match.pairs import Pair


def uneven(*shape):
    """With a few large rows and columns, as in a language model."""
    rows, columns = (torch.randn(size).mul(0.7).exp() for size in shape[-2:])
    columns[3] *= 30
    return torch.randn(shape) * rows[:, None] * columns


MATMULS = {
    "mm": lambda: torch.randn(200, 96) @ torch.randn(96, 203),
    "uneven": lambda: uneven(96, 200).t() @ uneven(96, 250),
    "positive": lambda: torch.rand(200, 300) @ torch.rand(200, 300).t(),
    "addmm": lambda: torch.addmm(torch.randn(190), uneven(180, 64), torch.randn(64, 190), alpha=-2),
    "baddbmm": lambda: torch.randn(5, 90, 1).baddbmm(
        torch.randn(5, 90, 8), uneven(5, 8, 80), beta=3
    ),
    "float64": lambda: torch.randn(200, 40).double() @ torch.randn(40, 200).double(),
}
BY_ROWS = {
    "broadcast": lambda: torch.randn(6, 1, 250) * torch.randn(250, 30).t(),
    "gelu": lambda: F.gelu(uneven(180, 250).bfloat16()),
    "in place": lambda: uneven(180, 250).addcmul_(uneven(180, 250), torch.randn(250)),
    "tanh_backward": lambda: torch.ops.aten.tanh_backward(
        uneven(180, 250), uneven(180, 250).tanh()
    ),
    "softmax": lambda: torch.randn(3, 60, 250).mul(4).softmax(-1),
    "layer_norm": lambda: F.layer_norm(uneven(3, 60, 250), [250], torch.randn(250)),
    "cast": lambda: uneven(180, 250).bfloat16(),
}


def embedding_gradient():
    rows = torch.randint(40, (4, 30)) * 7
    return torch.ops.aten.embedding_dense_backward(torch.randn(4, 30, 90), rows, 500, 14, True)


OTHERS = {
    "conv2d": lambda: F.conv2d(
        uneven(2, 8, 40, 33), torch.randn(70, 8, 3, 2), torch.randn(70), 2, 1
    ),
    "conv1d": lambda: F.conv1d(torch.randn(3, 12, 200), torch.randn(64, 12, 5), dilation=2),
    "bfloat16 mm": lambda: uneven(200, 96).bfloat16() @ torch.randn(96, 203).bfloat16(),
    "float16 conv": lambda: F.conv2d(
        torch.randn(2, 4, 40, 40).half(), torch.randn(16, 4, 3, 3).half()
    ),
    "attention": lambda: F.scaled_dot_product_attention(*torch.randn(3, 2, 4, 80, 64).bfloat16()),
    "embedding": embedding_gradient,
}
SCREENED = MATMULS | BY_ROWS | OTHERS


def last_op(program):
    with opdiff.open(trace_of(program)) as trace:
        op = trace[-1]
        inputs, outputs = (tuple(map(held, vs)) for vs in (op.input_values, op.output_values))
    return dataclasses.replace(op, input_values=inputs, output_values=outputs)


def held(value, spoil=None):
    memory = value.read_memory().clone()
    if spoil:
        spoil(value.window(memory))
    return dataclasses.replace(value, read_memory=lambda: memory)


def spoilt(op, spoil):
    outputs = held(op.output_values[0], spoil), *op.output_values[1:]
    return dataclasses.replace(op, output_values=outputs)


def one_row(by):
    return lambda out: out[..., 7, :].mul_(1 + by)


def smallest_blamed(op, fault):
    """The op with a fault that a whole replay only just blames."""
    low, high = -56.0, 1.0
    while high - low > 0.5:
        middle = (low + high) / 2
        is_wrong = rating.judge_part(parts_of(spoilt(op, fault(2**middle)))[0]).is_wrong
        low, high = (low, middle) if is_wrong else (middle, high)
    return spoilt(op, fault(2**high))


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 9))]
)
@pytest.mark.parametrize("name", SCREENED)
def test_screening_never_clears_what_a_replay_blames(name, seed, monkeypatch):
    monkeypatch.setattr(rating, "_SCREENED", 1 << 14)
    op = last_op(lambda: (torch.manual_seed(seed), SCREENED[name]()))
    chance = random.Random(f"{name} {seed}")
    at = chance.random()
    others = [scaled, shifted, noisy, one_row]
    for fault in (lambda by: one_element(by, at), *(others if seed else [chance.choice(others)])):
        assert rating.judge_op(smallest_blamed(op, fault)).is_wrong
    assert rating.judge_op(spoilt(op, swapped_rows())).is_wrong
    assert not rating.judge_op(op).is_wrong


@pytest.mark.parametrize("name", OTHERS)
def test_a_sound_convolution_or_16_bit_op_is_cleared_without_a_whole_replay(name):
    (part,) = parts_of(last_op(OTHERS[name]))
    assert rating._cleared(part).error == pytest.approx(rating.judge_part(part).error, rel=0.4)


@pytest.mark.parametrize("name", MATMULS)
def test_projection_clears_a_sound_matmul_and_estimates_its_error(name):
    (part,) = parts_of(last_op(MATMULS[name]))
    screened = screen_matmul(part)
    assert screened and not screened.is_wrong
    if name != "float64":  # whose replay is the very same kernel
        assert screened.error == pytest.approx(rating.judge_part(part).error, rel=0.4)


@pytest.mark.parametrize("name", [*MATMULS, *BY_ROWS])
def test_slabs_cover_each_element_once_and_agree_with_the_whole(name):
    (part,) = parts_of(last_op((MATMULS | BY_ROWS)[name]))
    whole = rating.replay(part)[0]
    pieced = torch.zeros_like(whole)
    slabs = list(cut_of(part).slabs(9000))
    for slab, origin in slabs:
        piece = rating.replay(slab)[0]
        pieced[tuple(slice(at, at + n) for at, n in zip(origin, piece.shape, strict=True))] += piece
    assert len(slabs) > 3
    assert gap(whole, pieced) < 1e-14


@pytest.mark.parametrize(("op", "name"), [("mm", "mm"), ("gelu", "gelu"), ("_softmax", "softmax")])
def test_op_too_large_to_replay_whole_is_blamed_at_the_same_element(op, name, monkeypatch):
    program = (MATMULS | BY_ROWS)[name]
    trace = trace_of(program, fault=planted(op, one_element(at=0.777)))
    whole = opdiff.check(trace).culprit
    for constant in ("_SCREENED", "_LARGEST_WHOLE", "_SLAB"):
        monkeypatch.setattr(rating, constant, 9000)
    monkeypatch.setitem(rating.obstacle.__globals__, "_MOST_ELEMENTS", 9000)
    report = opdiff.check(trace)
    assert blamed(report) == (f"aten.{op}", "kernel")
    assert report.culprit.error.worst_index == whole.error.worst_index
    assert f"element {list(whole.error.worst_index)}" in report.culprit.message
    assert report.culprit.error.elements < whole.error.elements
    assert_match(opdiff.check(trace_of(program)))


@pytest.mark.parametrize("scale", [1.0, 1e-30, 1e25])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_metrics_in_chunks_on_two_cores_equal_those_of_the_whole(dtype, scale, monkeypatch):
    torch.manual_seed(0)
    reference = (uneven(5, 40, 30) * scale).permute(2, 0, 1)
    candidate = (reference * (1 + 1e-2 * torch.randn(reference.shape))).to(dtype)
    reference[2, 1, :3] = candidate[2, 1, :3] = torch.tensor([-65504, math.nan, 0])
    with monkeypatch.context() as patch:
        patch.setattr(metrics, "_plain_tally", lambda *_: None)
        whole = measure(reference.contiguous(), candidate.contiguous(), Tolerance())
    monkeypatch.setattr(chunking, "CHUNK", 500)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    found = measure(reference, candidate, Tolerance())
    names = [field.name for field in dataclasses.fields(found)]
    if whole.max_abs_error == math.inf:  # then many are worst
        names = [name for name in names if not name.startswith("worst")]
    for name in names:
        wanted = getattr(whole, name)
        assert getattr(found, name) == (wanted and pytest.approx(wanted, rel=1e-5, abs=0)), name
    assert gap(reference, candidate) == pytest.approx(whole.relative_l2, rel=1e-5)


def stretchy(eps):
    x, cache = torch.randn(4, 4, requires_grad=True), torch.zeros(3, 4)
    y = x
    for turn in range(2):
        for _ in range(3):
            y = (y.t() @ x).tanh().double().float()
        cache[turn] = y.detach()[0]
        y = F.layer_norm(y, [4], eps=eps if turn == 1 else 1e-5) * y.sum().item()
    y.square().sum().backward()


@pytest.mark.parametrize(("eps", "tolerance"), [(1e-5, {}), (1e-2, {}), (1e-2, {"rtol": 1e-6})])
def test_settling_stretches_by_their_hashes_changes_no_report(eps, tolerance, monkeypatch):
    traces = trace_of(stretchy, 1e-5), trace_of(stretchy, eps)
    with opdiff.open(traces[0]) as left, opdiff.open(traces[1]) as right:
        are_equal = identical.equal_rows(left, right, align(left, right))
        assert identical.stretches(are_equal).sum() >= 20
    monkeypatch.setattr(packed, "_BATCH", 16)
    quick = opdiff.compare(*traces, **tolerance)
    assert quick.verdict == ("match" if eps == 1e-5 else "diverged")
    data = quick.to_dict()
    monkeypatch.setattr(packed, "_BATCH", 10**6)
    monkeypatch.setattr(identical, "_SHORTEST", math.inf)
    slow = opdiff.compare(*traces, **tolerance)
    assert data == slow.to_dict()
    assert str(quick) == str(slow)


def test_damage_is_found_where_the_hashes_agree():
    x = torch.arange(100_000.0)
    reference, candidate = (
        trace_of(lambda: [(x * n).sin() for n in range(2, 12)]) for _ in range(2)
    )
    content = bytearray(candidate.read_bytes())
    content[content.index((x * 7).sin()[-9:].numpy().tobytes())] ^= 1
    candidate.write_bytes(content)
    with pytest.raises(opdiff.TraceError, match="checksum"):
        opdiff.compare(reference, candidate)


def test_number_pairs_hold_what_a_dict_holds():
    draw = random.Random(0).randrange
    pairs, model = NumberPairs(), {}
    for turn in range(3000):
        version = draw(4), draw(-1, 700)
        assert pairs.get(version) == model.get(version)
        model[version] = turn / 7, math.inf
        pairs.set(version, model[version])


def test_differing_sketches_keep_no_op_alive():
    """An op takes kilobytes, which a run of millions cannot spare."""

    def chain(dtype):
        x = torch.linspace(-1, 1, 256, dtype=torch.float64).to(dtype)
        for _ in range(150):
            x = x.cos()

    for dtype in (torch.float64, torch.float32):
        with opdiff.record(f"{dtype}.h5", level="sketch"):
            chain(dtype)

    def alive():
        return sum(type(item) is Pair for item in gc.get_objects())

    counts, before = [], alive()
    with opdiff.open("torch.float64.h5") as left, opdiff.open("torch.float32.h5") as right:
        outcome = compare_traces(
            left,
            right,
            Tolerance(),
            lambda stage, *_: stage == "Judging results" and counts.append(alive() - before),
        )
    assert len(outcome.estimates) > 100 and not outcome.findings
    assert counts[0] < 10
