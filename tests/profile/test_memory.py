"""What the memory profile counts, and for which module."""

import json
import runpy
import time
import weakref
from collections import OrderedDict

import pytest
import torch
from support import ROOT
from torch import nn
from torch.utils.checkpoint import checkpoint

import opdiff
from opdiff._profile.gauges import AllocatorGauge

ROW = 4 * 8 * 4  # the bytes of `x()`
LINEAR = (8 * 8 + 8) * 4


def x():
    return torch.randn(4, 8, requires_grad=True)


def rows_of(model, *args, **options):
    data = opdiff.profile_memory(model, *args, **{"repeats": 1} | options).to_dict()
    return {row["module"]: row for row in data["modules"]} | {"totals": data["totals"]}


def column(rows, key):
    return {name: row[key] for name, row in rows.items() if name != "totals"}


class Net(nn.Module):
    def __init__(self, forward, **members):
        super().__init__()
        self.compute = forward
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.compute(self, *args, **kwargs)


@pytest.mark.parametrize("batch", [1, pytest.param(64, marks=pytest.mark.slow)])
def test_alexnet(batch):
    model, args = runpy.run_path(str(ROOT / "examples/alexnet.py"))["build"](batch)
    rows = rows_of(model, args, warmup=0)

    def mib(name):
        parameters, activations = rows[name]["parameter_bytes"], rows[name]["activation_bytes"]
        return round(parameters / 2**20, 3), round(activations * 64 / batch / 2**20, 3)

    assert mib("features") == (9.421, 336.000)
    assert mib("features.0") == (0.089, 36.750)
    assert mib("classifier.5") == (0, 1.000)
    assert mib("classifier.6") == (15.629, 1.000)
    assert mib("totals") == (233.081, 347.750)
    assert round(rows["totals"]["unique_activation_bytes"] * 64 / batch / 2**20, 3) == 228.344
    assert rows["features.0"]["type"] == "Conv2d"
    assert rows["features.0"]["input_shapes"] == [[batch, 3, 224, 224]]
    assert rows["features.0"]["output_shapes"] == [[batch, 64, 55, 55]]


def test_a_tensor_counts_each_time_it_is_saved_and_once_as_unique():
    rows = rows_of(nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 8)), x())
    assert column(rows, "activation_bytes") == {"": 3 * ROW, "0": ROW, "1": ROW, "2": ROW}
    assert rows["totals"]["unique_activation_bytes"] == 2 * ROW


def test_storages_that_reuse_an_address_are_told_apart():
    rows = rows_of(lambda t: [t.exp().detach().sum() for _ in range(20)], x())
    assert rows["totals"]["unique_activation_bytes"] == 20 * ROW


@pytest.mark.parametrize("tie", [lambda weight: weight, lambda weight: nn.Parameter(weight.data)])
def test_tied_weights_count_for_each_holder_and_once_together(tie):
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False))
    model[1].weight = tie(model[0].weight)
    rows = rows_of(model, x())
    assert column(rows, "parameter_bytes") == {"": 256, "0": 256, "1": 256}
    assert rows[""]["activation_bytes"] == 2 * ROW


def test_views_of_parameters_are_no_activations_and_frozen_ones_need_no_input():
    model = Net(lambda m, t: t @ m.w.detach().T[:, :4], w=nn.Parameter(torch.ones(8, 8)))
    assert rows_of(model, x())["totals"]["activation_bytes"] == 0
    frozen = rows_of(nn.Linear(8, 8).requires_grad_(False), x())[""]
    assert (frozen["parameter_bytes"], frozen["activation_bytes"]) == (LINEAR, 0)


def test_modules_called_twice_never_or_through_a_container():
    def forward(model, t):
        return model.layers[1](model.layers[0](model.twice(model.twice(t))))

    layers = nn.ModuleList([nn.Tanh(), nn.Sequential(nn.Tanh())])
    model = Net(forward, twice=nn.Linear(8, 8), never=nn.Linear(8, 8), layers=layers)
    rows = rows_of(model, x())
    assert [rows[name]["calls"] for name in ("", "twice", "never", "layers")] == [1, 2, 0, 0]
    assert rows["twice"]["activation_bytes"] == rows["layers"]["activation_bytes"] == 2 * ROW
    assert rows["layers"]["peak_bytes"] == ROW  # two results, less the input that is freed
    assert (rows["never"]["parameter_bytes"], rows["never"]["activation_bytes"]) == (LINEAR, 0)
    assert rows["layers"]["forward_seconds"] > rows["layers.0"]["forward_seconds"] > 0


