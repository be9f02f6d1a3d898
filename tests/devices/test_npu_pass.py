"""`verify_pass` and the hardware command on the simulated NPU."""

import json

SWAP = """
import json, simulated_npu, torch, opdiff
from torch import fx

V1, V3 = torch.ops.npu.npu_fusion_attention.default, torch.ops.npu.npu_fusion_attention_v3.default

def attention(q, k, v):
    out, peak, total, _, seed, offset, _ = (
        lambda r: [r[at] for at in range(7)]
    )(V1(q, k, v, 8, "BNSD", scale=0.125, keep_prob=0.9))
    return {"out": out, "max": peak, "sum": total, "seed": seed, "offset": offset}

def swap(dropped):
    def to_v3(graph: fx.Graph):
        for node in graph.find_nodes(op="call_function", target=V1):
            with graph.inserting_before(node):
                kwargs = {name: item for name, item in node.kwargs.items() if name != dropped}
                node.replace_all_uses_with(graph.call_function(V3, node.args, kwargs))
            graph.erase_node(node)
        graph.eliminate_dead_code()
    return to_v3

module, args = fx.symbolic_trace(attention), tuple(torch.randn(3, 2, 8, 16, 64).to("npu"))
state = torch.npu.get_rng_state()
reports = [opdiff.verify_pass(module, swap(d), args, rtol=1e-3, atol=1e-3) for d in (None, "scale")]
assert torch.npu.get_rng_state().equal(state)
print(json.dumps([report.to_dict() for report in reports]))
"""


def test_swapping_in_v3_passes_and_dropping_the_scale_does_not(run_python):
    done = run_python("-c", SWAP)
    assert done.returncode == 0, done.stderr
    right, wrong = json.loads(done.stdout)
    assert right["verdict"] == "match"
    assert "output['seed'] changes from int to Tensor" in right["notes"][0]
    assert (wrong["culprit"]["op"], wrong["culprit"]["cause"]) == (
        "npu.npu_fusion_attention",
        "compiler",
    )
    assert "npu_fusion_attention_v3" in wrong["culprit"]["details"]["replaced_by"][-1]
