import copy

import pytest
import torch
from support import assert_match, blamed
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.infra.pass_base import PassResult
from torch.nn import functional

import opdiff
from opdiff import verify_pass


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.out = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x, k, v):
        scores = self.query(x) @ k.transpose(-2, -1) * 0.125
        mixed = functional.dropout(scores.softmax(-1), 0.1) @ v
        return {"out": self.out(mixed).tanh(), "extras": [x.sum(), (k.mean(),)]}


def fusing(**changes):
    def fuse_attention(module):
        def pattern(q, k, v):
            return functional.dropout((q @ k.transpose(-2, -1) * 0.125).softmax(-1), 0.1) @ v

        def replacement(q, k, v):
            options = {"dropout_p": 0.1, "scale": 0.125} | changes
            return functional.scaled_dot_product_attention(q, k, v, **options)

        assert fx.replace_pattern(module, pattern, replacement)

    return fuse_attention


@pytest.fixture
def attention():
    return fx.symbolic_trace(Attention()), tuple(torch.randn(3, 2, 4, 12, 16))


@pytest.mark.parametrize("tolerance", [{}, {"rtol": 1e-3, "atol": 1e-3}], ids=str)
def test_a_correct_fusion_with_dropout_passes(attention, tolerance):
    module, args = attention
    code, state = module.code, torch.get_rng_state()
    assert_match(verify_pass(module, fusing(), args, **tolerance))
    assert module.code == code
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("tolerance", [{}, {"rtol": 1e-3, "atol": 1e-3}], ids=str)
@pytest.mark.parametrize(
    "changes", [{"scale": None}, {"dropout_p": 0.0}, {"is_causal": True}], ids=str
)
def test_a_wrong_fusion_is_named_with_its_replacement(attention, changes, tolerance):
    report = verify_pass(attention[0], fusing(**changes), attention[1], **tolerance)
    assert blamed(report) == ("aten.bmm", "compiler")
    details = report.to_dict()["culprit"]["details"]
    assert (details["node"], details["result"]) == ("matmul_1", "output['out']")
    assert "scaled_dot_product_attention" in details["replaced_by"][-1]
    assert "scaled_dot_product_attention" in str(report)


def chain(x):
    return (x.sin() * 2).relu().exp() + 1


def retarget(graph):
    graph.find_nodes(op="call_method", target="relu")[0].target = "abs"


def on_a_graph(graph):
    retarget(graph)


def on_an_annotated_graph(graph: fx.Graph):
    retarget(graph)
    return True


def on_a_module(module):
    retarget(module.graph)


def returning_a_module(module):
    retarget((module := copy.deepcopy(module)).graph)
    return module


def returning_a_graph(graph):
    retarget(graph := copy.deepcopy(graph))
    return graph


def returning_a_result(module):
    return PassResult(returning_a_module(module), True)


@pytest.mark.parametrize(
    "fx_pass",
    [
        on_a_graph,
        on_an_annotated_graph,
        on_a_module,
        returning_a_module,
        returning_a_graph,
        returning_a_result,
    ],
)
def test_every_form_of_pass_is_taken(fx_pass):
    module = fx.symbolic_trace(chain)
    report = verify_pass(module, fx_pass, torch.randn(9))
    assert blamed(report) == ("aten.relu", "compiler")
    assert report.culprit.details["replaced_by"] == ["relu = abs(mul)"]
    assert "abs" not in str(module.graph)


def test_a_changed_argument_and_a_dropped_node_are_named():
    def other_factor(graph):
        node = graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor)[0]
        node.update_arg(1, 2.001)

    def drop(graph):
        node = graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default)[0]
        node.replace_all_uses_with(node.args[0])
        graph.erase_node(node)

    module, args = make_fx(chain)(torch.randn(9)), (torch.randn(9),)
    assert blamed(verify_pass(module, other_factor, args)) == ("aten.mul", "compiler")
    assert_match(verify_pass(module, other_factor, args, rtol=1e-2, atol=0))
    assert verify_pass(module, drop, args).culprit.details["node"] == "relu"


