"""Two traces alone: the first wrong buffer, and no alarm for rounding."""

import pytest
import torch
from compiled_support import against_eager, aten, editing, fused, scale_after, scaling
from compiler_faults import in_a_lowering
from support import assert_match, blamed, line_of, trace_of
from torch import nn
from torch._inductor import config
from torch.nn import functional

import opdiff

pytestmark = pytest.mark.filterwarnings("ignore")


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        h = self.up(x) - 0.1
        h = torch.tanh(h)
        return x + self.down(h)


def layers(dtype=torch.float32, count=3):
    def program(compile):
        model = nn.Sequential(*(Layer() for _ in range(count))).to(dtype)
        output = compile(model)(torch.randn(16, 32, dtype=dtype))
        (output * torch.randn_like(output)).sum().backward()

    return program


def test_inductor_hooks_still_find_a_planted_bug():
    """The self-test. If it fails on a new torch, see `_capture/compiled/inductor.py`."""
    with in_a_lowering(aten.tanh.default, 1.001):
        report = against_eager(layers(count=1), "inductor")
    assert blamed(report) == ("aten.tanh", "compiler")
    details = report.culprit.details
    assert details["buffer"], "no buffer was tapped: torch has moved Inductor's scheduler hooks"
    assert "tanh" in details["kernel"], "torch has changed how the wrapper launches kernels"
    assert "1.001" in details["kernel_source"], "torch has changed how kernels are defined"
    assert fused(report.culprit)[-2:] == ["aten.sub", "aten.tanh"]
    assert report.culprit.source.line == line_of(Layer, "tanh"), "FX nodes have lost their stacks"
    assert report.culprit.module == "0", "FX nodes have lost their modules"


@pytest.mark.parametrize(
    ("dtype", "factor"),
    [
        (torch.float64, 1 + 1e-12),
        (torch.float32, 1.0001),
        (torch.bfloat16, 1.04),
        (torch.float16, 1.005),
    ],
)
@pytest.mark.parametrize("op", [aten.tanh, aten.tanh_backward], ids=str)
def test_a_small_fault_is_named_though_the_residual_dilutes_it(op, dtype, factor):
    report = against_eager(layers(dtype), scaling(op.default, factor))
    assert blamed(report) == (str(op), "compiler")
    assert report.culprit.source.line == line_of(Layer, "tanh")
    assert report.culprit.module == ("0" if op is aten.tanh else "2")
    assert len(report.findings) == 1


def test_one_trace_is_enough_and_the_wrong_side_is_named():
    def on(backend):
        return trace_of(layers(), lambda model: torch.compile(model, backend=backend))

    wrong, right = on(scaling(aten.tanh.default, 1.01)), on("aot_eager")
    assert blamed(opdiff.check(wrong)) == ("aten.tanh", "compiler")
    assert_match(opdiff.check(right))
    assert opdiff.compare(wrong, right).culprit.side == "reference"
    assert opdiff.compare(wrong, wrong).verdict == "diverged"


def test_a_given_tolerance_applies_inside_the_graph():
    backend = scaling(aten.tanh.default, 1.001)
    strict = against_eager(layers(), backend, tolerance={"rtol": 1e-5, "atol": 1e-5})
    assert blamed(strict) == ("aten.tanh", "tolerance")
    assert_match(against_eager(layers(), backend, tolerance={"rtol": 0.1, "atol": 0.1}))


def test_a_scale_that_is_moved_past_several_ops_is_no_fault():
    def hoist(graph):
        for node in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
        scale_after(graph, graph.find_nodes(op="call_function", target=aten.sin.default)[0], 3.0)

    def function(x, w):
        h = x.sin()
        h = h @ w
        h = h @ w
        return (h * 3.0).cos()

    def program(compile):
        compile(function)(torch.randn(8, 8), torch.randn(8, 8) / 4)

    assert_match(against_eager(program, editing(hoist)))


def opaque(factor):
    """Like a backend that hands the whole graph to another runtime."""

    def backend(module, _examples):
        return lambda *inputs: [torch.from_numpy((o * factor).numpy()) for o in run(module, inputs)]

    def run(module, inputs):
        with torch._C._DisableTorchDispatch():
            return module(*inputs)

    return backend


