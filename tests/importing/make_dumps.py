"""Rebuilds `dumps.tar.xz` with the real msProbe: `pip install mindstudio-probe==26.2.0`.

PYTHONPATH=tools python tests/importing/make_dumps.py
"""

import functools
import json
import multiprocessing
import re
import tarfile
import tempfile
from pathlib import Path

from dumped_model import many_calls, on_ranks, train
from msprobe.pytorch import PrecisionDebugger

HERE = Path(__file__).resolve().parent
# Each is TASK-LEVEL, then what differs from the reference.
DUMPS = [
    "tensor-mix",
    "tensor-mix-noise",
    "tensor-mix-noise-tanh",
    "tensor-mix-noise-gelu_backward",
    "tensor-mix-noise-swap",
    "tensor-mix-bf16",
    "tensor-mix-eps",
    "tensor-mix-weight",
    "tensor-mix-softsign",
    "tensor-mix-sum",
    "tensor-mix-rate",
    "tensor-mix-noise-rate",
    "tensor-mix-short",
    "tensor-L1",
    "tensor-L1-noise-tanh",
    "tensor-L0",
    "tensor-L0-noise",
    "tensor-L0-noise-tanh",
    "statistics-mix",
    "statistics-mix-noise",
    "statistics-mix-noise-tanh",
    "statistics-mix-noise-swap",
    "statistics-mix-noise-gelu_backward",
    "statistics-mix-bf16",
    "statistics-mix-eps",
    "statistics-mix-weight",
    "statistics-mix-softsign",
    "statistics-mix-sum",
    "statistics-mix-rate",
    "statistics-mix-noise-rate",
    "statistics-mix-short",
    "statistics-L1",
    "statistics-L1-noise-tanh",
    "statistics-L0",
    "statistics-L0-noise-tanh",
]


def dump(folder, run=train, **settings):
    task, level, *changes = folder.name.split("-")
    config = folder.with_name("config.json")
    common = {"task": task, "level": level, "dump_path": str(folder), "rank": [], "step": []}
    config.write_text(json.dumps(common | {task: {"data_mode": ["all"]}} | settings))
    # msProbe patches torch for good, so each dump gets a process.
    process = multiprocessing.get_context("fork").Process(
        target=lambda: run(PrecisionDebugger(config_path=str(config)), changes)
    )
    process.start()
    process.join()
    assert process.exitcode == 0


def anonymise(folder):
    """Takes this machine's paths and process ids out."""
    for file in folder.rglob("*.json"):
        text = file.read_text().replace(str(folder.parent), "/project")
        text = text.replace(str(HERE), "/project")
        text = re.sub(r"File /[^,]*/lib/python3", "File /env/lib/python3", text)
        file.write_text(re.sub(r"/proc\d+/", "/proc1/", text))
    for process in folder.glob("step*/proc*"):
        process.rename(process.with_name("proc1"))


def without_owner(member):
    member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", 0
    return member


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root, tarfile.open(HERE / "dumps.tar.xz", "w:xz") as tar:
        for name in ("tensor-L1-many", "tensor-L1-many-seed"):
            dump(Path(root, name), many_calls, risk_level="ALL")
        for rank in range(2):
            dump(Path(root, "statistics-L1-ranks"), functools.partial(on_ranks, rank=rank))
        for name in DUMPS:
            dump(Path(root, name))
        for folder in sorted(Path(root).glob("*-*")):
            anonymise(folder)
            tar.add(folder, folder.name, filter=without_owner)