def test_a_shared_module_counts_for_the_parent_that_called_it():
    shared = nn.Tanh()
    rows = rows_of(nn.Sequential(nn.Sequential(shared), nn.Sequential(shared)), x())
    assert column(rows, "activation_bytes") == {"": 2 * ROW, "0": ROW, "0.0": 2 * ROW, "1": ROW}


def test_without_children_the_rows_add_up_to_the_totals():
    model = Net(lambda m, t: m.inner(t).exp(), inner=nn.Sequential(nn.Linear(8, 8)))
    rows = rows_of(model, x(), children=False)
    assert column(rows, "activation_bytes") == {"": ROW, "inner": 0, "inner.0": ROW}
    for key in ("parameter_bytes", "activation_bytes", "forward_seconds"):
        assert sum(column(rows, key).values()) == pytest.approx(rows["totals"][key])


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_saves_only_its_input(reentrant):
    block = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    model = Net(lambda m, t: checkpoint(m.block, t, use_reentrant=reentrant), block=block)
    rows = rows_of(model, x())
    assert (rows[""]["activation_bytes"], rows["block"]["activation_bytes"]) == (ROW, 0)
    assert rows["block"]["calls"] == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_nothing_is_saved(mode):
    with mode():
        profile = opdiff.profile_memory(nn.BatchNorm1d(8), torch.randn(4, 8))
    assert profile.to_dict()["totals"]["activation_bytes"] == 0
    assert "Gradients are off" in str(profile)


def test_the_peak_is_above_the_level_at_entry_and_includes_what_was_freed():
    def waste(_model, t):
        first = torch.ones(1000)
        second = torch.ones(500)
        del first, second
        return t

    hold = Net(lambda _, t: torch.ones(2000))
    rows = rows_of(nn.Sequential(hold, Net(waste), nn.Identity()), x())
    assert column(rows, "peak_bytes") == {"": 14000, "0": 8000, "1": 6000, "2": 0}


def test_an_allocators_peak_is_reset_at_each_mark():
    class Allocator:
        level = peak = 100

        def ask(self, question):
            if question == "reset_peak_memory_stats":
                self.peak = self.level
            return self.level if question == "memory_allocated" else self.peak

    gauge = AllocatorGauge([allocator := Allocator()])
    allocator.peak = 900
    gauge.mark()
    allocator.level, allocator.peak = 150, 300
    gauge.mark()
    gauge.mark()
    assert gauge.readings[1:] == [(150, 300), (150, 150)]


def test_the_first_call_is_not_timed(monkeypatch):
    clock, costs = [0.0], iter([100.0, 50.0, 1.0, 9.0, 2.0])
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    model = Net(lambda _: clock.insert(0, clock[0] + next(costs)))
    assert (
        rows_of(nn.Sequential(Net(lambda *_: model())), x(), repeats=3)["0"]["forward_seconds"] == 2
    )


def test_orders_and_depth():
    model = nn.Sequential(*[nn.Identity() for _ in range(10)], nn.Sequential(nn.Linear(8, 8)))
    assert list(rows_of(model, x(), sort="name", depth=1))[:-1] == ["", *map(str, range(11))]
    keys = {"parameter": "_bytes", "activation": "_bytes", "peak": "_bytes"}
    for order, key in [*((o, o + end) for o, end in keys.items()), ("time", "forward_seconds")]:
        figures = list(column(rows_of(model, x(), sort=order), key).values())
        assert figures == sorted(figures, reverse=True) and figures[0] > figures[-1]
    with pytest.raises(opdiff.OpdiffError, match="Choose from model, name, parameter"):
        opdiff.profile_memory(model, x(), sort="size")


def test_keyword_inputs_and_other_entry_methods():
    class Coder(Net):
        def twice(self, *, t):
            return self(t=self(t=t))

    model = Coder(lambda m, t: m.layer(input=t), layer=nn.Linear(8, 8))
    for rows in (
        rows_of(model, (), {"t": x()}, method="twice"),
        rows_of(model.twice, {"t": x()}),
    ):
        assert column(rows, "activation_bytes") == {"": 2 * ROW, "layer": 2 * ROW}
        assert rows[""]["input_shapes"] == rows["layer"]["input_shapes"] == [[4, 8]]
    with pytest.raises(opdiff.OpdiffError, match="Coder has no method 'decode'"):
        opdiff.profile_memory(model, x(), method="decode")


