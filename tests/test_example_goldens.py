"""The examples against their goldens. After changing one, run this with --opdiff-update."""

import runpy

import pytest
import torch
from support import ROOT

from opdiff._demo.model import build as build_demo


def load(name):
    return runpy.run_path(str(ROOT / "examples" / name))


@pytest.mark.parametrize("form", ["by_hand", "fused"])
def test_attention(op_golden, form):
    example = load("attention.py")
    shape = 3, 1, 2, example["LENGTH"], example["WIDTH"]
    q, k, v = (part.half().requires_grad_() for part in torch.rand(shape) - 0.5)
    with op_golden():
        example[f"attention_{form}"](q, k, v).float().square().sum().backward()


@pytest.mark.parametrize("form", ["aten", "modules"])
def test_bert(op_golden, form):
    layer, args = load("bert_aten.py")["build"](form, "strided")
    with op_golden():
        (layer(*args).float() * args[0]).sum().backward()


def test_demo(op_golden):
    model, args = build_demo()
    with op_golden():
        model(*args).square().mean().backward()
