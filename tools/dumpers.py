"""The ways to watch a step that `speed.py` measures. Each writes whatever it keeps to a folder."""

import contextlib
import importlib.util
import json

from torch.utils._debug_mode import DebugMode
from torch.utils._python_dispatch import TorchDispatchMode

import opdiff


class EmptyMode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def recording(**options):
    return lambda folder, model: opdiff.record(folder / "run.h5", **options)


@contextlib.contextmanager
def debug_mode(folder, model):
    with DebugMode(record_stack_trace=True), DebugMode.log_tensor_hashes():
        yield


def msprobe(task):
    @contextlib.contextmanager
    def dump(folder, model):
        from msprobe.pytorch import PrecisionDebugger

        config = folder / "config.json"
        settings = {"task": task, "dump_path": str(folder), "rank": [], "step": [], "level": "L1"}
        config.write_text(json.dumps(settings | {task: {"data_mode": ["all"]}}))
        debugger = PrecisionDebugger(config_path=str(config))
        debugger.start(model)
        yield
        debugger.stop()
        debugger.step()

    return dump


DUMPERS = {
    "plain": lambda folder, model: contextlib.nullcontext(),
    "empty dispatch mode": lambda folder, model: EmptyMode(),
    "opdiff, step filtered out": recording(steps=1),
    "opdiff, module filtered out": recording(modules="none"),
    "opdiff sketch": recording(level="sketch"),
    "opdiff full": recording(),
    "DebugMode, hashes and stacks": debug_mode,
}
# It patches torch for good, so it runs once, after the plain steps that it is held against.
PATCHING = {"msProbe statistics": msprobe("statistics"), "msProbe tensor": msprobe("tensor")}
if importlib.util.find_spec("msprobe"):
    DUMPERS |= PATCHING