def test_a_function_shows_the_modules_that_it_refers_to():
    layer = nn.Linear(8, 8)
    rows = rows_of(lambda t: layer(t).exp(), x())
    assert column(rows, "activation_bytes") == {"": 2 * ROW, "layer": ROW}
    assert rows["totals"]["parameter_bytes"] == LINEAR


def test_an_error_that_the_model_catches_does_not_confuse_the_rows():
    def forward(model, t):
        try:
            return model.wrong(t)
        except RuntimeError:
            return model.right(t)

    rows = rows_of(Net(forward, wrong=nn.Unflatten(1, (3, 3)), right=nn.Tanh()), x())
    assert column(rows, "activation_bytes") == {"": ROW, "wrong": 0, "right": ROW}


def test_sparse_inputs_count_their_members():
    rows = rows_of(lambda s, t: torch.sparse.mm(s, t), (torch.eye(4).to_sparse(), x()))
    assert rows["totals"]["activation_bytes"] == 4 * (2 * 8 + 4)


def test_no_activation_outlives_the_profile():
    outputs = []

    def forward(t):
        outputs.append(weakref.ref(result := t.exp()))
        return result

    opdiff.profile_memory(forward, x())
    assert [output() for output in outputs] == [None] * 5


@pytest.mark.slow
def test_a_hugging_face_model():
    import transformers

    config = transformers.GPT2Config(n_layer=2, n_head=2, n_embd=8, vocab_size=32, n_positions=16)
    model, ids = transformers.GPT2LMHeadModel(config), torch.randint(32, (2, 5))
    cache = transformers.DynamicCache()
    rows = rows_of(model, {"input_ids": ids, "labels": ids, "past_key_values": cache})
    assert rows[""]["output_shapes"] == [[], [2, 5, 32]]
    assert rows[""]["parameter_bytes"] == 4 * model.num_parameters()
    blocks = [rows[f"transformer.h.{at}"]["activation_bytes"] for at in range(2)]
    assert rows["transformer.h"]["activation_bytes"] == sum(blocks) > 0
    assert cache.get_seq_length() == 0
    rows = rows_of(model.eval(), ids, {"max_new_tokens": 3, "min_new_tokens": 3}, method="generate")
    assert rows["lm_head"]["calls"] == 3


def test_a_compiled_model_is_measured_as_compiled():
    graphs = []

    def backend(graph, examples):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    inner = torch.compile(nn.Sequential(nn.Linear(8, 8), nn.Tanh()), backend=backend)
    profile = opdiff.profile_memory(nn.Sequential(inner, nn.Tanh()), x())
    rows = {row["module"]: row for row in profile.to_dict()["modules"]}
    assert list(rows) == ["", "0", "0.0", "0.1", "1"]
    assert [row["activation_bytes"] for row in rows.values()] == [3 * ROW, 2 * ROW, 0, 0, ROW]
    assert (rows["0"]["type"], rows["0"]["calls"], len(graphs)) == ("Sequential", 1, 1)
    assert "A compiled graph calls no modules" in str(profile)


def test_two_targets_stand_side_by_side_and_run_copies():
    model = nn.Sequential(nn.Linear(8, 8))
    profile = opdiff.profile_memory(model, x() * 2, targets=["cpu", "cpu+bf16"])
    first, second = json.loads(json.dumps(profile.to_dict()))["targets"]
    assert (first["target"], second["target"]) == ("cpu", "cpu+bf16")
    assert [side["totals"]["activation_bytes"] for side in (first, second)] == [ROW, ROW // 2]
    assert "Parameters 1" in str(profile) and "2: cpu+bf16" in str(profile)
    assert model[0].weight.dtype == torch.float32


def test_the_table_stays_aligned_in_any_script_and_shows_no_small_size_as_zero():
    model = nn.Sequential(OrderedDict({"编码器": nn.Linear(2, 2), "head": nn.Linear(2, 2)}))
    lines = str(opdiff.profile_memory(model, torch.ones(2))).splitlines()
    wide, narrow = (line for line in lines if "Linear" in line)
    assert wide.index("Linear") + len("编码器") == narrow.index("Linear")
    assert narrow.split()[2] == "<0.001"
