"""More faults, options and ranks than the default run has time for."""

import pytest
from distributed_support import only_finding, recorded, single_process
from support import assert_match

import opdiff

pytestmark = pytest.mark.slow
STYLES = ["ddp", "fsdp", "tp"]
ADAM = {"variant": "adam"}
FAULTS = {
    "backward": ({"fault": "gelu_backward", **ADAM}, (1, 1, "aten.gelu_backward", "kernel")),
    "optimizer": ({"fault": "addcdiv_", **ADAM}, (1, 1, "aten.addcdiv_", "kernel")),
    "nan": ({"fault": "gelu", "variant": "adam nan"}, (1, 1, "aten.gelu", "kernel")),
    "data": ({"variant": "adam other_data"}, (1, 1, "aten.native_layer_norm", "input")),
    "eps": ({"variant": "adam other_eps"}, (1, 0, "aten.native_layer_norm", "argument")),
    "extra": ({"variant": "adam extra_op"}, (1, 1, "aten.mul", "structure")),
}
OPTIONS = {
    "ddp-views": "bucket_views small_buckets",
    "ddp-unused": "find_unused",
    "ddp-accumulating": "no_sync",
    "ddp-hook": "hook",
    "ddp-interleaved": "interleaved",
    "ddp-clipped": "adam foreach clip",
    "fsdp-clipped": "adam foreach clip",
    "fsdp-checkpoint": "checkpoint",
}


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    scenarios = {}
    for style in STYLES:
        scenarios |= {f"{style}-{name}": setting for name, (setting, _) in FAULTS.items()}
        scenarios[style] = ADAM
        scenarios[f"{style}-float64"] = {"dtype": "float64", **ADAM}
        scenarios[f"{style}-bfloat16"] = {"dtype": "bfloat16", **ADAM}
        scenarios[f"{style}-long"] = {"steps": 6, **ADAM}
        scenarios[f"{style}-sketch"] = {"level": "sketch"}
        scenarios[f"{style}-sketch64"] = {"level": "sketch", "dtype": "float64"}
        scenarios[f"{style}-sketchfault"] = {"level": "sketch", "fault": "gelu"}
        scenarios[f"{style}-step"] = {"filters": {"steps": [1]}}
        scenarios[f"{style}-stepfault"] = {"filters": {"steps": [1]}, "fault": "gelu"}
    for name, variant in OPTIONS.items():
        scenarios[name] = {"variant": variant, "is_rerun": True}
        scenarios[f"{name}64"] = {"variant": variant, "dtype": "float64"}
    scenarios |= {
        "fsdp-mixed": {"variant": "adam mixed"},
        "ddp-summing": {"variant": "adam sum_hook"},
        "ddp-same": {"variant": "adam same_rows"},
        "ddp-eager": {"variant": "branches", "steps": 3},
        "ddp-compiled": {"variant": "branches compiled", "steps": 3},
        "ddp-inside": {"variant": "branches compiled_inside", "steps": 3},
        "ddp-inductor": {"variant": "branches compiled inductor", "steps": 3},
        "pipeline-anyone": {"variant": "anyone"},
        "pipeline-anyonefault": {"variant": "anyone", "fault": "softplus"},
    }
    folder = recorded(tmp_path_factory.mktemp("many"), 2, scenarios)
    single_process(folder / "single.h5", **ADAM)
    return folder


@pytest.mark.parametrize("against", ["job", "single"])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("style", STYLES)
def test_a_fault_is_blamed_on_its_rank(many, style, fault, against):
    reference = many / (style if against == "job" else "single.h5")
    assert only_finding(opdiff.compare(reference, many / f"{style}-{fault}")) == FAULTS[fault][1]


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
@pytest.mark.parametrize("style", STYLES)
def test_another_dtype_is_a_match(many, style, dtype):
    assert_match(opdiff.compare(many / style, many / f"{style}-{dtype}"))
    assert_match(opdiff.compare(many / "single.h5", many / f"{style}-{dtype}"))


