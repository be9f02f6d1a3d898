"""Recording must leave compiled code exactly as it is, and see all of it."""

import contextlib

import pytest
import torch
import torch._inductor.config
from compiled_support import against_eager
from recording_support import all_bits, recorded
from support import assert_match, line_of, needs_torch, trace_of
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import opdiff

pytestmark = pytest.mark.filterwarnings("ignore")
slow = pytest.mark.slow


class Block(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.norm, self.up, self.breaks = nn.LayerNorm(8), nn.Linear(8, 8), breaks

    def forward(self, x):
        h = self.up(self.norm(x))
        if self.breaks:
            torch._dynamo.graph_break()
        return x + functional.gelu(h)


def stack(breaks=False):
    return nn.Sequential(Block(breaks), Block(breaks))


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def training(compile):
    model = nn.Sequential(Block(), nn.BatchNorm1d(8))
    optimizer, compiled, losses = torch.optim.AdamW(model.parameters()), compile(model), []
    for _ in range(2):
        optimizer.zero_grad()
        losses.append(compiled(torch.randn(6, 8)).square().mul(torch.arange(8)).mean())
        losses[-1].backward()
        optimizer.step()
    return [*losses, *model.state_dict().values()]


def graph_breaks(compile):
    model = stack(breaks=True)
    compile(model)(torch.randn(4, 8)).square().sum().backward()
    return gradients(model)


def recompiles(compile):
    compiled = compile(lambda x: (x.softmax(-1) * x.shape[0]).sum(0))
    return [compiled(torch.randn(rows, 5)) for rows in (2, 3, 7)]


def mutation(compile):
    def shift(cache, row, other):
        cache[1:3].add_(row)
        other.mul_(2)
        return cache.sum(0), cache[0]

    cache = torch.randn(4, 3)
    return [*compile(shift)(cache, torch.randn(3), torch.randn(2)), cache]


def aliased_inputs(compile):
    base = torch.randn(6)
    return [compile(lambda a, b: a.mul_(2)[:3] + b)(base[:4], base[2:5]), base]


def tracked_mutation(compile):
    leaf = torch.randn(5, requires_grad=True)
    h = leaf * 3
    (compile(lambda h: h.mul_(0.5).sin())(h) + h).sum().backward()
    return [h, leaf.grad]


def outputs_that_are_views(compile):
    def views(x):
        h = x.exp()
        return h, h[1:], h.t(), x.t(), x.cos()

    x = torch.randn(3, 3, requires_grad=True)
    whole, rows, turned, alias, _unused = compile(views)(x)
    (whole.square().sum() + rows.sin().sum() + (turned * alias).sum()).backward()
    return [x.grad]


def unused_parameter(compile):
    a, b = (torch.randn(3, requires_grad=True) for _ in range(2))
    compile(lambda a, b: (a.sin(), b.cos()))(a, b)[0].sum().backward()
    return [a.grad]


def blocks_compiled_in_place(compile):
    model = stack()
    for block in model:
        block.forward = compile(block.forward)
    model(torch.randn(4, 8)).square().sum().backward()
    return gradients(model)


def checkpoint_inside(compile):
    block = Block()
    compiled = compile(lambda x: checkpoint(block, x, use_reentrant=False).square().sum())
    compiled(torch.randn(4, 8)).backward()
    return gradients(block)


def checkpoint_outside(compile):
    block = Block()
    checkpoint(compile(block), torch.randn(4, 8), use_reentrant=False).square().sum().backward()
    return gradients(block)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


def custom_function(compile):
    x = torch.randn(5, requires_grad=True)
    compile(lambda x: Cube.apply(x.sin()).sum())(x).backward()
    return [x.grad]


def branch(compile):
    compiled = compile(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,)) + 1)
    return [compiled(torch.ones(3))]


def autocast_and_no_grad(compile):
    def mixed(model, x):
        with torch.no_grad():
            scale = x.abs().mean()
        with torch.autocast("cpu", torch.bfloat16):
            return (model(x) * scale).float().square().sum()

    model = Block()
    compile(mixed)(model, torch.randn(4, 8)).backward()
    return gradients(model)


def inference_mode(compile):
    model = stack()
    with torch.inference_mode():
        return [compile(model)(torch.randn(4, 8))]


def compiled_optimizer(compile):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    step = compile(lambda: optimizer.step())
    for _ in range(2):
        model(torch.randn(3, 4)).square().sum().backward()
        step()
    return list(model.parameters())


def train_step(compile):
    def step(model, x):
        model(x).square().sum().backward()

    model = Block()
    compile(step)(model, torch.randn(4, 8))
    return gradients(model)


def dropout_in_a_checkpoint(compile):
    def function(x):
        return checkpoint(lambda x: functional.dropout(x.sin()).tanh(), x, use_reentrant=False)

    x = torch.randn(32, requires_grad=True)
    with torch._inductor.config.patch(fallback_random=True):
        compile(function)(x).sum().backward()
    return [x.grad]


def backward_twice(compile):
    x = torch.randn(4, requires_grad=True)
    y = compile(lambda x: x.sin().sum())(x)
    y.backward(retain_graph=True)
    y.backward()
    return [x.grad]


