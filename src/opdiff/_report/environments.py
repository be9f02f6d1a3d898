"""What differs between the sides' environments, and whether it could bear on a finding."""

from collections.abc import Mapping
from typing import Any

from opdiff._findings import Finding, Side

Differences = dict[str, tuple[Any, Any]]

_NO_BEARING = ("opdiff", "python", "target", "sync_rng")
# The causes that each kind of setting can bring about, by a part of the setting's name.
_NUMERIC = ("kernel", "precision", "tolerance", "compiler")
_CAUSES = {
    "threads": ("kernel", "tolerance"),
    "THREADS": ("kernel", "tolerance"),
    "determinis": ("kernel", "tolerance"),
    "DETERMINIS": ("kernel", "tolerance"),
    "default dtype": (*_NUMERIC, "random", "input", "structure"),
}
_VERSIONS = ("torch", "torch_npu", "platform")
_ONLY_FOR_PRODUCTS = ("fp32_precision", "allow_hf32", "TF32", "FPMATH", "cudnn", "CUBLAS")
_PRODUCTS = ("mm", "matmul", "linear", "conv", "attention", "rnn", "batch_norm")


def differences(environments: Mapping[Side, Mapping[str, Any]]) -> Differences:
    """The reference's setting, then the candidate's. Only a variable counts as unset if missing."""
    if len(environments) < 2:
        return {}
    left, right = environments["reference"], environments["candidate"]
    return {
        name: (left.get(name), right.get(name))
        for name in {**left, **right}
        if left.get(name) != right.get(name)
        and (name.isupper() or (name in left and name in right))
    }


def bearing_on(finding: Finding, found: Differences) -> Differences:
    def bears(name: str) -> bool:
        if name in _NO_BEARING:
            return False
        if name in _VERSIONS:
            return finding.cause != "input"
        if any(part in name for part in _ONLY_FOR_PRODUCTS):
            return finding.cause in _NUMERIC and any(part in finding.op for part in _PRODUCTS)
        return finding.cause in next((c for part, c in _CAUSES.items() if part in name), _NUMERIC)

    return {name: settings for name, settings in found.items() if bears(name)}
