"""Small distributed programs. `Setting` holds what one recording of them does differently."""

import contextlib
import dataclasses
import os
import signal

import torch
import torch.distributed as dist
import torch.nn.functional as F
from parallel_programs import by_hand  # noqa: F401  (`prepared` finds it by name)
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

WIDTH, BATCH, LENGTH, HEAD = 24, 12, 5, 2
aten = torch.ops.aten


@dataclasses.dataclass(frozen=True)
class Setting:
    """`fault` is an op whose first result in `step` is 1% too large on `rank`."""

    dtype: str = "float32"
    fault: str = ""
    rank: int = 1
    step: int = 1
    steps: int = 2
    variant: str = ""

    def has(self, variant):
        return variant in self.variant.split()


def own_rank():
    return dist.get_rank() if dist.is_initialized() else 0


class Fault(TorchDispatchMode):
    """Entered before the recording, so that it stands for a wrong kernel."""

    def __init__(self, setting):
        super().__init__()
        self.setting, self.is_armed = setting, False

    def begin_step(self, step):
        self.is_armed = (own_rank(), step) == (self.setting.rank, self.setting.step)

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind.__module__.startswith("torch.distributed") for kind in types):
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        if self.is_armed and func.overloadpacket.__name__ == self.setting.fault:
            wrong = result
            if func.namespace == "c10d":
                dist.Work.unbox(result[1]).wait()
                wrong = result[0][0]
            if type(wrong) in (torch.Tensor, nn.Parameter) and not wrong.is_meta:
                wrong.mul_(float("nan") if self.setting.has("nan") else 1.01)
                self.is_armed = False
        return result


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.mix = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        h = self.norm(x)
        projections = self.query, self.key, self.value
        q, k, v = (each(h).unflatten(-1, (-1, HEAD)).transpose(1, 2) for each in projections)
        x = x + self.mix(((q @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2))
        h = F.gelu(self.up(x))
        return x + self.down(h)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.head = Block(), nn.Linear(WIDTH, 5)

    def forward(self, x):
        return self.head(self.block(x))


class Branches(nn.Module):
    """Compiled, its gradients come in another order, and DDP then rebuilds other buckets."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = F.gelu(layer(x))
        return x


def ddp(model, setting):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    if setting.has("compiled_inside"):
        model = torch.compile(model, backend="aot_eager")
    model = nn.parallel.DistributedDataParallel(
        model,
        bucket_cap_mb=0.004 if setting.has("small_buckets") else 25,
        gradient_as_bucket_view=setting.has("bucket_views"),
        find_unused_parameters=setting.has("find_unused"),
    )
    if setting.has("hook"):
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    if setting.has("sum_hook"):
        model.register_comm_hook(None, _summing_hook)
    return _compiled(model, setting)


def _compiled(model, setting):
    """If `miscompiled`, rank 1 alone scales a result by 1.01."""
    if not setting.has("compiled"):
        return model
    backend = "inductor" if setting.has("inductor") else "aot_eager"
    if setting.has("miscompiled") and own_rank() == 1:
        from compiled_support import scaling

        op = aten.gelu_backward if setting.has("backward") else aten.gelu
        backend = scaling(op.default, 1.01)
    return torch.compile(model, backend=backend)


def _summing_hook(_state, bucket):
    future = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
    return future.then(lambda done: done.value()[0])


def fsdp(model, setting, mesh=None):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    options = {"mp_policy": policy} if setting.has("mixed") else {}
    if setting.has("checkpoint"):
        model.block = checkpoint_wrapper(model.block)
    mesh = mesh or dist.init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model.block, mesh=mesh, **options)
    return _compiled(fully_shard(model, mesh=mesh, **options), setting)


def tp(model, setting, mesh=None):
    from torch.distributed.tensor import parallel

    plan = {name: parallel.ColwiseParallel() for name in ("query", "key", "value", "up")}
    plan |= {name: parallel.RowwiseParallel() for name in ("mix", "down")}
    mesh = mesh or dist.init_device_mesh("cpu", (dist.get_world_size(),))
    parallel.parallelize_module(model.block, mesh, plan)
    return _compiled(model, setting)


def fsdp_and_tp(model, setting):
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
    return fsdp(tp(model, setting, mesh["model"]), setting, mesh["data"])


def single(model, _setting):
    return model


def _own_rows(batch, style, setting):
    if setting.has("same_rows"):
        return batch.chunk(2)[0].clone()
    if style in (single, tp):
        return batch
    rank, size = dist.get_rank(), dist.get_world_size()
    rank, size = (rank // 2, 2) if style is fsdp_and_tp else (rank, size)
    return (batch[rank::size] if setting.has("interleaved") else batch.chunk(size)[rank]).clone()


def _optimizer(parameters, setting):
    if setting.has("adam"):
        rate = 1.1e-2 if setting.has("other_rate") else 1e-2
        return torch.optim.Adam(parameters, lr=rate, foreach=setting.has("foreach"))
    return torch.optim.SGD(parameters, lr=0.1)


def training(style, setting, fault):
    """Returns the part to record, which returns what the program computed."""
    if setting.has("compiled"):
        torch.compiler.reset()
    torch.manual_seed(0)
    dtype = getattr(torch, setting.dtype)
    model = (Branches() if setting.has("branches") else Model()).to(dtype)
    batches = [torch.randn(BATCH, LENGTH, WIDTH).to(dtype) for _ in range(setting.steps)]
    batches = [_own_rows(batch, style, setting) for batch in batches]
    is_odd = own_rank() == setting.rank
    if setting.has("other_data") and is_odd:
        batches[setting.step][0, 0, 0] += 1
    if setting.has("other_eps") and is_odd:
        model.block.norm.eps = 1e-2

    def train():
        wrapped = style(model, setting)
        optimizer = _optimizer(wrapped.parameters(), setting)
        for step, batch in enumerate(batches):
            fault.begin_step(step)
            if setting.has("no_sync"):
                with getattr(wrapped, "no_sync", contextlib.nullcontext)():
                    wrapped(batch * 2).square().mean().backward()
            output = wrapped(batch)
            if setting.has("extra_op") and is_odd and step == setting.step:
                output = output * 1.01
            if setting.has("killed") and is_odd and step == setting.step:
                os.kill(os.getpid(), signal.SIGKILL)
            loss = output.square().mean()
            loss.backward()
            if setting.has("clip"):
                nn.utils.clip_grad_norm_(wrapped.parameters(), 0.1)
            if setting.has("no_step"):
                break
            optimizer.step()
            optimizer.zero_grad()
        return [getattr(p, "_local_tensor", p).detach() for p in wrapped.parameters()]

    return train


def collectives(setting, fault):
    from torch.distributed import _functional_collectives as functional

    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)
    x = torch.randn(size * 16, 24).to(getattr(torch, setting.dtype))
    ends = dist.new_group([0, size - 1])

    def run():
        fault.begin_step(setting.step)
        h, world = x.tanh(), dist.group.WORLD
        # Waiting for these where they are issued would never end.
        received = torch.empty_like(h)
        works = [dist.isend(h, (rank + 1) % size), dist.irecv(received, (rank - 1) % size)]
        for work in works:
            work.wait()
        total = received.sin()
        is_odd = setting.has("max") or (setting.has("max_on_one") and rank == setting.rank)
        dist.all_reduce(total, dist.ReduceOp.MAX if is_odd else dist.ReduceOp.SUM)
        flat = total.flatten().cos()
        for work in [dist.all_reduce(part, async_op=True) for part in flat.chunk(4)]:
            work.wait()
        shared = flat.exp() if rank == size - 1 else torch.empty_like(flat)
        dist.broadcast(shared, size - 1)
        parts = [torch.empty_like(shared) for _ in range(size)]
        dist.all_gather(parts, shared * (rank + 1))
        piece = torch.empty_like(shared)
        dist.reduce_scatter_tensor(piece, torch.cat(parts))
        mixed = torch.empty_like(piece)
        dist.all_to_all_single(mixed, piece.sqrt())
        dist.gather(mixed, parts if rank == 0 else None, 0)
        dist.scatter(piece, parts[::-1] if rank == 0 else None, 0)
        dist.reduce(summed := piece.log(), 0)
        dist.barrier()
        if rank in (0, size - 1):
            dist.all_reduce(piece, group=ends)
        h = functional.all_gather_tensor(
            functional.all_reduce(piece, "avg", world) * h[0, 0], 0, world
        )
        h = functional.reduce_scatter_tensor(h.abs(), "sum", 0, world).sigmoid()
        return [h, summed] if rank == 0 else [h]

    return run


def late_rank(setting, _fault):
    """Rank 0 computes on while rank 1 has yet to join the all-reduce, and tells it when to."""
    x, store = torch.full((4,), dist.get_rank() + 1.0), dist.distributed_c10d._get_default_store()

    def run():
        if dist.get_rank() == 1:
            store.wait([key := f"go {setting.variant}"])
            store.delete_key(key)
        work = dist.all_reduce(total := x * 2, async_op=True)
        other = (total if setting.has("impatient") else x).sin()
        if dist.get_rank() == 0:
            store.set(f"go {setting.variant}", "")
        work.wait()
        return [other, total + 1]

    return run


def pipeline(setting, fault):
    """Activations go down the ranks, so rank 0's ops come last although it runs the fewest."""
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)
    layer, x = nn.Linear(WIDTH, WIDTH), torch.randn(BATCH, WIDTH)

    def run():
        fault.begin_step(setting.step)
        h = x.clone()
        if rank < size - 1:
            dist.recv(h, None if setting.has("anyone") else rank + 1)
        for _ in range(1 + 8 * rank):
            h = layer(h).detach().tanh()
        h = F.softplus(h, beta=2.0 if setting.has("other_beta") and rank == 0 else 1.0)
        if rank:
            dist.send(h, rank - 1)
        return [h]

    return run


def prepared(program, setting):
    """The part to record, and what to enter before the recording."""
    fault, chosen = Fault(setting), globals()[program]
    is_style = chosen in (single, ddp, fsdp, tp, fsdp_and_tp)
    run = training(chosen, setting, fault) if is_style else chosen(setting, fault)
    return run, fault if setting.fault else contextlib.nullcontext()
