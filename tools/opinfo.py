"""Runs `opdiff.check` over the sample inputs of torch's OpInfo database, forward and backward.

    python tools/opinfo.py [--samples N] [--dtypes float32 ...] [NAME ...]

Prints each op that raises an alarm, then how many ops were judged.
"""

import argparse
import contextlib
import itertools
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

import opdiff
from opdiff._check.replay import obstacle
from opdiff._ops import traits


def exercise(info, sample):
    """Some samples are meant to fail, or have no derivative. What ran until then is judged."""
    with contextlib.suppress(RuntimeError, ValueError, AssertionError, TypeError):
        returned = tree_leaves(info(sample.input, *sample.args, **sample.kwargs))
        outputs = [t for t in returned if isinstance(t, torch.Tensor) and t.requires_grad]
        if outputs := [t for t in outputs if t.layout == torch.strided]:
            torch.autograd.backward(outputs, [torch.randn_like(t) for t in outputs])


def check_op(info, dtype, most, path):
    """The report on one entry's samples, or None if they run no op."""
    torch.manual_seed(0)
    differentiates = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    samples = info.sample_inputs("cpu", dtype, requires_grad=differentiates)
    samples = list(itertools.islice(samples, most))
    with opdiff.record(path, overwrite=True):
        for sample in samples:
            exercise(info, sample)
    with opdiff.open(path) as trace:
        ops = [op for op in trace if traits.role(op) in ("compute", "move")]
        judged = {op.name for op in ops if not obstacle(op)}
    return (opdiff.check(path) if ops else None), judged, {op.name for op in ops}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--samples", type=int, help="per entry and dtype; all by default")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "float16", "bfloat16"])
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    entries = [info for info in op_db if not options.names or info.name in options.names]
    with tempfile.TemporaryDirectory() as folder:
        for name in options.dtypes:
            dtype, counts, judged, seen = getattr(torch, name), Counter(), set(), set()
            for info in (info for info in entries if info.supports_dtype(dtype, "cpu")):
                report, replayed, ran = check_op(info, dtype, options.samples, Path(folder, "t.h5"))
                if report is None:
                    continue
                judged |= replayed
                seen |= ran
                counts.update(entries=1, calls=report.coverage.compared)
                counts.update(report.coverage.skipped)
                for finding in report.findings:
                    counts.update(alarms=finding.count)
                    score = finding.details["score"]
                    print(
                        f"{name} {info.full_name}: {finding.op} x{finding.count} ({score:.3g})",
                        flush=True,
                    )
                    if options.verbose:
                        print(f"    {finding.message}", flush=True)
            print(f"{name}: {len(judged)} of {len(seen)} aten ops judged; {dict(counts)}")
            print(f"{name}: not judged: {' '.join(sorted(seen - judged))}", flush=True)


if __name__ == "__main__":
    main()
