"""Tensor, sequence and expert parallelism written by hand, and each model in one process."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import opdiff

WIDTH, LENGTH, EXPERTS = 16, 12, 4


def mine(tensor, dim=0):
    return tensor.chunk(dist.get_world_size(), dim)[dist.get_rank()]


class Summed(torch.autograd.Function):
    @staticmethod
    def forward(_, x, op):
        x = x.clone()
        dist.all_reduce(x, op)
        return x

    @staticmethod
    def backward(_, gradient):
        return gradient, None


class Shared(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.view_as(x)

    @staticmethod
    def backward(_, gradient):
        gradient = gradient.clone()
        for work in [dist.all_reduce(half, async_op=True) for half in gradient.chunk(2)]:
            work.wait()
        return gradient


class Gathered(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        pieces = [torch.empty_like(x) for _ in range(dist.get_world_size())]
        dist.all_gather(pieces, x)
        return torch.cat(pieces)

    @staticmethod
    def backward(_, gradient):
        own = torch.empty_like(mine(gradient))
        dist.reduce_scatter_tensor(own, gradient.contiguous())
        return own


class Exchanged(torch.autograd.Function):
    @staticmethod
    def forward(context, x, arriving, leaving):
        context.counts = leaving, arriving
        out = x.new_empty(sum(arriving), x.shape[1])
        dist.all_to_all_single(out, x.contiguous(), arriving, leaving)
        return out

    @staticmethod
    def backward(context, gradient):
        return Exchanged.apply(gradient, *context.counts), None, None


def mlp(_, x, up, down, bias):
    return F.linear(F.gelu(F.linear(x, up)), down, bias).tanh()


def tensor_parallel(has, x, up, down, bias):
    if has("first_shard"):
        up, down = up[: len(up) // dist.get_world_size()], mine(down, 1)
    elif has("inside"):
        up, down = mine(up), mine(down, 1)
    hidden = F.gelu(F.linear(x if has("unshared") else Shared.apply(x), up))
    if has("bias"):
        return Summed.apply(F.linear(hidden, down, bias), dist.ReduceOp.SUM).tanh()
    partial = F.linear(hidden, down)
    if has("unreduced"):
        return (partial + bias).tanh()
    total = Summed.apply(partial, dist.ReduceOp.AVG if has("averaged") else dist.ReduceOp.SUM)
    if has("short") and dist.get_rank():
        return total + bias
    return (total + bias).tanh()


def attention(_, x, query, key):
    x = x + (torch.arange(len(x))[:, None] / LENGTH).to(x.dtype)
    x = x - x.mean(0)
    return (x @ query @ (x @ key).T).softmax(-1) @ x


def sequence_parallel(has, x, query, key):
    start = 0 if has("restart") else dist.get_rank() * len(x)
    positions = torch.arange(start, start + len(x))
    x = x + (positions[:, None] / LENGTH).to(x.dtype)
    x = x - (x if has("local_norm") else Gathered.apply(x)).mean(0)
    whole = Gathered.apply(x)
    return (x @ query @ (whole @ key).T).softmax(-1) @ whole


def mixture(_, x, router, experts):
    gate, chosen = (x @ router).softmax(-1).max(-1)
    return torch.einsum("tw,twv->tv", x, experts[chosen]).tanh() * gate[:, None]


def expert_parallel(has, x, router, experts):
    gate, chosen = (x @ router).softmax(-1).max(-1)
    order = chosen.argsort(stable=True)
    leaving = torch.bincount(chosen // len(experts), minlength=dist.get_world_size())
    arriving = torch.empty_like(leaving)
    dist.all_to_all_single(arriving, leaving)
    counts = arriving.tolist(), leaving.tolist()
    tokens = Exchanged.apply(x[order], *counts)
    which = Exchanged.apply(chosen[order, None], *counts)[:, 0] % len(experts)
    done = torch.zeros_like(tokens)
    for number, expert in enumerate(experts):
        done[which == number] = (tokens[which == number] @ expert).tanh()
    back = Exchanged.apply(done, *counts[::-1])
    restored = back[order if has("misplaced") else order.argsort()]
    return restored * gate[:, None]


def stages(_, x, first, second):
    return (x @ first).tanh() @ second


def pipelined(has, x, first, second):
    """On the way, the rows pass through each kind of collective that the other programs lack."""
    rank, size = dist.get_rank(), dist.get_world_size()
    rows, out = torch.empty_like(mine(x)), torch.empty_like(x)
    dist.scatter(rows, list(x.chunk(size)) if rank == 0 else None, 0)
    term = torch.zeros_like(x)
    mine(term).copy_((rows @ first).tanh())
    dist.reduce(term, 0)
    if rank == 0:
        dist.send(term, 1)
    elif rank == 1:
        dist.recv(term, None if has("anyone") else 0)
    dist.broadcast(term, 1)
    dist.all_gather_into_tensor(out, mine(term) @ second, async_op=True).wait()
    return out


def energy(_, x):
    return x.square().sum()


def split_energy(has, x):
    total = x.square().sum()
    if not has("unreduced"):
        dist.all_reduce(total, dist.ReduceOp.AVG if has("averaged") else dist.ReduceOp.SUM)
    return total


def projection(_, x, weight, bias):
    """Each rank keeps its columns. Under a plain sum, their gradients are alike on all ranks."""
    F.linear(x.detach(), weight, bias).sum().backward()


def per_row(_, x, weight):
    """A mean over the rows, so the ranks' gradients must be averaged."""
    return F.linear(x.detach(), weight).square().mean()


