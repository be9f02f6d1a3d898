"""The mean negative log-likelihood over more than 65504 pixels keeps its total and its count in
float16, where they overflow, although the mean itself is near one. Reported for CUDA in
pytorch/pytorch#29429; the CPU kernel does the same."""

import torch
from torch import nn

REFERENCE = "cpu"
CANDIDATE = "cpu+fp16"
PHASE = "forward"
CULPRIT_OPS = ("aten.nll_loss2d_forward",)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(1, 4, 3, padding=1)
        self.classify = nn.Conv2d(4, 3, 1)

    def forward(self, image, labels):
        h = torch.relu(self.stem(image))
        log_probs = self.classify(h).log_softmax(1)
        fit = nn.functional.nll_loss(log_probs, labels)  # culprit
        return fit + 0.1 * h.mean()


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(2, 1, 192, 192), torch.randint(0, 3, (2, 192, 192)))
