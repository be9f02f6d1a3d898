"""Tests opdiff on a real accelerator, and prints a summary to paste into a bug report.

Usage: python tools/hardware.py DEVICE [--import MODULE] [--skip-compile]
"""

import argparse
import contextlib
import importlib
import itertools
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import opdiff

_numbers = itertools.count()


class Unsupported(Exception):
    pass


class Model(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.stem, self.batch_norm = nn.Conv2d(3, 32, 3, stride=2), nn.BatchNorm2d(32)
        self.norm, self.qkv, self.head = nn.RMSNorm(32), nn.Linear(32, 96), nn.Linear(32, 8)
        self.dropout = nn.Dropout(dropout)

    def forward(self, images):
        x = self.batch_norm(self.stem(images)).flatten(2).transpose(1, 2)
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + mixed.transpose(1, 2).flatten(2)
        return self.head(self.dropout(functional.gelu(x, approximate="tanh")))


def train(device, *, dropout=0.0, autocast=None, compile_options=None, steps=2):
    torch.manual_seed(0)
    model, images = Model(dropout).to(device), torch.randn(4, 3, 9, 9).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    forward = model if compile_options is None else torch.compile(model, **compile_options)
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast(torch.device(device).type, autocast, enabled=autocast is not None):
            loss = forward(images).float().square().mean()
        loss.backward()
        optimizer.step()


def trace(program, *args, recording=None, **kwargs):
    path = Path(f"trace{next(_numbers)}.h5")
    with opdiff.record(path, **(recording or {})):
        program(*args, **kwargs)
    return path


def expect_match(reference, candidate):
    report = opdiff.compare(reference, candidate)
    assert report.verdict == "match", report
    return f"{report.coverage.compared} ops"


def against_the_cpu(device, **options):
    return expect_match(trace(train, "cpu", **options), trace(train, device, **options))


def recording_changes_nothing(device):
    def forward():
        torch.manual_seed(0)
        return Model(0.1).to(device)(torch.randn(4, 3, 9, 9).to(device)).cpu()

    plain = forward()
    with opdiff.record(f"trace{next(_numbers)}.h5"):
        assert forward().equal(plain), "the outputs differ"


def float32(device):
    return against_the_cpu(device)


def autocast_bfloat16(device):
    return expect_match(trace(train, "cpu"), trace(train, device, autocast=torch.bfloat16))


def synchronised_dropout(device):
    return against_the_cpu(device, dropout=0.1, recording={"sync_rng": True})


def sketches(device):
    return against_the_cpu(device, recording={"level": "sketch"})


def a_wrong_kernel_is_named(device):
    @torch.library.custom_op("hardware::tanh", mutates_args=())
    def tanh(x: torch.Tensor) -> torch.Tensor:
        return x.tanh() * (1 if x.is_cpu else 1.001)

    opdiff.register_op("hardware::tanh", reference=torch.tanh)
    x = torch.randn(256)
    culprit = opdiff.compare(trace(tanh, x), trace(tanh, x.to(device))).culprit
    assert culprit and (culprit.cause, culprit.side) == ("kernel", "candidate"), culprit


def _backend(device, *needed):
    backend = getattr(torch, torch.device(device).type)
    if missing := [name for name in needed if not hasattr(backend, name)]:
        raise Unsupported(f"it has no {missing[0]}")
    return backend


def a_side_stream(device):
    backend = _backend(device, "Stream", "stream")

    def on_a_stream():
        with backend.stream(backend.Stream()):
            train(device)

    return expect_match(trace(train, "cpu"), trace(on_a_stream))


def graph_capture(device):
    kind = {"cuda": "CUDAGraph", "npu": "NPUGraph"}.get(torch.device(device).type, "Graph")
    backend, x = _backend(device, kind, "graph"), torch.ones(8).to(device)
    graph = getattr(backend, kind)()
    with opdiff.record(f"trace{next(_numbers)}.h5"):
        with backend.graph(graph):
            y = x * 2
        graph.replay()
        assert y.sum().item() == 16, "the captured graph computes something else"


def compiled(mode):
    def check(device):
        torch.compiler.reset()
        options = {"compile_options": {"mode": mode}, "steps": 3}
        return expect_match(trace(train, device, steps=3), trace(train, device, **options))

    check.__name__ = f"compiled, {mode}"
    return check


CHECKS = [
    recording_changes_nothing,
    float32,
    autocast_bfloat16,
    synchronised_dropout,
    sketches,
    a_wrong_kernel_is_named,
    a_side_stream,
    graph_capture,
]
COMPILED = [compiled(mode) for mode in ("default", "reduce-overhead", "max-autotune")]


def outcome(check, device):
    """A word for the table, a remark, and the details of a failure."""
    start = time.monotonic()
    try:
        remark = check(device)
    except Unsupported as reason:
        return "skipped", str(reason), ""
    except Exception as error:
        return "FAILED", type(error).__name__, str(error)
    return "ok", ", ".join(filter(None, [remark, f"{time.monotonic() - start:.0f} s"])), ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", help="such as cuda, cuda:1 or npu")
    parser.add_argument("--import", dest="module", help="what registers the device")
    parser.add_argument("--skip-compile", action="store_true")
    options = parser.parse_args()
    try:
        if options.module:
            importlib.import_module(options.module)
        if torch.zeros(1, device=options.device).is_cpu:
            parser.error("name an accelerator: tools/test covers the CPU")
    except (AssertionError, ImportError, RuntimeError) as error:
        parser.error(f"{options.device} cannot be used: {str(error).splitlines()[0]}")
    failures = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        with opdiff.open(trace(torch.ones, 1, device=options.device)) as sample:
            print("; ".join(f"{name} {setting}" for name, setting in sample.environment.items()))
        print("\n| Check | Result | |\n|---|---|---|")
        for check in CHECKS + COMPILED * (not options.skip_compile):
            name = check.__name__.replace("_", " ")
            word, remark, details = outcome(check, options.device)
            print(f"| {name} | {word} | {remark} |", flush=True)
            failures |= {name: details} if word == "FAILED" else {}
    for name, details in failures.items():
        print(f"\n{name}:\n```\n{details[:3000]}\n```")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
