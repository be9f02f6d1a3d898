"""Small bugs that once sent the reader to a correct line."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import opdiff
from opdiff._blame.relations import relation
from opdiff._match import parting

BACKWARD = opdiff.Comparison(backward=True)


def draw(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def named(report):
    """What the culprit's line and the origin's begin with."""
    places = report.culprit, report.culprit.origin
    return tuple(place and place.source.code.split()[0] for place in places)


TOKENS, WORDS, PLACES = torch.tensor([[3, 1, 4, 7, 5, 9]]), draw(10, 8), draw(6, 8, seed=1)
WEIGHTS = draw(4, 8, 8, seed=2) / 3


def whole():
    x = F.embedding(TOKENS, WORDS) + F.embedding(torch.arange(6), PLACES)
    h = F.layer_norm(x, [8])
    q, k, v = ((h @ weight)[None] for weight in WEIGHTS[:3])
    return x + F.scaled_dot_product_attention(q, k, v, is_causal=True)[0] @ WEIGHTS[3]


def in_chunks(bug):
    keys, values, chunks = torch.zeros(1, 0, 8), torch.zeros(1, 0, 8), []
    for start, stop in (0, 5), (5, 6):
        positions = torch.arange(stop - start) + (0 if bug == "position" else start)
        x = WORDS[TOKENS[:, start:stop]] + PLACES[positions]
        variance = x.var(-1, unbiased=bug == "unbiased", keepdim=True)
        h = (x - x.mean(-1, keepdim=True)) * (variance + 1e-5).rsqrt()
        q, k, v = (h @ weight for weight in WEIGHTS[:3])
        keys = torch.cat([keys, k], 1)
        values = torch.cat([v, values] if bug == "order" else [values, v], 1)
        mask = torch.ones(stop - start, stop).tril(0 if bug == "corner" else start).bool()
        weights = (q @ keys.mT / 8**0.5).masked_fill(~mask, -math.inf).softmax(-1)
        mixed = weights @ values
        projected = mixed @ (WEIGHTS[3].T if bug == "transpose" else WEIGHTS[3])
        out = (h if bug == "residual" else x) + projected
        chunks.append(out)
    return torch.cat(chunks, 1)


@pytest.mark.parametrize(
    ("bug", "lines"),
    [
        ("position", ("x", "positions")),
        ("unbiased", ("variance", None)),
        ("order", ("mixed", "values")),
        ("corner", ("out", "mask")),
        ("transpose", ("projected", None)),
        ("residual", ("out", None)),
    ],
)
def test_a_cached_port_gets_the_origin_of_its_bug_or_none(bug, lines):
    report = opdiff.diff(whole, lambda: in_chunks(bug))
    assert named(report) == lines, report
    assert ("transposed" in report.culprit.details) == (bug == "transpose")


def test_a_step_that_is_left_out_is_sought_where_the_operand_was_made():
    def candidate(x, weight):
        hidden = x.sin()
        return torch.mm(hidden, weight)

    report = opdiff.diff(lambda x, w: (x + x.sin()) @ w, candidate, draw(4, 8), draw(8, 6, seed=1))
    assert named(report) == ("return", "hidden"), report


def test_a_wrong_loss_is_not_blamed_on_a_backward_op():
    labels, weight = (draw(5, 4, seed=1) > 0).float(), torch.tensor(3.0)

    def reference(x):
        return F.binary_cross_entropy_with_logits(x, labels, pos_weight=weight)

    def candidate(x):
        positive = labels * F.softplus(-x)
        negative = (1 - labels) * F.softplus(x)
        return (3 * (positive + negative)).mean()

    report = BACKWARD.diff(reference, candidate, draw(5, 4).requires_grad_())
    assert (report.culprit.phase, *named(report)) == ("forward", "return", None), report


def test_a_write_in_place_is_the_origin_of_what_it_clobbers():
    def candidate(x, weight):
        active = F.relu(x, inplace=True)
        return (active @ weight).add_(x)

    report = opdiff.diff(lambda x, w: x + x.relu() @ w, candidate, draw(4, 6), draw(6, 6, seed=1))
    assert named(report) == ("return", "active"), report
    assert "other arguments" not in report.culprit.message


def test_a_scatter_that_overwrites_is_named_and_not_the_right_count():
    owners = torch.tensor([0, 2, 2, 1, 0, 2, 3])

    def reference(x):
        index = owners[:, None].expand(-1, 3)
        return torch.zeros(4, 3).scatter_reduce(0, index, x, "mean", include_self=False)

    def candidate(x):
        sums = torch.zeros(4, 3).index_put_((owners,), x)
        counts = torch.bincount(owners).clamp(min=1)
        return sums / counts[:, None]

    assert named(opdiff.diff(reference, candidate, draw(7, 3))) == ("return", "sums")


def test_complex_numbers_are_followed():
    def reference(x, angles):
        (even, odd), cos, sin = x.unbind(-1), angles.cos(), angles.sin()
        return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1)

    def candidate(x, angles):
        pairs = torch.view_as_complex(x)
        turns = torch.polar(torch.ones_like(angles), angles)
        back = turns.conj()
        return torch.view_as_real(pairs * back)

    report = opdiff.diff(reference, candidate, draw(2, 5, 4, 2), draw(5, 4, seed=1))
    assert named(report) == ("return", "back"), report


def test_a_mask_that_is_made_from_data_is_an_origin():
    def reference(x):
        return x.masked_fill(x < x.mean(-1, keepdim=True), -math.inf).softmax(-1)

    def candidate(x):
        dropped = x.median(-1, keepdim=True).values > x + 0.5
        kept = torch.where(dropped, -math.inf, x)
        return F.softmax(kept, -1)

    assert named(opdiff.diff(reference, candidate, draw(3, 20))) == ("return", "dropped")


@pytest.mark.parametrize("fill", [-math.inf, math.inf])
def test_a_mask_that_is_added_is_an_origin_even_if_it_makes_nans(fill):
    def candidate(x):
        mask = torch.full((6, 6), fill).triu(2)
        scores = x @ x.mT / 8**0.5 + mask
        weights = scores.softmax(-1)
        return (weights @ x @ WEIGHTS[0]).sin() @ WEIGHTS[1]

    def reference(x):
        mixed = F.scaled_dot_product_attention(x, x, x, is_causal=True)
        return torch.sin(mixed @ WEIGHTS[0]) @ WEIGHTS[1]

    assert named(opdiff.diff(reference, candidate, draw(1, 1, 6, 8))) == ("weights", "mask")


def test_a_row_that_is_right_in_part_is_not_shared_among_thinned_numbers():
    right, wrong = draw(4).double(), draw(4, seed=1).double()
    numbers = parting.Numbers([parting.sample_of(right, 1000)], 1000)
    assert numbers.find(torch.cat([right, wrong])).shared.tolist() == [True] * 4 + [False] * 4


def test_a_candidate_that_only_arranges_numbers_gets_its_own_line():
    def candidate(x):
        blocks = x.view(1, 2, 2, 2, 3, 3)
        turned = blocks.permute(0, 1, 4, 3, 5, 2)
        return turned.reshape(1, 2, 6, 6)

    report = opdiff.diff(lambda x: F.pixel_shuffle(x, 2), candidate, draw(1, 8, 3, 3))
    assert named(report) == ("turned", None), report
    assert report.culprit.counterpart.op == "aten.pixel_shuffle"


@pytest.mark.parametrize("norm_first", [False, True])
@torch.no_grad()
def test_a_layer_that_runs_as_one_op_is_looked_into(norm_first):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=norm_first).eval()
    attention, padding = layer.self_attn, torch.arange(4) >= torch.tensor([[3], [2]])

    def candidate(x):
        h = layer.norm1(x) if norm_first else x
        qkv = F.linear(h, attention.in_proj_weight, attention.in_proj_bias)
        q, k, v = qkv.view(2, 4, 3, 2, 4).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, ~padding[:, None, None])
        x = x + attention.out_proj(mixed.transpose(1, 2).flatten(2))
        h = layer.norm2(x) if norm_first else (x := layer.norm1(x))
        active = F.gelu(layer.linear1(h))
        x = x + layer.linear2(active)
        return x if norm_first else layer.norm2(x)

    report = opdiff.diff(lambda x: layer(x, src_key_padding_mask=padding), candidate, draw(2, 4, 8))
    assert named(report) == ("active", None), report


def test_a_detach_just_before_the_loss_is_an_origin():
    def candidate(x):
        penalty = (x * x).sum().detach()
        return x.sin().sum() + penalty

    x = draw(4, 8).requires_grad_()
    report = BACKWARD.diff(lambda x: (x.sin() + x.square()).sum(), candidate, x)
    assert report.culprit.origin.source.code.startswith("penalty"), report


def test_an_offset_of_large_numbers_is_not_called_a_scale():
    times = torch.arange(9) + 2**40
    assert relation(times, times + 1) == ("the reference's plus 1", {"offset": 1.0})
    assert relation(x := draw(9).double(), x * 1.000002)[0] == "the reference's times 1.000002"


def test_padding_that_the_loss_ignores_is_not_on_the_way_to_it():
    def padded(x, labels):
        hidden = F.pad(x, (0, 0, 2, 0), value=0.3).tanh()
        logits = hidden * hidden.sigmoid()
        return F.cross_entropy(logits, F.pad(labels, (2, 0), value=-100))

    def plain(x, labels):
        return F.cross_entropy(F.gelu(x.tanh()), labels)

    report = opdiff.diff(plain, padded, draw(4, 8), torch.arange(4))
    assert named(report)[0] == "logits", report


def test_a_fair_slice_of_the_first_call_is_not_blamed_for_a_later_call():
    class Running(nn.Module):
        def forward(self, tokens, state):
            hidden = F.embedding(tokens, WORDS).sin().cumsum(1) + state
            return hidden.tanh(), hidden[:, -1:]

    def in_pieces(model, state):
        first, state = model(TOKENS[:, :4], state)
        outputs = [first]
        for at in (4, 5):
            output, state = model(TOKENS[:, at - 1 : at], state)
            outputs.append(output)
        return torch.cat(outputs, 1)

    report = opdiff.diff(
        lambda model, state: model(TOKENS, state)[0], in_pieces, Running(), draw(8)
    )
    assert named(report)[0] == "hidden", report


def test_a_mask_that_lets_padding_in_is_the_origin_rather_than_what_it_lets_in():
    import transformers
    from pairs import padded

    config = transformers.GPT2Config(n_layer=1, vocab_size=5000)
    model = transformers.GPT2LMHeadModel(config).eval().requires_grad_(False)
    rows = [torch.randint(1000, 5000, (length,)) for length in (10, 13, 31)]
    report = opdiff.diff(
        lambda: padded.reference(model, rows), lambda: padded.candidate(model, rows, "mask")
    )
    assert report.culprit.origin.source.code.endswith("# bug: mask"), report
