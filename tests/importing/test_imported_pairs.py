"""What `compare` makes of real msProbe dumps."""

import json
import math
import shutil
from pathlib import Path

import pytest
from support import assert_match, blamed

import opdiff

MODEL = Path(__file__).with_name("dumped_model.py").read_text().splitlines()


@pytest.fixture
def against_reference(imported):
    def compare(name, **tolerance):
        reference = "-".join(name.split("-")[:2])
        return opdiff.compare(imported(reference), imported(name), **tolerance)

    return compare


def words(report):
    return " ".join(str(report).split())


@pytest.mark.parametrize(
    ("name", "op", "cause", "module", "code"),
    [
        ("tensor-mix-noise-tanh", "aten.tanh", "kernel", "blocks.0.act", "self.act("),
        ("tensor-mix-noise-swap", "aten.gelu", "kernel", "blocks.0", "F.gelu"),
        ("tensor-mix-noise-gelu_backward", "aten.gelu_backward", "kernel", "blocks.0", "F.gelu"),
        ("tensor-mix-eps", "aten.layer_norm", "argument", "blocks.0.norm", "self.norm("),
        ("tensor-mix-weight", "aten.linear", "input", "blocks.0.up", "self.up("),
        ("tensor-L1-noise-tanh", "aten.tanh", "kernel", "", "self.act("),
        ("tensor-L0-noise-tanh", "Module.Tanh", "tolerance", "blocks.0.act", "self.act("),
        ("statistics-mix-noise-tanh", "aten.tanh", "tolerance", "blocks.0.act", "self.act("),
        (
            "statistics-mix-noise-gelu_backward",
            "aten.gelu_backward",
            "tolerance",
            "blocks.0",
            "F.g",
        ),
        ("statistics-mix-eps", "aten.layer_norm", "argument", "blocks.0.norm", "self.norm("),
        ("statistics-mix-weight", "aten.linear", "input", "blocks.0.up", "self.up("),
        ("statistics-L1-noise-tanh", "aten.tanh", "tolerance", "", "self.act("),
        ("statistics-L0-noise-tanh", "Module.Tanh", "tolerance", "blocks.0.act", "self.act("),
    ],
)
def test_a_planted_fault_is_named(against_reference, name, op, cause, module, code):
    report = against_reference(name)
    assert blamed(report) == (op, cause)
    (culprit,) = report.findings
    assert (culprit.side, culprit.module, culprit.step) == ("candidate", module, 0)
    assert culprit.phase == ("backward" if "backward" in name else "forward")
    assert code in culprit.source.code
    assert MODEL[culprit.source.line - 1].strip() == culprit.source.code


@pytest.mark.parametrize(
    "name",
    [
        "tensor-mix-noise",
        "tensor-mix-bf16",
        "tensor-L0-noise",
        "statistics-mix-noise",
        "statistics-mix-bf16",
    ],
)
def test_rounding_is_a_match(against_reference, name):
    report = against_reference(name)
    assert_match(report)
    coverage = report.to_dict()["coverage"]
    assert coverage["compared"] == coverage["ops"] > coverage["identical"] + 30


def test_equal_statistics_are_not_called_identical_tensors(against_reference):
    report = against_reference("statistics-mix")
    assert str(report).startswith("MATCH: no finding in 98 ops, compared by statistics alone")
    assert "cannot show swapped or transposed elements" in words(report)
    assert report.to_dict()["coverage"]["identical"] == 0


def test_statistics_admit_that_swapped_rows_show_late(against_reference):
    report = against_reference("statistics-mix-noise-swap")
    assert blamed(report) == ("aten.add", "tolerance")
    assert "If an earlier op only reordered elements" in words(report)


def test_tensors_compare_with_statistics(imported):
    reference = imported("tensor-mix")
    assert_match(opdiff.compare(reference, imported("statistics-mix-noise")))
    report = opdiff.compare(reference, imported("statistics-mix-noise-tanh"))
    assert blamed(report) == ("aten.tanh", "tolerance")


def test_the_faulty_side_may_be_the_reference(imported):
    report = opdiff.compare(imported("tensor-mix-noise-tanh"), imported("tensor-mix"))
    assert (*blamed(report), report.culprit.side) == ("aten.tanh", "kernel", "reference")


@pytest.mark.parametrize("task", ["tensor", "statistics"])
def test_a_given_tolerance_decides(against_reference, task):
    name = f"{task}-L1-noise-tanh"
    assert blamed(against_reference(name, rtol=1e-3, atol=1e-4)) == ("aten.tanh", "tolerance")
    assert_match(against_reference(name, rtol=0.1, atol=0.1))


