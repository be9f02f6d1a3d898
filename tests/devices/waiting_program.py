"""Records on the toy device, and prints what `test_waiting.py` asserts. Run it as a script."""

import json
import sys
from pathlib import Path

import torch

import opdiff
from opdiff._capture import backlog

TESTS = Path(__file__).resolve().parent.parent
sys.path += [str(TESTS / "capture"), str(TESTS / "golden")]

import toy_device  # noqa: E402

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


found = {}
recorded("toy.h5", "toy", "sketch", 1)  # the device's self-test
for level in ("full", "sketch"):
    found[level] = {
        "short": against_the_cpu(level, 10),
        "long": against_the_cpu(level, 100),
        "spoilt at once": against_the_cpu(level, 10, 0),
        "spoilt later": against_the_cpu(level, 10, 5),
    }
backlog.MOST_BYTES = 5 * START.nbytes
for level in found:
    found[level]["little room"] = against_the_cpu(level, 100)
print(json.dumps(found))
