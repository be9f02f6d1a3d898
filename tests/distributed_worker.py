"""One rank of a job that records many scenarios, each to a folder of its name."""

import contextlib
import datetime
import json
import sys
import warnings

import torch
import torch.distributed as dist
from distributed_programs import Setting, prepared

import opdiff
from opdiff._capture.distributed import agreeing


def record(name, program, level="full", is_rerun=False, filters=None, is_alone=False, **setting):
    run, fault = prepared(program, Setting(**setting))
    recording = opdiff.record(name, level, overwrite=True, **filters or {})
    if is_alone:
        agreeing.PATIENCE = datetime.timedelta(seconds=1)
        recording = contextlib.nullcontext() if dist.get_rank() else recording
    with fault, recording:
        recorded = run()
    if is_rerun:
        plain = prepared(program, Setting(**setting))[0]()
        assert all(map(torch.equal, recorded, plain)), f"recording changed the results of {name}"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    for name, scenario in json.loads(sys.argv[1]).items():
        record(name, **scenario)
    dist.destroy_process_group()
