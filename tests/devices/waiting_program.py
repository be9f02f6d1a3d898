"""Records on the toy device, and prints what `test_waiting.py` asserts. Run it as a script."""

import json
import sys
from pathlib import Path

import torch

import opdiff
from opdiff._capture import backlog

TESTS = Path(__file__).resolve().parent.parent
sys.path += [str(TESTS / "capture"), str(TESTS / "golden"), str(TESTS.parent / "tools")]

import toy_device  # noqa: E402
from faults import planted  # noqa: E402

sys.modules["device"] = toy_device

import complete_device  # noqa: E402

START = torch.arange(5000.0).sin()


def chain(x, length, spoil_at=None):
    for turn in range(length):
        scaled = x * 0.01
        x = x + scaled
        if turn == spoil_at:
            with torch._C._DisableTorchDispatch():
                toy_device.on_host(x).mul_(2)


def recorded(path, device, level, *args):
    x = START.to(device)
    complete_device.copied.clear()
    with opdiff.record(path, level=level, overwrite=True):
        chain(x, *args)
    return sum(map(bool, complete_device.copied))


def against_the_cpu(level, *args):
    recorded("cpu.h5", "cpu", level, args[0])
    waits = recorded("toy.h5", "toy", level, *args)
    report = opdiff.compare("cpu.h5", "toy.h5")
    return report.to_dict() | {"waits": waits}


def half_filled(level):
    """From outside. All of `empty` holds twos, and so does the first element that is written."""
    for device in ("cpu", "toy"):
        twos = planted("empty_strided", lambda out: out.fill_(2))
        with twos, opdiff.record(f"{device}.h5", level=level, overwrite=True):
            out = torch.empty_strided([2 * len(START)], [1], device=device)
            with torch._C._DisableTorchDispatch():
                (out if out.is_cpu else toy_device.on_host(out))[: len(START)] = START + 2
            out[: len(START)] * 2
    with opdiff.open("toy.h5") as trace:
        stored = next(trace.named("opdiff.opaque_write")).outputs[0]
        halves = None if stored is None else [int(half.count_nonzero()) for half in stored.chunk(2)]
    return opdiff.compare("cpu.h5", "toy.h5").to_dict() | {"halves": halves}


found = {}
recorded("toy.h5", "toy", "sketch", 1)  # the device's self-test
for level in ("full", "sketch"):
    found[level] = {
        "short": against_the_cpu(level, 10),
        "long": against_the_cpu(level, 100),
        "spoilt at once": against_the_cpu(level, 10, 0),
        "spoilt later": against_the_cpu(level, 10, 5),
        "half filled": half_filled(level),
    }
backlog.MOST_BYTES = 5 * START.nbytes
for level in found:
    found[level]["little room"] = against_the_cpu(level, 100)
print(json.dumps(found))