def test_calls_mean_the_same_as_the_aten_ops_that_they_become(imported):
    report = opdiff.check(imported("tensor-L1-many"))
    assert (report.verdict, report.findings) == ("inconclusive", [])
    assert "Not checked (no float64 reference): Tensor.where" in words(report)
    with opdiff.open(imported("tensor-L1-many")) as trace:
        names = [op.name for op in trace]
    expected = """conv1d batch_norm group_norm max_pool1d pad mse_loss scaled_dot_product_attention
        where rsub pow mean max masked_fill clamp cat div threshold_backward silu_backward
        sigmoid_backward _log_softmax_backward_data"""
    assert {f"aten.{name}" for name in expected.split()} <= set(names)
    assert {"Tensor.where", "Tensor.to", "Functional.dropout"} <= set(names)
    assert "Torch.empty" not in names
    replayed = sum(name.startswith("aten.") for name in names)
    assert report.to_dict()["coverage"]["compared"] == replayed


def test_another_seed_is_random(imported):
    report = opdiff.compare(imported("tensor-L1-many"), imported("tensor-L1-many-seed"))
    assert blamed(report) == ("Functional.dropout", "random")


def test_a_backward_op_knows_its_forward_op(imported):
    with opdiff.open(imported("tensor-mix")) as trace:
        assert trace.steps == 2
        backward = [op for op in trace if op.name == "aten.tanh_backward"]
        assert [(trace[op.forward].name, trace[op.forward].step) for op in backward] == [
            ("aten.tanh", 0),
            ("aten.tanh", 1),
        ]


def test_a_reproducer_comes_from_dumped_tensors(imported, cli):
    done = cli("repro", imported("tensor-L1"), imported("tensor-L1-noise-tanh"), "-o", "repro.py")
    assert done.returncode == 0, done.stderr
    assert "aten.tanh" in Path("repro.py").read_text()


def test_dumps_that_do_not_fit_are_inconclusive(imported, dumps, cli):
    report = opdiff.compare(imported("statistics-L0"), imported("statistics-L1"))
    assert report.verdict == "inconclusive"
    assert "same level and scope" in words(report)
    cli("import", dumps / "statistics-L1/step0", "-o", "short.h5")
    report = opdiff.compare(imported("statistics-L1"), "short.h5")
    assert report.verdict == "inconclusive"
    assert "different steps" in words(report)


@pytest.fixture
def edited(copy_of, cli):
    """Compares a dump of statistics with itself, after an edit to one tensor's entry."""

    def compare(key, where, **changes):
        copy_of("statistics-mix", "reference")
        file = copy_of("statistics-mix", "candidate") / "dump.json"
        dump = json.loads(file.read_text())
        dump["data"][key][where][0] |= changes
        file.write_text(json.dumps(dump))
        for side in ("reference", "candidate"):
            assert cli("import", side, "-o", f"{side}.h5").returncode == 0
        return opdiff.compare("reference.h5", "candidate.h5")

    return compare


def test_a_nan_on_one_side_is_named(edited):
    report = edited("Functional.softmax.0.forward", "output", Max=math.nan, Min=math.nan)
    assert blamed(report) == ("aten.softmax", "tolerance")
    json.dumps(report.to_dict(), allow_nan=False)


def test_a_norm_that_overflowed_in_its_own_sum_is_no_finding(edited):
    assert_match(edited("Functional.softmax.0.forward", "output", Norm=math.inf))


def test_another_shape_is_structure(edited):
    report = edited("Functional.softmax.0.forward", "output", shape=[2, 6, 7])
    assert blamed(report) == ("aten.softmax", "structure")


def test_a_tensor_without_statistics_is_not_counted_as_compared(edited):
    nothing = dict.fromkeys(("Max", "Min", "Mean", "Norm"))
    report = edited("Functional.softmax.0.forward", "output", **nothing)
    assert report.to_dict()["coverage"]["skipped"] == {"no elements or statistics": 1}


@pytest.mark.parametrize(
    ("texts", "verdict"), [(("cuda:0", "npu:0"), "match"), (("left", "right"), "diverged")]
)
def test_a_device_is_not_an_argument_that_must_agree(copy_of, cli, texts, verdict):
    for name, text in zip(("statistics-mix", "statistics-mix-noise"), texts, strict=True):
        file = copy_of(name, name) / "dump.json"
        dump = json.loads(file.read_text())
        call = dump["data"]["Module.head.Linear.forward.0"]
        call["input_args"].append({"type": "str", "value": text})
        file.write_text(json.dumps(dump))
        cli("import", name, "-o", f"{name}.h5")
    assert opdiff.compare("statistics-mix.h5", "statistics-mix-noise.h5").verdict == verdict


@pytest.mark.parametrize(
    ("step", "by", "verdict"), [(0, 2e-4, "diverged"), (1, 2e-4, "match"), (1, 1e-2, "diverged")]
)
def test_later_steps_allow_for_weights_that_drifted_unseen(dumps, imported, cli, step, by, verdict):
    shutil.copytree(dumps / "statistics-mix-noise", "dump")
    file = Path(f"dump/step{step}/proc1/dump.json")
    dump = json.loads(file.read_text())
    dump["data"]["Functional.embedding.0.forward"]["output"][0]["Norm"] *= 1 + by
    file.write_text(json.dumps(dump))
    cli("import", "dump", "-o", "run.h5")
    assert opdiff.compare(imported("statistics-mix"), "run.h5").verdict == verdict