def test_a_harmless_rewrite_before_a_wrong_one_is_not_blamed():
    def before(x):
        return ((x + 1) * 3 - 2).relu()

    def after(x):
        return ((x + 2) * 3 - 5).abs()

    report = verify_pass(
        fx.symbolic_trace(before), lambda _: fx.symbolic_trace(after), torch.randn(9)
    )
    assert report.culprit.details["node"] == "relu"


@pytest.mark.parametrize(("seed", "verdict"), [(7, "match"), (8, "diverged")])
def test_an_int_that_becomes_a_tensor_is_compared_by_value(seed, verdict):
    def to_tensor(graph):
        output = graph.output_node()
        with graph.inserting_before(output):
            made = graph.call_function(torch.tensor, ([seed],))
        output.args = ({**output.args[0], "seed": made},)

    module = fx.symbolic_trace(lambda x: {"y": x.sin(), "seed": 7})
    report = verify_pass(module, to_tensor, (torch.randn(3),))
    assert report.verdict == verdict
    assert "output['seed'] changes from int to Tensor" in report.to_dict()["notes"][0]


def test_a_new_write_to_an_input_is_a_finding_and_the_callers_tensor_is_safe():
    def in_place(graph):
        graph.find_nodes(op="call_method", target="sin")[0].target = "sin_"

    x = torch.ones(3)
    report = verify_pass(fx.symbolic_trace(chain), in_place, (x,))
    assert report.culprit.details["result"] == "args[0]"
    assert x.tolist() == [1, 1, 1]


def test_folding_batch_norm_into_a_convolution_passes():
    from torch.fx.experimental.optimization import fuse

    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()).eval()
    model[1].running_mean.normal_()
    assert_match(verify_pass(fx.symbolic_trace(model), fuse, torch.randn(2, 3, 8, 8)))


def test_a_lost_output_is_a_finding():
    def drop(graph):
        graph.output_node().args = (graph.output_node().args[0][:1],)

    module = fx.symbolic_trace(lambda x: (x.sin(), x.cos()))
    assert "output[1] exists only before" in str(verify_pass(module, drop, torch.ones(2)))


def test_bad_input_is_a_clear_error():
    module, x = fx.symbolic_trace(chain), torch.ones(2)
    for call, message in [
        (lambda: verify_pass(nn.ReLU(), print, x), "needs a torch.fx.GraphModule"),
        (lambda: verify_pass(module, lambda m: 1 / 0, x), "raised ZeroDivisionError"),
        (lambda: verify_pass(module, lambda m: None, ()), "Before the pass"),
        (lambda: verify_pass(module, lambda m: None, x, rtol=-1), "rtol"),
    ]:
        with pytest.raises(opdiff.OpdiffError, match=message):
            call()


def test_a_removed_cast_is_named():
    def before(x):
        return x.sin().bfloat16().float().exp()

    after = fx.symbolic_trace(lambda x: x.sin().exp())
    report = verify_pass(fx.symbolic_trace(before), lambda _: after, torch.randn(64))
    assert blamed(report) == ("aten._to_copy", "compiler")
    assert report.culprit.details["node"] == "bfloat16"


def test_a_write_to_a_parameter_is_a_finding():
    class Shift(nn.Module):
        def __init__(self):
            super().__init__()
            self.shift = nn.Parameter(torch.ones(3), requires_grad=False)

        def forward(self, x):
            return self.shift.add(x)

    def in_place(graph):
        graph.find_nodes(op="call_method", target="add")[0].target = "add_"

    assert "self.shift" in str(verify_pass(fx.symbolic_trace(Shift()), in_place, torch.ones(3)))


def test_a_float_from_item_may_differ_by_its_tensors_rounding():
    x = torch.randn(999)
    before, after = (
        fx.symbolic_trace(f) for f in (lambda x: x.sum().item(), lambda x: x.flip(0).sum().item())
    )
    assert_match(verify_pass(before, lambda _: after, x - x.mean()))