@pytest.mark.parametrize("factor", [1.0, 1.01])
def test_a_backend_that_cannot_be_tapped_is_judged_at_its_ends(factor):
    report = against_eager(lambda c: c(lambda x: x.sin().exp())(torch.randn(9)), opaque(factor))
    assert "inputs and outputs only" in " ".join(str(report).split())
    if factor == 1:
        assert_match(report)
    else:
        assert blamed(report) == ("aten.exp", "compiler")
        assert fused(report.culprit) == ["aten.sin", "aten.exp"]


@pytest.mark.slow
def test_cpp_wrapper_is_judged_at_its_ends():
    with in_a_lowering(aten.tanh.default, 1.01):
        report = against_eager(layers(count=1), "inductor", options={"cpp_wrapper": True})
    assert report.culprit.cause == "compiler"
    assert "aten.tanh" in fused(report.culprit)
    assert "inputs and outputs only" in " ".join(str(report).split())


def dropout(compile):
    compile(lambda x: functional.dropout(x.sin(), 0.5) + 1)(torch.randn(64))


def test_inductors_own_random_numbers_are_explained():
    report = against_eager(dropout, "inductor")
    assert report.culprit.cause == "random"
    assert report.culprit.source.line == line_of(dropout, "functional")
    with config.patch(fallback_random=True):
        assert_match(against_eager(dropout, "inductor"))


def test_a_fault_beside_dropout_is_still_found():
    assert blamed(against_eager(dropout, scaling(aten.sin.default, 1.01))) == (
        "aten.sin",
        "compiler",
    )


def test_float32_between_fused_steps_is_a_match_unless_eager_is_ruined():
    def shifted(by):
        x = torch.randn(64, dtype=torch.bfloat16)
        return against_eager(lambda compile: compile(lambda a: (a + by) - by)(x), "inductor")

    assert_match(report := shifted(16))
    assert "closer to the truth" in " ".join(str(report).split())
    culprit = shifted(256).culprit
    assert (culprit.op, culprit.cause, culprit.side) == ("aten.add", "precision", "reference")


def without_casts(graph):
    for node in graph.find_nodes(op="call_function", target=aten._to_copy.default):
        node.kwargs = {**node.kwargs, "dtype": torch.float32}


def test_a_removed_cast_is_the_culprit():
    def quantised(x):
        h = x.sin()
        h = h.half().float()
        return h.exp()

    report = against_eager(lambda c: c(quantised)(torch.randn(256)), editing(without_casts))
    assert blamed(report) == ("aten._to_copy", "compiler")
    assert report.culprit.source.line == line_of(quantised, "half")
    assert "emulate_precision_casts" in str(report)


def test_a_removed_cast_that_moves_a_16_bit_model_by_its_own_rounding_is_none():
    def norm(x, weight):
        h = x.float()
        return weight * (h * h.square().mean(-1, keepdim=True).rsqrt()).to(x.dtype)

    def program(compile):
        compile(norm)(torch.randn(8, 64, dtype=torch.bfloat16), torch.randn(64))

    assert_match(against_eager(program, editing(without_casts)))


def swapping(old, new):
    def edit(graph):
        for node in graph.find_nodes(op="call_function", target=old):
            node.target = new

    return editing(edit)


@pytest.mark.parametrize(("stable", "verdict"), [(False, "match"), (True, "diverged")])
def test_another_order_of_a_tie_is_a_fault_only_where_torch_promises_one(stable, verdict):
    def from_the_end(x, **_):
        values, order = x.flip(0).sort(stable=True)
        return values, len(x) - 1 - order

    def program(compile):
        compile(lambda x: x.round().sort(stable=stable))(torch.tensor([0.1, 1.9, 2.2, -1.0]))

    assert against_eager(program, swapping(aten.sort.stable, from_the_end)).verdict == verdict


def test_a_wrong_index_is_a_fault():
    backend = swapping(aten.argmax.default, aten.argmin.default)
    report = against_eager(lambda c: c(lambda x: x.sin().argmax())(torch.randn(9)), backend)
    assert blamed(report) == ("aten.argmax", "compiler")


@pytest.mark.parametrize(("dtype", "mask"), [(torch.float32, -1e9), (torch.bfloat16, -1e4)])
def test_a_finite_mask_hides_no_fault(dtype, mask):
    def attention(scores):
        hidden = torch.ones(16, 16, dtype=torch.bool).triu(1)
        return (scores / 2).masked_fill(hidden, mask).softmax(-1)

    def program(compile):
        compile(attention)(torch.randn(16, 16, dtype=dtype))

    assert blamed(against_eager(program, scaling(aten.div.Tensor, 1.2))) == ("aten.div", "compiler")


