"""Sound pairs of traces that differ, so that comparing them replays ops and finds a culprit."""

import contextlib
import os
import runpy
import subprocess
import sys
import tarfile
from pathlib import Path
from types import SimpleNamespace

import faults
import torch
from torch import distributed, nn
from torch.nn import functional

import opdiff

DUMPS = Path(__file__).parents[2] / "tests/importing/dumps.tar.xz"
DUMP_PAIRS = [
    ("tensor-mix", "tensor-mix-noise-tanh"),
    ("tensor-L1-many", "tensor-L1-many-seed"),
    ("statistics-mix", "statistics-mix-noise-tanh"),
    ("statistics-L1-ranks", "statistics-L1-ranks"),
]


def images(dtype):
    layers = nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Tanh(), nn.MaxPool2d(2)
    more = nn.Upsample(scale_factor=2.0), nn.ConvTranspose2d(4, 2, 2), nn.AdaptiveAvgPool2d(3)
    model = nn.Sequential(*layers, *more, nn.ZeroPad2d(1)).to(dtype)
    x = torch.randn(2, 2, 8, 8).to(dtype)
    return lambda: model(x).square().sum().backward()


def text(dtype):
    table, head, norm = (
        m.to(dtype) for m in (nn.Embedding(9, 16), nn.Linear(16, 9), nn.LayerNorm(16))
    )
    optimizer, ids = torch.optim.SGD(head.parameters(), 0.1, foreach=True), torch.randint(9, (2, 6))

    def run():
        x = norm(table(ids)).tanh()[:, None]
        x = functional.scaled_dot_product_attention(x, x, x, is_causal=True)
        logits = head(functional.dropout(x)).flatten(0, 2)
        functional.cross_entropy(logits, ids.flatten()).backward()
        optimizer.step()

    return run


def assorted(dtype):
    x, scaler = torch.randn(12, 12).to(dtype), torch.amp.GradScaler("cpu")
    weight = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)

    def run():
        cache = torch.zeros(12, 128, dtype=dtype)
        cache[:, :12] = x.tanh()
        cache[:, 12:24] = x @ x
        chosen = cache.topk(3).indices
        y = cache.gather(1, chosen).repeat(1, 2) + torch.arange(6) * torch.eye(12, 6)
        torch.bincount(chosen.flatten())
        torch.cat([y, y])[y.argmax(0)].softmax(-1).cumsum(0).sum().item()
        torch.linalg.svd(x.float())
        torch.fft.irfft(torch.fft.rfft(y.float()))
        scaler.scale(weight.exp().sum()).backward()
        scaler.step(optimizer)

    return run


def indexing(dtype):
    """Kernels that take indices, and backward kernels, which trust their arguments most."""
    x = torch.randn(4, 3, 6, 6).to(dtype).requires_grad_()
    classes, rows = torch.randint(3, (4, 6, 6)), torch.tensor([2, 0, 3])

    def run():
        y = functional.pad(x.tanh(), (1, 1, 1, 1), "replicate")
        y = functional.avg_pool2d(functional.adaptive_max_pool2d(y, 7), 2, 1)
        y = y.index_add(0, rows, y.index_select(0, rows)).scatter(1, classes[:, None], 0.5)
        flat = y.flatten(1).index_put((rows,), y[0].flatten())
        bags = functional.embedding_bag(rows, flat.detach(), torch.tensor([0, 2]))
        loss = functional.cross_entropy(y, classes, reduction="none").sum()
        (loss + flat.take(rows).sum() + bags.sum()).backward()

    return run


def large(dtype):
    """Large enough to be screened and judged in slabs."""
    x, weight = torch.randn(136, 1024).to(dtype), torch.randn(1024, 8).to(dtype)
    return lambda: functional.layer_norm(x.tanh() + x[0], (1024,)).softmax(-1) @ weight


