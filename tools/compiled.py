"""Compiled pretrained models against eager, forward and backward: clean, and with planted faults.

Usage: python tools/compiled.py clean|faults [MODEL ...] [--dtype fp32|bf16]
"""

import argparse
import functools
import sys
import time

import opdiff

FACTOR = {"fp32": 1.001, "bf16": 1.05}
# For each stage: the op to spoil, and the op and the text of the line that must be named.
FAULTS = {
    "distilgpt2": {
        "code generation": ("tanh.default", "aten.tanh", "torch.tanh("),
        "decomposition": ("native_layer_norm.default", "aten.native_layer_norm", "self.ln_1("),
        "pass": ("tanh.default", "aten.tanh", "torch.tanh("),
    },
    "resnet-18": {
        "code generation": ("relu.default", "aten.relu", "self.activation("),
        "decomposition": (
            "_native_batch_norm_legit_no_training.default",
            "aten.native_batch_norm",
            "self.normalization(",
        ),
        "pass": ("mean.dim", "aten.mean", "self.pooler("),
    },
    "smollm2": {
        "code generation": ("rsqrt.default", "aten.rsqrt", "torch.rsqrt("),
        "decomposition": ("silu.default", "aten.silu", "silu("),
        "pass": ("cos.default", "aten.cos", ".cos()"),
    },
}
LAYERS = {"clean": {"smollm2": 4}, "faults": {"distilgpt2": 2, "smollm2": 2}}


def build(key, layers, fault):
    import compiler_faults
    import pretrained

    if fault:
        compiler_faults.plant(*fault)
    return pretrained.builder(key, "sdpa", layers)()


def run(kind, key, dtype, fault=None):
    program = functools.partial(build, key, LAYERS[kind].get(key), fault)
    targets = f"cpu+{dtype}", f"cpu+{dtype}+inductor"
    return opdiff.run(program, *targets, backward=True, cotangent="random")


def check_clean(key, dtype):
    report = run("clean", key, dtype)
    return report.verdict == "match", report


def check_fault(key, dtype, stage):
    spoiled, op, code = FAULTS[key][stage]
    report = run("faults", key, dtype, (stage, spoiled, FACTOR[dtype]))
    found = report.culprit
    is_named = found and (found.cause, found.op, found.details.get("stage")) == (
        "compiler",
        op,
        stage,
    )
    return bool(is_named and code in found.source.code), report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=list(LAYERS))
    parser.add_argument("models", nargs="*", default=list(FAULTS))
    parser.add_argument("--dtype", choices=list(FACTOR))
    options = parser.parse_args()
    results = []
    for key in options.models:
        for dtype in [options.dtype] if options.dtype else FACTOR:
            for stage in FAULTS[key] if options.kind == "faults" else [None]:
                start = time.monotonic()
                right, report = check_fault(key, dtype, stage) if stage else check_clean(key, dtype)
                results.append(right)
                took = f"{time.monotonic() - start:.0f} s"
                print("ok   " if right else "WRONG", key, dtype, stage or "clean", took, flush=True)
                if not right:
                    print(report, flush=True)
    print(f"{sum(results)} of {len(results)} right")
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
