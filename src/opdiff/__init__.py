"""Find the first wrong op between two PyTorch runs, and its source line."""

import importlib
from typing import TYPE_CHECKING, Any

from opdiff._errors import OpdiffError, TraceError
from opdiff._version import __version__

if TYPE_CHECKING:
    from opdiff._capture.bracketing import opaque
    from opdiff._capture.recording import Recording, record
    from opdiff._capture.results import result
    from opdiff._findings import Finding
    from opdiff._golden.checking import golden
    from opdiff._ops.registry import register_op
    from opdiff._profile.kernels import profile_kernels
    from opdiff._profile.memory import profile_memory
    from opdiff._report import Report, check, compare
    from opdiff._run import run
    from opdiff._run.diffing import Comparison, assert_same, diff
    from opdiff._run.verifying import verify_pass
    from opdiff._trace import Op, Trace
    from opdiff._trace.reader import open

__all__ = [
    "Comparison",
    "Finding",
    "Op",
    "OpdiffError",
    "Recording",
    "Report",
    "Trace",
    "TraceError",
    "__version__",
    "assert_same",
    "check",
    "compare",
    "diff",
    "golden",
    "opaque",
    "open",
    "profile_kernels",
    "profile_memory",
    "record",
    "register_op",
    "result",
    "run",
    "verify_pass",
]

# Imported on first use, so that `import opdiff` and `opdiff --help` do not import torch.
_HOMES = {
    "Comparison": "_run.diffing",
    "Finding": "_findings",
    "Op": "_trace",
    "Recording": "_capture.recording",
    "Report": "_report",
    "Trace": "_trace",
    "assert_same": "_run.diffing",
    "check": "_report",
    "compare": "_report",
    "diff": "_run.diffing",
    "golden": "_golden.checking",
    "opaque": "_capture.bracketing",
    "open": "_trace.reader",
    "profile_kernels": "_profile.kernels",
    "profile_memory": "_profile.memory",
    "record": "_capture.recording",
    "register_op": "_ops.registry",
    "result": "_capture.results",
    "run": "_run",
    "verify_pass": "_run.verifying",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'opdiff' has no attribute {name!r}")
        return getattr(importlib.import_module(f"opdiff.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
