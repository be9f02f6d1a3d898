"""Measures how comparing scales. Each comparison runs in a fresh process. Linux only.

    python tools/compare_scale.py large   one large tensor, with one wrong element in a matmul
    python tools/compare_scale.py long    tiny ops, then ten times as many, equal and differing
    python tools/compare_scale.py pair REFERENCE CANDIDATE

`OMP_NUM_THREADS` sets the cores. "Private" memory leaves out pages that are mapped from the files.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import faults
import torch

import opdiff


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) >> 10


def pair(reference, candidate):
    compare, private, done = opdiff.compare, [megabytes("RssAnon")], threading.Event()

    def watch():
        while not done.wait(0.02):
            private.append(megabytes("RssAnon"))

    threading.Thread(target=watch, daemon=True).start()
    wall, cpu = time.perf_counter(), time.process_time()
    report = compare(reference, candidate)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    done.set()
    print(
        f"{report.coverage.ops:,} ops, {report.coverage.identical:,} identical, {report.verdict}: "
        f"{cpu:.2f} s CPU, {wall:.2f} s wall, peak {megabytes('VmHWM')} MB, private {max(private)} "
        f"MB (from {private[0]})",
        *(finding.message for finding in report.findings),
    )


def in_fresh_process(reference, candidate):
    subprocess.run([sys.executable, __file__, "pair", reference, candidate], check=True)


def large(folder, rows):
    left, right = torch.randn(rows, 64), torch.randn(64, 8192) / 8
    print(f"float32[{rows}, 8192] is {rows * 8192 * 4 >> 20} MB", flush=True)
    with opdiff.record(folder / "a.h5"):
        (left @ right).tanh().softmax(-1)
    with faults.planted("mm", faults.one_element(1e-3)), opdiff.record(folder / "b.h5"):
        (left @ right).tanh().softmax(-1)
    in_fresh_process(folder / "a.h5", folder / "b.h5")


def tiny_ops(path, count, dtype):
    torch.manual_seed(0)
    x, step, weight = (torch.randn(16, 16).div(by).to(dtype) for by in (1, 1e4, 16))
    y = x
    with opdiff.record(path, overwrite=True):
        for _ in range(count // 4):
            x = x + step
            y = torch.tanh(y @ weight) + x
    return path


def long(folder, fewest):
    for count in (fewest, 10 * fewest):
        reference = tiny_ops(folder / "a.h5", count, torch.float32)
        for dtype in (torch.float32, torch.float64):
            in_fresh_process(reference, tiny_ops(folder / "b.h5", count, dtype))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["large", "long", "pair"])
    parser.add_argument("traces", nargs="*")
    parser.add_argument("--rows", type=int, default=16384)
    parser.add_argument("--ops", type=int, default=3000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if options.part == "pair":
            pair(*options.traces)
        elif options.part == "large":
            large(Path(name), options.rows)
        else:
            long(Path(name), options.ops)


if __name__ == "__main__":
    main()
