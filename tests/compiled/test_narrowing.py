"""The search on real Inductor, in this process. `test_run.py` has it from the command line."""

import pytest
import torch
from compiled_support import aten
from compiler_faults import in_a_pass

from opdiff._capture.compiled.dynamo import graph_for
from opdiff._narrow.conclusion import Lead, conclude
from opdiff._narrow.search import Search
from opdiff._narrow.trials import Symptom

pytestmark = pytest.mark.filterwarnings("ignore")


def narrowed(function, backend, *arguments):
    graphs = []

    def keep(module, _examples):
        graphs.append(graph_for(module, backend))
        return module.forward

    torch.compile(function, backend=keep)(*arguments)
    symptom = Symptom(in_backward=False, kind="value")
    search = Search(graphs[0], arguments, symptom, lambda _: None)
    return conclude(search, Lead(0, 0, (), "cos", symptom), 600, lambda _: None)


def test_inductors_passes_can_still_be_switched_off_and_named():
    """A self-test. If it fails on a new torch, see `_capture/compiled/stages.py`."""
    with in_a_pass(aten.cos.default, 1.01):
        inductor = torch._dynamo.lookup_backend("inductor")
        found = narrowed(lambda x: (x + 1).cos() * 2, inductor, torch.randn(8))
    assert (found.nodes, found.stage) == (["cos"], "pass")
    assert found.pass_name.endswith("post_grad_custom_post_pass: rescale")


def test_of_several_fused_nodes_the_one_that_was_misread_is_blamed():
    def backend(module, _examples):
        if [node.name for node in module.graph.nodes][-4:-1] == ["mul", "softmax", "matmul"]:
            next(node for node in module.graph.nodes if node.name == "mul").update_arg(1, 0.37)
            module.recompile()
        return module.forward

    def attention(scores, values):
        return (scores.sin() * 0.5).softmax(-1) @ values

    found = narrowed(attention, backend, torch.randn(6, 6), torch.randn(6, 4))
    assert found.nodes == ["mul", "softmax", "matmul"]
    assert (found.culprit.node, found.misreading) == ("mul", "were given 0.37 instead of 0.5")
