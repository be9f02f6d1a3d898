"""Launches real jobs, whose ranks talk over the loopback interface."""

import json
import os
import subprocess
import sys
from pathlib import Path

from distributed_programs import Setting, prepared

import opdiff

_WORKER = Path(__file__).with_name("distributed_worker.py")
_LOOPBACK = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"


def torchrun(ranks, *args, cwd=None):
    launcher = [sys.executable, "-m", "torch.distributed.run", *_LOOPBACK.split()]
    line = [*launcher, "--nproc-per-node", str(ranks), *map(str, args)]
    interface = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": interface, "OMP_NUM_THREADS": "1"}
    options = {"capture_output": True, "text": True, "timeout": 900, "check": False}
    return subprocess.run(line, cwd=cwd, env=environment, **options)


def recorded(folder, ranks, scenarios, *, fails=False):
    """Each scenario is named after its program, as "ddp" or "ddp-fault" are, and gets a folder."""
    named = {name: {"program": name.split("-")[0], **each} for name, each in scenarios.items()}
    done = torchrun(ranks, _WORKER, json.dumps(named), cwd=folder)
    assert bool(done.returncode) == fails, done.stderr
    return folder


def single_process(path, level="full", program="single", **setting):
    run, fault = prepared(program, Setting(**setting))
    with fault, opdiff.record(path, level):
        run()
    return path


def only_finding(report):
    assert report.verdict == "diverged", report
    (finding,) = report.findings
    return finding.rank, finding.step, finding.op, finding.cause
