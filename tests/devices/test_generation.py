import contextlib
from pathlib import Path

import pytest
import torch
import transformers
from faults import planted, scaled
from support import assert_match, blamed, call_cli, trace_of
from torch import nn

import opdiff


class Speaker(nn.Module):
    """Its tokens 0 and 1 tie in its third call, but for `nudge`."""

    def __init__(self, nudge):
        super().__init__()
        self.words, self.head = nn.Embedding(10, 8), nn.Linear(8, 10)
        self.register_buffer("third", torch.tensor([20.0, 20.0, *[0] * 8]))
        self.register_buffer("nudge", torch.tensor([0, nudge, *[0] * 8]))

    def forward(self, token, step):
        logits = self.head(self.words(token).tanh())
        return logits * (step != 2) + (self.third + self.nudge) * (step == 2)


def speak(nudge):
    model, token, said = Speaker(nudge), torch.tensor([3]), []
    for step in range(6):
        token = model(token, step).argmax(-1)
        said.append(int(token))
    return said


def test_the_first_differing_token_and_its_margin():
    report = opdiff.compare(trace_of(speak, -0.25), trace_of(speak, 0.5))
    assert report.to_dict()["first_differing_token"] == {
        "step": 0,
        "call": 2,
        "row": 0,
        "reference": 0,
        "candidate": 1,
        "reference_margin": 0.25,
        "candidate_margin": 0.5,
    }
    assert "First differing token: number 2" in str(report)


def following(reference, program, *args):
    torch.manual_seed(0)
    with opdiff.record("followed.h5", follow=reference):
        return program(*args)


def test_following_keeps_later_tokens_the_references():
    torch.manual_seed(0)
    said = speak(-1e-5)
    assert following(trace_of(speak, -1e-5), speak, 1e-5) == said
    with opdiff.open("followed.h5") as trace:
        assert [op.name for op in trace].count("opdiff.followed") == 1
        assert "in 6 choices, and would have made 1 of them otherwise" in trace.remarks[0]
    assert_match(opdiff.check("followed.h5"))


def route(dtype):
    scores = torch.tensor([[-1.0, 3.001, 3.002, 5.0]]).to(dtype).requires_grad_()
    weights, experts = (scores - torch.tensor([0, 3, 3 + 5e-4, 0])).topk(2)
    (weights * torch.randn(4, 2)[experts].sum(-1)).sum().backward()
    return experts, scores.grad


def test_following_a_router_sends_gradients_to_the_references_experts():
    assert route(torch.bfloat16)[0].tolist() == [[3, 1]]
    reference = trace_of(route, torch.float32)
    experts, gradient = following(reference, route, torch.bfloat16)
    assert experts.tolist() == [[3, 2]]
    assert gradient[0].nonzero().flatten().tolist() == [2, 3]
    assert_match(opdiff.compare(reference, "followed.h5"))


def test_a_reference_without_choices_is_a_clear_error(capfd, monkeypatch):
    Path("script.py").write_text("")
    reference = trace_of(torch.ones, 2)
    for path, message in ((reference, "no choice to follow"), ("none.h5", "does not exist")):
        done = call_cli(capfd, monkeypatch, "record", "-o", "t.h5", "--follow", path, "script.py")
        assert (done.returncode, message in done.stderr) == (2, True)
        assert not Path("t.h5").exists()


def generate(dtype, path, *, layers, tokens, fault_at=None, follow=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2", dtype=dtype, n_layer=layers
    )
    calls, fault = [], contextlib.ExitStack()

    def plant(*_):
        if len(calls) == fault_at:
            fault.enter_context(planted("tanh", scaled(0.05)))
        calls.append(1)

    model.register_forward_pre_hook(plant)
    model.register_forward_hook(lambda *_: fault.close())
    prompt = torch.tensor([[464, 3139, 286, 4881, 318]])
    with opdiff.record(path, follow=follow):
        model.generate(prompt, max_new_tokens=tokens, min_new_tokens=tokens, pad_token_id=0)
    return path


@pytest.mark.slow
@pytest.mark.parametrize("follows", [False, True])
def test_a_fault_at_token_20_of_distilgpt2_is_named_with_its_token(follows):
    size = {"layers": 6, "tokens": 32}
    reference = generate(torch.float32, "fp32.h5", **size)
    follow = reference if follows else None
    candidate = generate(torch.bfloat16, "bf16.h5", fault_at=20, follow=follow, **size)
    report = opdiff.compare(reference, candidate)
    assert blamed(report) == ("aten.tanh", "kernel")
    assert (report.culprit.call, report.culprit.module) == (20, "transformer.h.0.mlp.act")
    assert "call 20 of the model" in str(report)
    # In one call the logits' common offset is near zero, and rounding leaves them over 25% apart.
    assert not follows or {each.cause for each in report.findings[1:]} <= {"precision"}, report
