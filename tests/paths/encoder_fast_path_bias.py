"""In eval mode without gradients, TransformerEncoderLayer takes a fused path that reads an additive
attention bias as a boolean mask. This is torch's own bug; `fixed` serves with that path switched
off. From pytorch/pytorch#118628 (cause in #107084)."""

import torch
from torch import nn


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 32)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(32, 4, 64, 0.0, batch_first=True) for _ in range(2)
        )
        self.head = nn.Linear(32, 5)

    def forward(self, ids):
        places = torch.arange(ids.shape[1])
        bias = -0.25 * (places[:, None] - places).abs()
        h = self.embed(ids)
        for layer in self.layers:
            h = layer(h, src_mask=bias)  # culprit
        return self.head(h)


def setup():
    torch.manual_seed(0)
    return Tagger(), torch.randint(50, (3, 9))


def serve(model, ids):
    with torch.no_grad():
        return model.eval()(ids)


def reference():
    model, ids = setup()
    return model.train()(ids).detach()


def fixed():
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        return serve(*setup())
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


def candidate():
    return serve(*setup())
