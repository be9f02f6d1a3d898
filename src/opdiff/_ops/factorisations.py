"""Ops with many right answers. Their factors are judged by the identities that they must satisfy.

Each function takes the op's arguments and float64 outputs, and yields, for each identity, the
output at fault, what should hold in words, and both sides of the equation.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

Identity = tuple[int, str, Tensor, Tensor]


def _orthonormal(position: int, columns: Tensor) -> Identity:
    gram = columns.mH @ columns
    identity = torch.eye(gram.shape[-1], dtype=gram.dtype).expand_as(gram)
    return position, "its vectors should be orthonormal", gram, identity


def _svd(arguments: Mapping[str, Any], u: Tensor, s: Tensor, vh: Tensor) -> Iterator[Identity]:
    if arguments["compute_uv"]:
        rank = s.shape[-1]
        product = u[..., :rank] * s.unsqueeze(-2) @ vh[..., :rank, :]
        yield _orthonormal(0, u)
        yield _orthonormal(2, vh.mH)
        yield 0, "the product of its factors should be its input", product, arguments["A"]


def _eigh(arguments: Mapping[str, Any], values: Tensor, vectors: Tensor) -> Iterator[Identity]:
    if arguments["compute_v"]:
        half = arguments["A"].tril() if arguments["UPLO"].upper() == "L" else arguments["A"].triu()
        matrix = half + half.mH - half.diagonal(dim1=-2, dim2=-1).conj().diag_embed()
        product = vectors * values.unsqueeze(-2) @ vectors.mH
        yield _orthonormal(1, vectors)
        yield 1, "the product of its factors should be its input", product, matrix


def _eig(arguments: Mapping[str, Any], values: Tensor, vectors: Tensor) -> Iterator[Identity]:
    image = arguments["self"].to(vectors.dtype) @ vectors
    yield 1, "its input should scale each vector", vectors * values.unsqueeze(-2), image


def _qr(arguments: Mapping[str, Any], q: Tensor, r: Tensor) -> Iterator[Identity]:
    if arguments["mode"] == "r":
        yield 1, "R^H R should equal A^H A", r.mH @ r, arguments["A"].mH @ arguments["A"]
    else:
        yield _orthonormal(0, q)
        yield 1, "the product of its factors should be its input", q @ r, arguments["A"]


IDENTITIES: dict[str, Callable[..., Iterator[Identity]]] = {
    "aten._linalg_svd": _svd,
    "aten._linalg_eigh": _eigh,
    "aten.linalg_eig": _eig,
    "aten.linalg_qr": _qr,
}
# The outputs that do have one right answer, and are replayed as usual.
UNIQUE_OUTPUTS = {"aten._linalg_svd": (1,), "aten._linalg_eigh": (0,)}