PROGRAMS = [
    training,
    graph_breaks,
    recompiles,
    mutation,
    aliased_inputs,
    tracked_mutation,
    outputs_that_are_views,
    unused_parameter,
    blocks_compiled_in_place,
    checkpoint_inside,
    checkpoint_outside,
    custom_function,
    branch,
    autocast_and_no_grad,
    inference_mode,
    compiled_optimizer,
    train_step,
    dropout_in_a_checkpoint,
    backward_twice,
]
QUICK = {("inductor", backward_twice), ("inductor", mutation), ("eager", training)}


@pytest.mark.parametrize(
    ("backend", "program"),
    [
        pytest.param(
            backend,
            program,
            marks=() if backend == "aot_eager" or (backend, program) in QUICK else slow,
        )
        for backend in ("aot_eager", "inductor", "eager")
        for program in PROGRAMS
        if (backend, program) != ("eager", dropout_in_a_checkpoint)  # which torch refuses
    ],
)
def test_results_are_bit_identical_and_match_eager(backend, program):
    def compile(function):
        return torch.compile(function, backend=backend)

    torch.manual_seed(0)
    plain = all_bits(program(compile)), torch.get_rng_state()  # which also warms every cache
    torch.compiler.reset()
    torch.manual_seed(0)
    with recorded() as run:
        results = program(compile)
    assert all_bits(results) == plain[0]
    assert torch.get_rng_state().equal(plain[1])
    assert {"opdiff.graph_outputs", "opdiff.buffer"} <= set(run.names)
    assert_match(opdiff.compare(trace_of(program, lambda function: function), run.path))


class Counting:
    def __init__(self):
        self.compiles = self.runs = 0

    def __call__(self, graph, inputs):
        self.compiles += 1

        def run(*arguments):
            self.runs += 1
            return graph(*arguments)

        return run


@needs_torch("2.9", "each recording compiles again")
def test_a_warm_function_is_seen_and_is_still_warm_afterwards():
    backend, x = Counting(), torch.randn(2, 8)
    compiled = torch.compile(Block(), backend=backend, fullgraph=True)
    compiled(x)
    for _ in range(10):  # more than Dynamo would recompile
        with recorded() as run:
            compiled(x)
        assert len(run.named("opdiff.graph_outputs")) == 1
    compiled(x)
    assert (backend.compiles, backend.runs) == (2, 12)


@pytest.mark.parametrize("how", ["whole", "in place", "each block", "with breaks"])
def test_ops_in_a_graph_have_the_module_and_line_of_eager(how):
    def places(model):
        with recorded() as run:
            model(torch.randn(2, 8)).sum().backward()
        ops = (op for op in run if op.name.startswith(("aten.gelu", "aten.addmm")))
        labels = {result.name for result in run.trace.results}
        return sorted((op.name, op.root, op.module, str(op.source)) for op in ops), labels

    model = stack(breaks=how == "with breaks")
    eager = places(model)
    model.zero_grad()
    for part in {"in place": [model], "each block": list(model)}.get(how, ()):
        part.compile(backend="aot_eager")
    is_wrapped = how in ("whole", "with breaks")
    compiled = places(torch.compile(model, backend="aot_eager") if is_wrapped else model)
    assert compiled[0] == eager[0]
    assert "gradient of 1.up.weight" in compiled[1]
    assert any(place[3].endswith(f":{line_of(Block, 'gelu')}") for place in compiled[0])


@needs_torch("2.10", "an op cannot declare an effect")
def test_a_graph_with_an_effect_runs_once_and_is_no_match():
    calls = []

    @torch.library.custom_op("opdiff_test::log", mutates_args=())
    def log(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x.clone()

    log.register_fake(torch.empty_like)
    log.register_effect(torch.library.EffectType.ORDERED)
    report = against_eager(lambda compile: compile(lambda x: log(x).sin())(torch.randn(3)).cos())
    assert len(calls) == 2  # once on each side
    assert report.verdict == "inconclusive"
    assert "could not be looked into" in " ".join(str(report).split())


def test_compiled_code_that_runs_no_graph_is_no_match():
    def program(compile):
        compile(lambda: None)()
        torch.ones(2).sin()

    report = against_eager(program)
    assert report.verdict == "inconclusive"
    assert "no compiled graph ran" in str(report)


def test_cached_graphs_that_cannot_be_seen_are_no_match():
    compiled, x = torch.compile(lambda x: x.sin(), backend="aot_eager"), torch.ones(2)
    compiled(x)
    with torch.compiler.set_stance("eager_on_recompile"):
        trace = trace_of(compiled, x)
    assert opdiff.compare(trace_of(torch.sin, x), trace).verdict == "inconclusive"


def test_an_error_in_compiled_code_is_the_programs_own():
    compiled = torch.compile(lambda x, at: x[at] + 1, backend="aot_eager")
    with recorded() as run:
        with pytest.raises(IndexError):
            compiled(torch.ones(2), torch.tensor([5]))
        with contextlib.suppress(IndexError):
            compiled(torch.ones(2), torch.tensor([1])).neg()
    assert run.names[-2:] == ["opdiff.graph_outputs", "aten.neg"]