def repeated(dtype):
    """Ops of one form, which are judged as a batch, and a kernel outside the dispatcher."""
    x, weight = torch.randn(4, 2, 4, 4).to(dtype), torch.randn(2, 2, 3, 3).to(dtype)
    rows = torch.tensor([2, 0, 3, 1])

    def run():
        y, cache = x, torch.empty(6, 32, dtype=dtype)
        for step in range(4):
            y = functional.avg_pool2d(functional.conv2d(y, weight, padding=2), 3, 1)
            y = functional.layer_norm((y @ x).tanh(), (4,)).softmax(-1).index_select(0, rows)
            y = torch.where(y > 0.2, y, y.flip(0)).mul_(2)
            cache[step] = torch.cat([y, y]).sum(0).flatten()
        with opdiff.opaque("triton::negate", y):
            out = torch.empty(y.shape)
            out.numpy()[:] = -y.float().numpy()
        torch.use_deterministic_algorithms(True)  # so that `empty` holds NaNs, and never zeros
        half = torch.empty(y.shape)
        torch.use_deterministic_algorithms(False)
        half.numpy()[:2] = out.numpy()[:2]
        return half[:2].sum() + cache[:4].sum()

    return run


def made(dtype):
    """Buffers that are stored as recipes: of each operation, in a chain, and patched."""
    x, row = torch.randn(128, 512).to(dtype), torch.randn(512).tanh().to(dtype)

    def run():
        y = ((x + row.tanh()) * 3 - x) / 7
        y[:2] = 0
        table = torch.zeros(128, 1024, dtype=dtype)
        table[5, :512] = y[9]
        return table.sum(0)

    return run


def compiled(dtype):
    model = torch.compile(nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 4)).to(dtype))
    x = torch.randn(12, 16).to(dtype)
    return lambda: model(x).tanh().sum().backward()


def build(folder):
    """The pairs of traces, and the pairs of dumps. What is already in the folder is kept."""
    if not (folder / "dumps").exists():
        with tarfile.open(DUMPS) as tar:
            tar.extractall(folder / "dumps", filter="data")
    if not (recorded := folder / "dumps/recorded.h5").exists():
        idle = SimpleNamespace(start=lambda **_: None, stop=lambda: None, step=lambda: None)
        train = runpy.run_path(str(DUMPS.with_name("dumped_model.py")))["train"]
        train(idle, [], steps=1, recording=opdiff.record(recorded))
    dumps = [tuple(folder / "dumps" / name for name in pair) for pair in DUMP_PAIRS]
    pairs = []
    for program in (images, text, assorted, indexing, large, repeated, made, compiled):
        for level in ("full", "sketch")[: 1 + (program is not made)]:
            reference = _recorded(folder, program, level, torch.float32, is_faulty=False)
            pairs.append((reference, _recorded(folder, program, level, torch.float32, True)))
            if program is not compiled:
                pairs.append((reference, _recorded(folder, program, level, torch.bfloat16, False)))
    return [*pairs, _ranks(folder)], dumps


def _ranks(folder):
    """Two folders of two ranks each. This file is the program that the ranks run."""
    if not (folder / "ranks-faulty").exists():
        launcher = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"
        path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
        line = *launcher, "--standalone", "--local-addr", "127.0.0.1", "-m", __name__
        subprocess.run(line, cwd=folder, env=os.environ | {"PYTHONPATH": path}, check=True)
    return folder / "ranks", folder / "ranks-faulty"


def _record_ranks():
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    for name in ("ranks", "ranks-faulty"):
        torch.manual_seed(0)
        model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 8), nn.Tanh()))
        fault = faults.planted("tanh", faults.noisy(0.02 * rank * (name != "ranks")))
        with fault, opdiff.record(name):
            (output := model(torch.randn(4, 8) + rank)).sum().backward()
            distributed.all_gather([torch.empty(4, 8) for _ in range(2)], output.detach())
            distributed.broadcast(output.detach(), 0)
    distributed.destroy_process_group()


def _recorded(folder, program, level, dtype, is_faulty):
    path = folder / f"{program.__name__}-{level}-{str(dtype)[6:]}{'-faulty' * is_faulty}.h5"
    if not path.exists():
        torch.manual_seed(0)
        run = program(dtype)
        fault = (
            faults.planted("tanh", faults.noisy(0.02)) if is_faulty else contextlib.nullcontext()
        )
        with fault, opdiff.record(path, level=level):
            run()
    return path


if __name__ == "__main__":
    _record_ranks()
