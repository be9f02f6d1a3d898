"""A checkpoint holds the bfloat16 weights and Adam's moments but not the float32 master weights,
which a resumed run rebuilds from the rounded ones. From TensorAuto/OpenTau#185."""

import io

import torch
import torch.nn.functional as F
from torch import nn


class Trainer:
    def __init__(self):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(12, 24), nn.GELU(), nn.Linear(24, 3)).bfloat16()
        self.masters = [p.detach().float() for p in self.model.parameters()]
        self.optimizer = torch.optim.Adam(self.masters, lr=2e-4)

    def fit(self, batches):
        for x, y in batches:
            F.cross_entropy(self.model(x).float(), y).backward()
            for live, master in zip(self.model.parameters(), self.masters, strict=True):
                master.grad, live.grad = live.grad.float(), None
            self.optimizer.step()
            for live, master in zip(self.model.parameters(), self.masters, strict=True):
                live.data.copy_(master)
        return tuple(self.masters)


def data():
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(6, 8, 12, generator=generator).bfloat16()
    return list(zip(inputs, torch.randint(3, (6, 8), generator=generator), strict=True))


def restart(batches):
    old, file = Trainer(), io.BytesIO()
    old.fit(batches)
    torch.save([old.model.state_dict(), old.optimizer.state_dict(), old.masters], file)
    file.seek(0)
    new, (weights, moments, masters) = Trainer(), torch.load(file)
    new.model.load_state_dict(weights)
    new.optimizer.load_state_dict(moments)
    return new, masters


def reference():
    return Trainer().fit(data())


def fixed():
    batches = data()
    trainer, saved = restart(batches[:3])
    for master, value in zip(trainer.masters, saved, strict=True):
        master.copy_(value)
    return trainer.fit(batches[3:])


def candidate():
    batches = data()
    trainer, _ = restart(batches[:3])
    for master, live in zip(trainer.masters, trainer.model.parameters(), strict=True):
        master.copy_(live.detach().float())  # culprit
    return trainer.fit(batches[3:])
