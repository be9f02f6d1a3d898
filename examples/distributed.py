"""Trains a small model on each rank of a job, or in one process on the whole batch.

torchrun --standalone --nproc-per-node 2 -m opdiff record -o good examples/distributed.py ddp
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn


def parallelised(model, style):
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    if style == "fsdp":
        from torch.distributed.fsdp import fully_shard

        return fully_shard(model, mesh=mesh)
    if style == "tp":
        from torch.distributed.tensor import parallel

        plan = {"1": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
        return parallel.parallelize_module(model, mesh, plan)
    return nn.parallel.DistributedDataParallel(model)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("style", choices=["single", "ddp", "fsdp", "tp"])
    parser.add_argument("--stale", action="store_true", help="rank 1 has an outdated setting")
    given = parser.parse_args()
    torch.manual_seed(0)
    model = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
    batches = torch.randn(2, 8, 16)
    if given.stale and os.environ.get("RANK") == "1":
        model[2].approximate = "tanh"
    if given.style != "single":
        dist.init_process_group("gloo")
        model = parallelised(model, given.style)
    if given.style in ("ddp", "fsdp"):
        batches = batches.chunk(dist.get_world_size(), dim=1)[dist.get_rank()]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        nn.functional.mse_loss(model(batch), batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