def test_a_lost_gradient_is_a_fault():
    def lose_one(graph):
        if graph.find_nodes(op="call_function", target=aten.cos.default):
            graph.output_node().args = ((None, *graph.output_node().args[0][1:]),)

    def program(compile):
        a, b = (torch.randn(4, requires_grad=True) for _ in range(2))
        compile(lambda a, b: a.sin() + b.exp())(a, b).sum().backward()

    culprit = against_eager(program, editing(lose_one)).culprit
    assert (culprit.cause, culprit.phase) == ("compiler", "backward")


class Heads(nn.ModuleList):
    def forward(self, x):
        return [head(x) for head in self]


def test_weight_decay_of_a_parameter_that_only_compiled_code_gives_a_gradient():
    def program(compile):
        heads = Heads(nn.Linear(4, 4) for _ in range(2))
        optimizer = torch.optim.AdamW(heads.parameters())
        compile(heads)(torch.randn(2, 4))[0].sum().backward()
        optimizer.step()

    culprit = against_eager(program).culprit
    assert (culprit.cause, culprit.op) == ("compiler", "aten.addmm")
    assert "gradient of zeros" in culprit.message


def test_a_write_that_compiled_code_loses_is_named():
    def function(state, x):
        state.add_(x)
        return x.sin()

    def program(compile):
        compile(function)(torch.randn(4), torch.randn(4))

    report = against_eager(program, swapping(aten.add.Tensor, aten.sub.Tensor))
    assert blamed(report) == ("aten.add_", "compiler")


def test_uninitialised_outputs_are_skipped_and_said_to_be():
    def program(compile):
        compile(lambda x: (x.sin(), torch.empty_like(x)))(torch.randn(64))

    report = against_eager(program)
    assert_match(report)
    assert report.coverage.skipped["output of a compiled graph: uninitialised"] == 1


def test_an_eager_difference_between_graphs_keeps_its_own_cause():
    def program(compile, eps):
        h = compile(torch.sin)(torch.randn(4, 8))
        compile(torch.cos)(functional.layer_norm(h, [8], eps=eps))

    compiled = trace_of(program, lambda f: torch.compile(f, backend="aot_eager"), 0.1)
    report = opdiff.compare(trace_of(program, lambda f: f, 1e-5), compiled)
    assert blamed(report) == ("aten.native_layer_norm", "argument")


@pytest.mark.parametrize("writes", [False, True])
def test_a_result_that_aliases_an_input_is_a_fault_once_it_is_written_to(writes):
    def skip_the_product(graph):
        (node,) = graph.find_nodes(op="call_function", target=aten.mul.Tensor)
        node.replace_all_uses_with(node.args[0])

    def program(compile):
        x = torch.randn(8).sin()
        y = compile(lambda x: x * 1)(x)
        return (y.add_(2) if writes else y) * x

    report = against_eager(program, editing(skip_the_product))
    if writes:
        assert blamed(report) == ("aten.mul", "compiler")
        assert report.culprit.source.line == line_of(program, "x * 1")
    else:
        assert_match(report)


@pytest.mark.parametrize("mode", ["tf32", "ieee"])
def test_a_kernel_that_uses_tf32_is_a_fault_only_while_that_is_off(mode):
    def in_tf32(left, right):
        short = ((x.view(torch.int32) + 0x1000 & ~0x1FFF).view(x.dtype) for x in (left, right))
        return torch.mm(*short)

    def program(compile):
        compile(lambda a, b: (a @ b).tanh())(torch.randn(16, 32), torch.randn(32, 8))

    matmul = torch.backends.mkldnn.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, mode
    try:
        report = against_eager(program, swapping(aten.mm.default, in_tf32))
    finally:
        matmul.fp32_precision = before
    assert report.verdict == ("match" if mode == "tf32" else "diverged")


@pytest.mark.parametrize("is_chain", [True, False])
def test_each_independent_fault_in_one_call_is_a_finding(is_chain):
    def edit(graph):
        for op in (aten.tanh.default, aten.sin.default):
            for node in graph.find_nodes(op="call_function", target=op):
                scale_after(graph, node, 1.01)

    def model(x):
        h = (x @ x).tanh()
        g = (h @ x).exp()
        return g, (g if is_chain else x).sin().cumsum(0)

    report = against_eager(lambda compile: compile(model)(torch.randn(8, 8) / 2), editing(edit))
    found = [(finding.op, finding.cause) for finding in report.findings]
    assert found == [("aten.tanh", "compiler"), ("aten.sin", "compiler")]
