"""Runs the command line in a process forked from one that has imported torch, to save 5 s each."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch._dynamo"])


def _main(words, environment, streams):
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    sys.path[:0] = ["", *filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))]
    sys.argv = ["opdiff", *words]
    for number, path in enumerate(streams, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), number)

    from opdiff._cli import main

    main()


def forked_command(*words):
    with tempfile.TemporaryDirectory() as folder:
        streams = Path(folder, "out"), Path(folder, "err")
        process = _context.Process(target=_main, args=(words, dict(os.environ), streams))
        process.start()
        process.join(300)
        process.kill()
        return subprocess.CompletedProcess(words, process.exitcode, *map(Path.read_text, streams))
