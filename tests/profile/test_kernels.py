"""Which kernels the profile counts."""

import json
import re
import runpy
from collections import Counter
from pathlib import Path

import pytest
import torch
from support import ROOT
from torch import nn

import opdiff
from opdiff._profile import launches


def counts(profile, key="count"):
    return {row["name"]: row[key] for row in profile.to_dict()["kernels"] if row[key]}


def test_each_leaf_counts_once():
    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(8, 8), nn.ReLU())
    profile = opdiff.profile_kernels(model, torch.ones(3, 2, 4))
    assert counts(profile) == {"aten::convolution": 1, "aten::relu": 2, "aten::addmm": 1}
    data = profile.to_dict()
    assert (data["totals"]["count"], data["totals"]["compiled_count_share"]) == (4, 0)
    assert data["totals"]["seconds"] == pytest.approx(sum(counts(profile, "seconds").values()))
    assert data["skipped"] == {"aten::t": 1, "aten::view": 1}


def test_a_kernel_is_told_from_a_wrapper_of_the_same_name():
    def both(t):
        with torch.profiler.record_function("my::label"):
            return torch.max(t, t), t.max(0)

    assert counts(opdiff.profile_kernels(both, torch.ones(3))) == {
        "aten::maximum": 1,
        "aten::max": 1,
    }


def test_the_trivial_list_can_grow_or_go():
    def function(t):
        return torch.empty(1), t.t().exp().sin()

    def names(**options):
        return {
            n[6:] for n in counts(opdiff.profile_kernels(function, torch.ones(2, 2), **options))
        }

    assert names() == {"exp", "sin"}
    assert names(skip="aten::ex*") == names(skip=["aten.exp"]) == names(skip=["exp"]) == {"sin"}
    assert names(keep_trivial=True, skip="sin") == {"empty", "t", "exp"}


def test_warm_up_is_not_counted_and_backward_is():
    calls = []

    def function(t):
        calls.append(t if calls else t.cos())
        return t.tanh()

    t = torch.ones(2, requires_grad=True)
    found = counts(opdiff.profile_kernels(function, t, backward=True))
    assert "aten::cos" not in found and found["aten::tanh_backward"] == 1 and t.grad is None


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_the_share_in_graphs_leaves_out_what_runs_between_them(backend):
    between = torch.compiler.disable(lambda t: t.exp())
    function = torch.compile(lambda t: between(t.sin()).cos().sin(), backend=backend)
    profile = opdiff.profile_kernels(function, torch.ones(3))
    assert counts(profile, "compiled_count") == {"aten::sin": 2, "aten::cos": 1}
    totals = profile.to_dict()["totals"]
    assert totals["compiled_count_share"] == 0.75 and 0 < totals["compiled_time_share"] < 1


def test_the_counts_equal_what_the_generated_code_launches(inductor):
    from torch._inductor.utils import run_and_get_code

    function = torch.compile(lambda a, b: ((a @ b).relu() + 1) @ b)
    args = torch.randn(8, 8), torch.randn(8, 8)
    _, (code,) = run_and_get_code(function, *args)
    launched = re.findall(r"(?m)^ +(cpp_fused\w+|extern_kernels\.\w+)\(", code)
    assert len(launched) == 3
    with torch.compiler.set_stance("fail_on_recompile"):
        profile = opdiff.profile_kernels(function, args, chrome_trace="timeline.json")
    assert counts(profile) == Counter(
        name.replace("extern_kernels.", "aten::") for name in launched
    )
    assert profile.to_dict()["totals"]["compiled_time_share"] == 1
    events = json.loads(Path("timeline.json").read_text())["traceEvents"]
    assert set(counts(profile)) <= {event["name"].removesuffix(".out") for event in events}


@pytest.mark.parametrize(
    "backward", [pytest.param(b, marks=pytest.mark.slow) for b in (False, True)]
)
def test_compiled_bert_launches_fewer_kernels(inductor, backward):
    model, args = runpy.run_path(str(ROOT / "examples/bert_aten.py"))["build"]()
    profile = opdiff.profile_kernels(
        model, args, targets=["cpu", "cpu+inductor"], backward=backward
    )
    eager, compiled = (side["totals"] for side in profile.to_dict()["targets"])
    assert eager["count"] > 2 * compiled["count"] > 16
    assert eager["compiled_count"] == 0 and compiled["compiled_count_share"] > 0.8


def span(name, category, thread, start, length, **args):
    place = {"pid": thread // 10, "tid": thread, "ts": start, "dur": length}
    return {"ph": "X", "name": name, "cat": category, "args": args} | place


def test_a_gpus_kernel_belongs_to_the_graph_that_launched_it():
    events = [
        span("## Call CompiledFxGraph abc ##", "cpu_op", 10, 0, 10),
        span("aten::mm", "cpu_op", 10, 1, 5),
        span("cudaLaunchKernel", "cuda_runtime", 10, 2, 1, correlation=1),
        span("cuLaunchKernel", "cuda_driver", 10, 7, 1, correlation=2),
        span("cudaMemcpyAsync", "cuda_runtime", 11, 3, 1, correlation=3),
        span("sgemm", "kernel", 7, 20, 4, correlation=1),
        span("triton_poi_fused_0", "kernel", 7, 30, 2, correlation=2),
        span("Memcpy DtoD", "gpu_memcpy", 7, 5, 1, correlation=3),
        span("## Call CompiledFxGraph abc ##", "gpu_user_annotation", 7, 20, 12),
    ]
    found = [(k.name, k.seconds, k.is_compiled) for k in launches.on_gpu(events)]
    assert found == [
        ("sgemm", 4e-6, True),
        ("triton_poi_fused_0", 2e-6, True),
        ("Memcpy DtoD", 1e-6, False),
    ]


def test_an_npus_kernels_are_found_by_their_arrows():
    def at(moment):
        return f"17000000000000{moment:02}.125"

    def end(name, category, phase, thread, moment):
        return span(name, category, thread, at(moment), 0) | {"ph": phase}

    events = [
        span("CompiledFunctionBackward", "cpu_op", 10, at(0), 10.0),
        span("aclnnMm_MatMul", None, 47, at(20), 4.0),
        span("aclnnAdd_Add", None, 47, at(30), 2.0),
        end("HostToDevice1", "HostToDevice", "f", 47, 20),
        end("HostToDevice2", "HostToDevice", "f", 47, 30),
        end("torch_to_npu", "async_npu", "s", 10, 2),
        end("torch_to_npu", "async_npu", "f", 47, 20),
        end("torch_to_npu", "async_npu", "s", 10, 12),
        end("torch_to_npu", "async_npu", "f", 47, 30),
    ]
    found = [(k.name, k.seconds, k.is_compiled) for k in launches.on_npu(events)]
    assert found == [("aclnnMm_MatMul", 4e-6, True), ("aclnnAdd_Add", 2e-6, False)]
