"""Quantising is rounding: a healthy model matches, and one with a wrong parameter does not."""

import copy

import pytest
import torch
from faults import one_element, planted
from support import assert_match, trace_of
from torch import nn

import opdiff


def network():
    torch.manual_seed(0)
    layers = nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 16)
    return nn.Sequential(*layers).requires_grad_(False)


def inputs():
    return torch.randn(8, 64, generator=torch.Generator().manual_seed(1))


class Int8(nn.Module):
    def __init__(self, layer, group=64, top=255, bug=None):
        super().__init__()
        groups = layer.weight.reshape(-1, group)
        low, high = groups.aminmax(dim=1, keepdim=True)
        self.scale, self.bias, self.bug = (high - low) / top, layer.bias, bug
        self.zero = (-low / self.scale).round()
        self.codes = (groups / self.scale + self.zero).round().clamp(0, top).byte()
        self.codes = self.codes.view(layer.weight.shape)
        if bug == "stored scale":
            self.scale = self.scale * 1.05

    def forward(self, x):
        codes = self.codes.view(len(self.scale), -1).float()
        zero = self.zero + 1 if self.bug == "zero point" else self.zero
        weight = (codes - zero) * (self.scale.T if self.bug == "axis" else self.scale)
        return nn.functional.linear(x, weight.view(self.codes.shape), self.bias)


class Dynamic(nn.Module):
    def __init__(self, layer, reach=1.0):
        super().__init__()
        self.scale, self.bias, self.reach = layer.weight.abs().amax(1) / 127, layer.bias, reach
        self.codes = (layer.weight / self.scale[:, None]).round().char().T.contiguous()

    def forward(self, x):
        scale = x.abs().amax(1, keepdim=True) * self.reach / 127
        codes = (x / scale).round().clamp(-127, 127).char()
        return torch._int_mm(codes, self.codes) * scale * self.scale + self.bias


class Packed(nn.Module):
    """Eight codes to an int32, with inputs first and in groups, as GPTQ lays them out."""

    def __init__(self, layer, bug=None):
        super().__init__()
        groups = layer.weight.T.reshape(2, 32, -1)
        low, high = groups.aminmax(dim=1, keepdim=True)
        self.scale, self.bias, self.bug = (high - low) / 15, layer.bias, bug
        self.shifts, zero = torch.arange(0, 32, 4).int(), (-low / self.scale).round()
        codes = (groups / self.scale + zero).round().clamp(0, 15).int()
        self.codes = (codes.view(8, 8, -1) << self.shifts[:, None]).sum(1, True).int()
        self.zero = (zero.int().view(2, -1, 8) << self.shifts).sum(2, True).int()

    def forward(self, x):
        shifts = self.shifts.flip(0) if self.bug == "order" else self.shifts
        zero = (self.zero >> self.shifts & 15).view(2, 1, -1).float() + (self.bug == "zero point")
        codes = (self.codes >> shifts[:, None] & 15).view(2, 32, -1)
        return x @ (self.scale * (codes - zero)).view(64, -1) + self.bias


def quantised(kind, only=(0, 2, 4), **options):
    model = network()
    for at in only:
        model[at] = kind(model[at], **options)
    return model


@pytest.mark.parametrize("kind, options", [(Int8, {}), (Int8, {"group": 32}), (Dynamic, {})])
def test_a_healthy_model_matches_either_way_round(kind, options):
    sides = network(), quantised(kind, **options)
    for reference, candidate in (sides, sides[::-1]):
        assert_match(report := opdiff.diff(reference, candidate, inputs()))
        assert "quantises 3 of the" in " ".join(str(report).split())


def test_layers_are_ranked_by_the_error_that_they_add():
    model = quantised(Int8)
    model[2] = Int8(network()[2], top=31)
    assert_match(report := opdiff.diff(network(), model, inputs()))
    first = report.to_dict()["contributions"][0]
    assert (first["quantised"], first["side"]) == ("2.weight", "candidate")
    assert first["share"] > 0.8


@pytest.mark.parametrize("bug", ["zero point", "axis", "stored scale"])
def test_a_wrong_parameter_is_a_finding_in_its_layer(bug):
    model = quantised(Int8)
    model[2] = Int8(network()[2], bug=bug)
    culprit = opdiff.diff(network(), model, inputs()).culprit
    assert culprit.module == "2"
    assert culprit.cause == ("input" if bug == "stored scale" else "structure")
    assert "codes" in culprit.source.code or "zero" in culprit.source.code


def test_packed_codes_match_unless_they_are_unpacked_wrongly():
    assert_match(opdiff.diff(network(), quantised(Packed, [2]), inputs()))
    for bug in ("order", "zero point"):
        assert (
            opdiff.diff(network(), quantised(Packed, [2], bug=bug), inputs()).culprit.module == "2"
        )


def test_clipping_by_more_than_a_step_is_a_finding():
    culprit = opdiff.diff(network(), quantised(Dynamic, [2], reach=0.9), inputs()).culprit
    assert (culprit.cause, culprit.module) == ("structure", "2")