ROWS, SQUARE = (LENGTH, WIDTH), (WIDTH, WIDTH)
# Both forms, then each tensor's shape and the dimension along which the ranks split it.
PROGRAMS = {
    "tensor": (
        mlp,
        tensor_parallel,
        [(ROWS, None), ((24, WIDTH), 0), ((WIDTH, 24), 1), ((WIDTH,), None)],
    ),
    "sequence": (attention, sequence_parallel, [(ROWS, 0), (SQUARE, None), (SQUARE, None)]),
    "expert": (
        mixture,
        expert_parallel,
        [(ROWS, 0), ((WIDTH, EXPERTS), None), ((EXPERTS, *SQUARE), 0)],
    ),
    "stages": (stages, pipelined, [(ROWS, None), (SQUARE, None), (SQUARE, None)]),
    "columns": (projection, projection, [(ROWS, None), (SQUARE, 0), ((WIDTH,), 0)]),
    "data": (per_row, per_row, [(ROWS, 0), (SQUARE, None)]),
    "energy": (energy, split_energy, [(ROWS, 0)]),
}


class Model(nn.Module):
    def __init__(self, function, weights):
        super().__init__()
        self.function, self.weights = function, nn.ParameterList(weights)

    def forward(self, has, x):
        return self.function(has, x, *self.weights)


def by_hand(setting, fault):
    """Returns the part to record: the job's where there is one, and else the single process's."""
    program = setting.variant.split()[0]
    whole, parallel, layouts = PROGRAMS[program]
    has, is_job = setting.has, dist.is_initialized()
    torch.manual_seed(0)
    tensors = [(torch.randn(shape) / 3).to(getattr(torch, setting.dtype)) for shape, _ in layouts]
    dims = [dim if is_job and not has("inside") else None for _, dim in layouts]
    tensors = [t if d is None else mine(t, d).clone() for t, d in zip(tensors, dims, strict=True)]
    x, *weights = (nn.Parameter(tensor, has("backward") or has("columns")) for tensor in tensors)
    function = parallel if is_job else whole
    model = Model(function, weights)
    optimizer = torch.optim.SGD(weights, lr=0.1) if has("train") else None

    def run():
        fault.begin_step(setting.step)
        out = model(has, x) if has("module") else function(has, x, *weights)
        if has("backward"):
            (out.float().square().sum() if out.dim() else out).backward()
            for weight, dim in zip(weights, dims[1:], strict=True):
                if dims[0] is not None and dim is None and not has("unsynced"):
                    dist.all_reduce(weight.grad)
                    if has("divided"):
                        weight.grad /= dist.get_world_size()
        if has("named"):
            opdiff.result("out", out)
            opdiff.result("gradients", [tensor.grad for tensor in (x, *weights)])
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()

    return lambda: [run() for _ in range(setting.steps if optimizer else 1)]
