"""A head leaves autocast to multiply in float32, but torch.compile traces its backward under the
outer autocast, so the head's gradient is computed in bfloat16. This is torch's own default;
`fixed` switches it off. From pytorch/pytorch#179804."""

import torch
import torch._functorch.config
import torch.nn.functional as F
from torch import nn

SLIGHT = True


class Float32Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(40, 32) / 6)

    def forward(self, h):
        with torch.autocast("cpu", enabled=False):
            return h.float() @ self.weight.T  # culprit


def setup():
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(16, 32), nn.GELU())
    return body, Float32Head(), torch.randn(24, 16), torch.randint(40, (24,))


def step(body, head, x, labels):
    with torch.autocast("cpu", torch.bfloat16):
        logits = head(body(x))  # culprit
    loss = F.cross_entropy(logits, labels)
    loss.backward()
    return loss.detach(), head.weight.grad


def compiled_step():
    torch.compiler.reset()
    body, head, x, labels = setup()
    return step(body, torch.compile(head, backend="aot_eager"), x, labels)


def reference():
    return step(*setup())


def fixed():
    with torch._functorch.config.patch(backward_pass_autocast="off"):
        return compiled_step()


def candidate():
    return compiled_step()
