"""Starts the fresh process that runs one job."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

_STANDARD_ERROR = 2
# -P keeps a user's `random.py` from shadowing the library's while torch is imported.
_WORKER = ["-P", "-m", "opdiff._run.worker"]
if sys.version_info < (3, 11):
    _WORKER = [str(Path(__file__).with_name("worker.py"))]


@contextlib.contextmanager
def start_worker() -> Iterator[tuple[subprocess.Popen[bytes], Path]]:
    """The job goes to its standard input. An error for the user comes back in the file."""
    with tempfile.TemporaryDirectory(prefix="opdiff-") as folder:
        complaint = Path(folder, "error.txt")
        command = [sys.executable, *_WORKER, str(complaint)]
        # Sets must iterate alike on both sides, and prints must not mix with the report.
        environment = {"PYTHONHASHSEED": "0"} | dict(os.environ)
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=_STANDARD_ERROR, env=environment
        ) as process:
            try:
                yield process, complaint
            finally:
                process.kill()