@pytest.mark.parametrize("style", STYLES)
def test_six_steps_match_a_single_process(many, style):
    single = single_process("single.h5", steps=6, dtype="float64", **ADAM)
    assert_match(opdiff.compare(single, many / f"{style}-long"))


@pytest.mark.parametrize("style", STYLES)
def test_sketches(many, style):
    assert_match(opdiff.compare(many / f"{style}-sketch", many / f"{style}-sketch64"))
    report = opdiff.compare(many / f"{style}-sketch", many / f"{style}-sketchfault")
    assert only_finding(report) == (1, 1, "aten.gelu", "tolerance")


@pytest.mark.parametrize("style", STYLES)
def test_one_step_recorded(many, style):
    report = opdiff.compare(many / f"{style}-step", many / f"{style}-stepfault")
    assert only_finding(report) == (1, 1, "aten.gelu", "kernel")


@pytest.mark.parametrize("name", OPTIONS)
def test_options_match_in_another_dtype_and_in_one_process(many, name):
    assert_match(opdiff.compare(many / name, many / f"{name}64"))
    assert_match(opdiff.compare(single_process("one.h5", variant=OPTIONS[name]), many / name))


def test_mixed_precision(many):
    assert_match(opdiff.compare(many / "fsdp", many / "fsdp-mixed"))
    assert_match(opdiff.compare(many / "single.h5", many / "fsdp-mixed"))


def test_gradients_that_are_summed_and_not_averaged(many):
    assert opdiff.compare(many / "ddp", many / "ddp-summing").culprit.cause == "structure"
    culprit = opdiff.compare(many / "single.h5", many / "ddp-summing").culprit
    assert culprit.op == "c10d.allreduce_" and "2 times the reference's" in culprit.message


def test_ranks_that_all_get_the_same_rows(many):
    culprit = opdiff.compare(many / "single.h5", many / "ddp-same").culprit
    assert (culprit.step, culprit.rank, culprit.cause) == (0, 1, "input")


def test_a_tolerance_against_a_single_process(many):
    report = opdiff.compare(many / "single.h5", many / "tp-backward", rtol=1e-3, atol=1e-5)
    assert (report.culprit.cause, report.verdict) == ("tolerance", "diverged")
    assert_match(opdiff.compare(many / "single.h5", many / "tp", rtol=0.1, atol=0.1))


@pytest.mark.parametrize("name", ["ddp-compiled", "ddp-inside", "ddp-inductor"])
def test_compiled_ddp_rebuilds_other_buckets_and_matches(many, name):
    report = opdiff.compare(many / "ddp-eager", many / name)
    assert_match(report)


def test_a_receive_from_any_source(many):
    report = opdiff.compare(many / "pipeline-anyone", many / "pipeline-anyonefault")
    assert only_finding(report) == (1, 0, "aten.softplus", "kernel")


@pytest.mark.parametrize(("ranks", "styles"), [(3, STYLES), (4, ["fsdp_and_tp"])])
def test_more_ranks(tmp_path, ranks, styles):
    """Three ranks get uneven shards, and four make a mesh of two dimensions."""
    scenarios = {"collectives": {"is_rerun": True}, "collectives-64": {"dtype": "float64"}}
    for style in styles:
        scenarios |= {style: {"is_rerun": True}, f"{style}-64": {"dtype": "float64"}}
        scenarios[f"{style}-fault"] = {"fault": "gelu", "rank": 2}
    recorded(tmp_path, ranks, scenarios)
    assert_match(opdiff.compare("collectives", "collectives-64"))
    assert_match(opdiff.check("collectives"))
    single = single_process("single.h5")
    for style in styles:
        for reference in (style, single):
            assert_match(opdiff.compare(reference, f"{style}-64"))
            report = opdiff.compare(reference, f"{style}-fault")
            assert only_finding(report) == (2, 1, "aten.gelu", "kernel")
