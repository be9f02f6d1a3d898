"""Runs the tests on several versions of torch and Python, and compares traces across them.

    python tools/versions.py                        # the core tests, on every version below
    python tools/versions.py 2.7.1 --tests tests    # all the tests, on one

It needs `uv`, which fetches each Python and torch. `UV_TORCH_BACKEND=cpu` saves gigabytes.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PYTHONS = {"2.7.1": "3.10", "2.10.0": "3.12", "2.13.0": "3.11", "newest": "3.13"}
FOR_TESTS = "pytest", "hypothesis", "expecttest", "tqdm"
# Recording, comparing, goldens, `diff`, the file format, and a little of compiling.
CORE = [
    "tests/capture",
    "tests/judge/test_causes.py",
    "tests/judge/test_kernels.py",
    "tests/judge/test_verdicts.py",
    "tests/golden/test_checking.py",
    "tests/test_example_goldens.py",
    "tests/run/test_cotangents.py",
    "tests/run/test_diff.py",
    "tests/trace/test_format.py",
]
PROGRAM = "examples/train_transformer.py"


def output_of(*words):
    variables = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": ""}
    line = list(map(str, words))
    return subprocess.run(line, cwd=ROOT, env=variables, text=True, stdout=subprocess.PIPE).stdout


def versions_in(python):
    code = "import sys, torch; print(torch.__version__, '|', sys.version.split()[0])"
    return output_of(python, "-c", code).strip()


def environment(folder, version):
    """torch goes in first, as on a user's machine, and installing opdiff must leave it there."""
    python = folder / version / "bin/python"
    install = "uv", "pip", "install", "--quiet", "--python", python
    if not python.exists():
        subprocess.run(["uv", "venv", "--python", PYTHONS[version], folder / version], check=True)
    wanted = (
        ["--upgrade-package", "torch", "torch"] if version == "newest" else [f"torch=={version}"]
    )
    subprocess.run([*install, *wanted], check=True)
    before = versions_in(python)
    subprocess.run([*install, "--editable", ROOT, *FOR_TESTS], check=True)
    if versions_in(python) != before:
        sys.exit(f"Installing opdiff replaced torch {before}.")
    return python, before


def verdicts_across(oldest, newest, folder):
    """Each judges a clean pair and a faulty one. One seed need not give both the same weights."""
    runs = {"old": (oldest,), "new": (newest,), "changed": (newest, "--gelu", "tanh")}
    for name, (python, *options) in runs.items():
        recording = "record", "--sync-rng", "--overwrite", "-o", folder / f"{name}.h5"
        output_of(python, "-m", "opdiff", *recording, PROGRAM, *options)
    for python in (oldest, newest):
        for name, wanted in (("new", "MATCH"), ("changed", "argument\n\n  aten.gelu")):
            pair = folder / "old.h5", folder / f"{name}.h5"
            report = output_of(python, "-m", "opdiff", "compare", *pair)
            print(f"{python.parts[-3]} judges old against {name}:", *report.splitlines()[:1])
            yield wanted in report


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("versions", nargs="*", help=f"some of {', '.join(PYTHONS)}")
    parser.add_argument("--folder", type=Path, default=ROOT / ".venv/versions")
    parser.add_argument("--tests", nargs="+", default=CORE, help="what pytest is given")
    options = parser.parse_args()
    pythons, passed = [], []
    for version in options.versions or PYTHONS:
        python, described = environment(options.folder.absolute(), version)
        lines = output_of(python, "-m", "pytest", "-q", *options.tests).splitlines()
        failures = [line for line in lines if line.startswith(("FAILED", "ERROR"))]
        print(f"| {described} | {lines[-1]} |", *failures, sep="\n", flush=True)
        pythons.append(python)
        passed.append(" passed" in lines[-1] and not failures)
    if len(pythons) > 1:
        passed += verdicts_across(pythons[0], pythons[-1], options.folder.absolute())
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