def test_quantising_inside_the_recording_matches():
    model = network()

    def quantising(x):
        return Int8(model[0])(x)

    assert_match(opdiff.diff(model[0], quantising, inputs()))


def test_plain_rounding_is_still_another_program():
    report = opdiff.diff(lambda x: x * 100, lambda x: (x * 100).round(), inputs())
    assert (report.culprit.cause, report.culprit.op) == ("structure", "aten.round")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"])
def test_torchao(name):
    quantization = pytest.importorskip("torchao.quantization")
    model = copy.deepcopy(reference := network())
    quantization.quantize_(model, getattr(quantization, name)())
    assert_match(report := opdiff.diff(reference, model, inputs()))
    assert report.to_dict()["contributions"][0]["quantised"].endswith(".weight")
    model[2].weight.scale.mul_(1.1)
    culprit = opdiff.diff(reference, model, inputs()).culprit
    assert (culprit.cause, culprit.module) == ("input", "2")


def linear_in(dtype):
    weight = network()[0].weight.to(dtype)
    low, high = weight.float().aminmax(dim=1, keepdim=True)
    scale = (high - low) / 255
    zero = (-low / scale).round()
    codes = ((weight / scale).round() + zero).clamp(0, 255).byte()
    return weight, codes, scale.to(dtype), zero.to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("gain, shift", [(1, 0), (1.01, 0), (1, 1)])
def test_a_slight_fault_is_seen_beside_16_bit_scales(dtype, gain, shift):
    weight, codes, scale, zero = linear_in(dtype)
    zero, x = zero + shift, inputs().to(dtype)
    report = opdiff.diff(lambda: x @ weight.T, lambda: x @ ((codes - zero) * scale).T * gain)
    assert report.verdict == ("match" if (gain, shift) == (1, 0) else "diverged"), report


@pytest.mark.parametrize("spelling", ["scaled afterwards", "divided", "looked up", "float8"])
def test_other_spellings_match(spelling):
    weight, x, rows = network()[0].weight, inputs(), torch.tensor([1, 3, 5])
    weight[0] = 0.01  # as in a row for padding
    scale = weight.abs().amax(1, keepdim=True) / 127
    codes, inverse = (weight / scale).round().char(), 1 / scale
    floats = (weight / scale).to(torch.float8_e4m3fn)
    sides = {
        "scaled afterwards": (lambda: x @ weight.T, lambda: x @ codes.float().T * scale.T),
        "divided": (lambda: x @ weight.T, lambda: x @ (codes / inverse).T),
        "looked up": (lambda: weight[rows], lambda: codes[rows] * scale[rows]),
        "float8": (lambda: x @ weight.T, lambda: x @ (floats.float() * scale).T),
    }
    assert_match(opdiff.diff(*sides[spelling]))


def test_rounding_that_leaves_nothing_is_no_quantising():
    def crushed(x):
        return (x * 0.01).round().clamp(-127, 127) / 0.01

    assert opdiff.diff(lambda x: x * 1.0, crushed, inputs()).culprit.side == "candidate"


FAKED = {
    "by tensor": lambda x, s: torch.fake_quantize_per_tensor_affine(x, s, 3, -128, 127),
    "by tensors": lambda x, s: torch.fake_quantize_per_tensor_affine(
        x, torch.tensor([s]), torch.tensor([3], dtype=torch.int32), -128, 127
    ),
    "by channel": lambda x, s: torch.fake_quantize_per_channel_affine(
        x, torch.linspace(s, 2 * s, 64), torch.arange(64, dtype=torch.int32) % 5, 1, -128, 127
    ),
}


@pytest.mark.parametrize("fake", FAKED.values(), ids=FAKED)
def test_fake_quantisation_is_rounding_unless_it_clips(fake):
    model, x = network(), inputs().requires_grad_()
    comparison = opdiff.Comparison(backward=True)
    assert_match(comparison.diff(model, lambda x: model(fake(x, 0.04)), x))
    culprit = comparison.diff(model, lambda x: model(fake(x, 0.012)), x).culprit
    assert "fake_quantize" in culprit.op and culprit.cause == "structure"


@pytest.mark.parametrize("fake", FAKED.values(), ids=FAKED)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fake_quantisation_may_round_a_tie_either_way(fake, dtype):
    ties = (torch.arange(-160, 160).view(-1, 1).expand(-1, 64) + 0.5) * 0.03
    x = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), inputs()]).to(dtype)
    assert_match(opdiff.check(trace_of(fake, x, 0.03)))


def test_a_wrong_fake_quantisation_is_a_wrong_kernel():
    fault = planted("fake_quantize_per_tensor_affine_cachemask", one_element(0.05))
    trace = trace_of(FAKED["by tensor"], inputs(), 0.04, fault=fault)
    assert opdiff.check(trace).culprit.cause == "kernel"
