import os
import subprocess
import sys

import pytest
from support import ROOT


@pytest.fixture(scope="session")
def run_python():
    """In a process of its own, which can import the simulated NPU."""

    def run(*arguments, folder=None, path=()):
        folders = [*path, ROOT / "tools", *filter(None, [os.environ.get("PYTHONPATH")])]
        variables = {"PYTHONPATH": os.pathsep.join(map(str, folders)), "OMP_NUM_THREADS": "1"}
        line = [sys.executable, *map(str, arguments)]
        return subprocess.run(
            line,
            cwd=folder,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            check=False,
        )

    return run
