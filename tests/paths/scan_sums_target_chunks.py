"""A chunked state-space scan sums its chunk-to-chunk decays over the receiving chunk instead of the
sending one, so states never travel. From https://github.com/huggingface/transformers/pull/47250."""

import sys

import torch
import torch.nn.functional as F
from torch import nn


def recurrent(x, a, b, c):
    state, outputs = torch.zeros(3, 6, 7), []
    for t in range(len(x)):
        state = a[t].exp()[:, None, None] * state + x[t][..., None] * b[t]
        outputs.append(state @ c[t])
    return torch.stack(outputs)


def decays(a):
    total = a.cumsum(-1)
    return (total[..., :, None] - total[..., None, :]).exp().tril()


def chunked(x, a, b, c, carry):
    x, a, b, c = (t.unflatten(0, (-1, 4)) for t in (x, a, b, c))
    a = a.permute(2, 0, 1)
    within = decays(a)
    local = torch.einsum("hcls,cls,cshp->clhp", within, c @ b.mT, x)
    states = torch.einsum("hcs,csn,cshp->hcpn", within[:, :, -1], b, x)
    states = torch.cat([torch.zeros_like(states[:, :1]), states], 1)
    entering = carry(decays(F.pad(a.sum(-1), (1, 0))), states)[:, :-1]
    carried = torch.einsum("hcpn,cln,hcl->clhp", entering, c, a.cumsum(-1).exp())
    return (local + carried).flatten(0, 1)


def over_columns(decay, states):
    return (decay[..., None, None] * states[:, None]).sum(2)


def over_rows(decay, states):
    terms = decay[..., None, None] * states[:, :, None]  # culprit
    return terms.sum(2)  # culprit


@torch.no_grad()
def mixer(scan, *options):
    torch.manual_seed(0)
    project, norm, out = nn.Linear(16, 53), nn.RMSNorm(18), nn.Linear(18, 16)
    x, gate, b, c, dt = project(torch.randn(16, 16)).split([18, 18, 7, 7, 3], -1)
    dt = F.softplus(dt - 2)
    x = F.silu(x).unflatten(1, (3, 6)) * dt[..., None]
    y = scan(x, -dt * torch.tensor([0.5, 1.0, 2.0]), b, c, *options)
    return out(norm(y.flatten(1) * F.silu(gate)))


def reference():
    return mixer(recurrent)


def fixed():
    return mixer(chunked, over_columns)


def candidate():
    return mixer(chunked, over_rows)


if __name__ == "__main__":
    print(globals()[sys.argv[1]]())
