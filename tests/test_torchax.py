"""Faults that nobody here planted: those of torchax, which runs PyTorch on JAX.

Needs `pip install torchax==0.0.13 jax`. torchax takes the process's one spare device slot, so this
file records in a process of its own, as a script.
"""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import assert_match, blamed, line_of

import opdiff


def healthy(x, _norm):
    hidden = torch.tanh(x @ x.t())
    hidden.add_(1.0)
    hidden[2:4].mul_(2.0)
    return torch.softmax(hidden.t(), 1).sum(0)


def batch_norm(x, norm):
    norm(x)
    return norm.eval()(x)


def write_through_transpose(x, _norm):
    x.t().add_(1.0)
    return torch.tanh(x)


def write_through_view(x, _norm):
    x.view(32).mul_(2.0)
    return torch.tanh(x)


PROGRAMS = healthy, batch_norm, write_through_transpose, write_through_view


def define_removed_overloads(library):
    """torchax names overloads that went with named tensors. It never runs them."""
    folder = Path(importlib.util.find_spec("torchax").origin).parent
    source = "".join(file.read_text() for file in folder.rglob("*.py"))
    for op, overload in set(re.findall(r"aten\.(\w+)\.(\w*(?:[Dd]imname|names)\w*)", source)):
        if overload not in torch._C._jit_get_operation(f"aten::{op}")[1]:
            library.define(f"{op}.{overload}(Tensor self, str a, str b, str c) -> Tensor")


def record_all(folder, device):
    for program in PROGRAMS:
        torch.manual_seed(0)
        x, norm = torch.randn(8, 4).to(device), torch.nn.BatchNorm1d(4).to(device)
        with torch.no_grad(), opdiff.record(folder / f"{program.__name__}-{device}.h5"):
            program(x, norm)


@pytest.fixture(scope="module")
def compare(tmp_path_factory):
    if not all(map(importlib.util.find_spec, ("torchax", "jax"))):
        pytest.skip("torchax is not installed")
    folder = tmp_path_factory.mktemp("torchax")
    subprocess.run([sys.executable, __file__, folder], check=True, timeout=600)
    return lambda program: opdiff.compare(
        *(folder / f"{program.__name__}-{device}.h5" for device in ("cpu", "jax"))
    )


def test_what_torchax_gets_right_is_a_match(compare):
    report = compare(healthy)
    assert_match(report)
    assert not report.to_dict()["coverage"]["skipped"]


def test_batch_norm_never_updates_its_running_statistics(compare):
    report = compare(batch_norm)
    assert blamed(report) == ("aten.native_batch_norm", "kernel")
    assert report.culprit.side == "candidate"
    assert report.culprit.source.line == line_of(batch_norm, "norm(x)")


@pytest.mark.parametrize(
    ("program", "op"), [(write_through_transpose, "add_"), (write_through_view, "mul_")]
)
def test_a_write_through_a_view_is_lost(compare, program, op):
    report = compare(program)
    assert blamed(report) == (f"aten.{op}", "kernel")
    assert report.culprit.side == "candidate"
    assert report.culprit.source.line == line_of(program, op)


if __name__ == "__main__":
    record_all(Path(sys.argv[1]), "cpu")
    define_removed_overloads(aten := torch.library.Library("aten", "FRAGMENT"))
    import torchax

    with torchax.default_env():
        record_all(Path(sys.argv[1]), "jax")
