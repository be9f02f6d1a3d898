"""The script for a `compiler` finding: the fewest aten ops that `torch.compile` gets wrong."""

import contextlib
import math
import operator
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from opdiff._capture.compiled.dynamo import eager_random_numbers
from opdiff._errors import OpdiffError
from opdiff._evidence.metrics import gap
from opdiff._findings import Progress
from opdiff._narrow.conclusion import lead_from
from opdiff._narrow.rebuilding import Rebuilt
from opdiff._narrow.search import OutOfTime, Search
from opdiff._narrow.trials import Failure, Symptom, results_of
from opdiff._report.reproducer.culprit import Culprit
from opdiff._report.reproducer.script import Script, literal, quoted
from opdiff._report.text import counted

_CHECKING_SECONDS = 600
_PRINTED = re.compile(r"relative L2 distance: (\S+)")

_RESULTS = '''\
def results(function):
    """From fresh inputs: the outputs, the inputs as they were left, and the inputs' gradients."""
    arguments = inputs()
    outputs = list(function(*arguments))
{extra}    return [*outputs, *arguments, *(argument.grad for argument in arguments)]'''

_BACKWARD = """\
    ends = [output for output in outputs if output.grad_fn is not None]
    seeded = [torch.Generator().manual_seed(place) for place in range(len(ends))]
    weights = [torch.randn(end.shape, generator=g).to(end) for end, g in zip(ends, seeded)]
    torch.autograd.backward(ends, weights)
"""

_WRITING = """\
    with torch.no_grad():  # which shows whether an output shares memory with something else
        for place, output in enumerate(outputs):
            output[(0,) * output.dim()] = 100 + place
"""

_DISTANCE = """\
def distance(eager, compiled):
    if compiled is None or (eager.shape, eager.dtype) != (compiled.shape, compiled.dtype):
        return float("inf")
    wide = torch.complex128 if eager.is_complex() else torch.float64
    same = (eager == compiled) | (eager.isnan() & compiled.isnan())
    a, b = (x.detach().cpu().to(wide) for x in (eager, compiled))
    a, b = (x.masked_fill(same.cpu() & ~x.isfinite(), 0) for x in (a, b))
    apart = ((a - b).norm() / max(a.norm(), b.norm(), 1e-300)).item()
    return apart if apart == apart else float("inf")"""


class Wrong(NamedTuple):
    """The result that is furthest off, by its place among the script's `results`."""

    place: int
    apart: float


class CompiledScript(Script):
    wrong: Wrong

    def check(self, path: Path) -> None:
        """Runs the script as its reader will, through Dynamo, in a fresh process."""
        # Paths to --import files are relative to where the script will be, one folder up.
        source = path.read_text().replace("Path(__file__).parent /", "Path(__file__).parents[1] /")
        (copy := path.with_name(f"check_{path.name}")).write_text(source)
        command = [sys.executable, *["-P"] * (sys.version_info >= (3, 11)), str(copy)]
        try:
            done = subprocess.run(
                command, capture_output=True, text=True, timeout=_CHECKING_SECONDS, check=False
            )
        except subprocess.TimeoutExpired:
            raise OpdiffError("The script was not written: it ran for too long.") from None
        printed = _PRINTED.search(done.stdout)
        apart, expected = float(printed[1]) if printed else math.nan, self.wrong.apart
        if done.returncode != 1 or not (expected / 4 <= apart <= expected * 4):
            ending = (done.stdout if printed else done.stderr).strip().splitlines()[-1:]
            raise OpdiffError(
                "The script was not written: in a fresh process it does not fail in the same way "
                f"({''.join(ending)}). If your code changes the compiler, give it to --import."
            )


def compiled_script(culprit: Culprit, seconds: float, progress: Progress) -> CompiledScript:
    trace, start = culprit.trace, time.monotonic()
    lead = lead_from(culprit.finding, trace)
    rebuilt = Rebuilt(trace, trace[culprit.finding.details["graph_record"]])

    def on_trial(what: str) -> None:
        progress(what, int(time.monotonic() - start), int(seconds) + 1)

    search = Search(rebuilt.graph, rebuilt.arguments, lead.symptom, on_trial)
    suspects = [name for node in lead.suspects for name in rebuilt.nodes.get(node, ())]
    with torch.enable_grad(), eager_random_numbers():
        search.find(suspects, rebuilt.nodes.get(lead.likeliest, []))
        search.deadline = start + seconds
        with contextlib.suppress(OutOfTime):
            search.shrink()
        if search.best is None:
            raise OpdiffError(
                f"The graph's aten ops compile correctly here, with {rebuilt.backend_name} and "
                f"torch {torch.__version__}. Run `opdiff repro` where the trace was recorded, "
                "and if your code changes the compiler, give it to --import."
            )
        return _script(search.best, rebuilt, lead.symptom)


def _furthest_off(failure: Failure, symptom: Symptom) -> Wrong:
    eager = results_of(failure.piece.module, failure.piece.fresh_inputs(), symptom)

    def apart(want: Tensor | None, got: Tensor | None) -> float:
        if want is None or got is None or (want.shape, want.dtype) != (got.shape, got.dtype):
            return 0.0 if want is None else math.inf
        return gap(want.cpu(), got.cpu())

    gaps = list(map(apart, eager, failure.results))
    return Wrong(gaps.index(max(gaps)), max(gaps))


def _script(failure: Failure, rebuilt: Rebuilt, symptom: Symptom) -> CompiledScript:
    piece, backward = failure.piece, symptom.in_backward
    devices = [str(tensor.device) for tensor in piece.inputs]
    script = CompiledScript(next((device for device in devices if device != "cpu"), "cpu"))
    script.runs_ops, script.wrong = True, _furthest_off(failure, symptom)
    nodes = list(piece.module.graph.nodes)
    ops = sum(hasattr(node.target, "_schema") for node in nodes)
    limit = min(script.wrong.apart / 4, 0.01)
    script.summary = [
        f"torch.compile gives a wrong {'gradient' if backward else 'result'} for "
        f"{counted(ops, 'aten op')}.",
        "This exits with 1 while the failure is there, and with 0 once it is fixed.",
        "It was run in a fresh process, and failed there in the same way.",
    ]
    script.define(_function(nodes, script.device))
    script.define(_inputs(script, piece.inputs))
    script.define(
        _RESULTS.format(extra=_WRITING if symptom.kind == "aliasing" else _BACKWARD * backward)
    )
    script.define(_DISTANCE)
    settings = [f"backend={quoted(rebuilt.backend_name)}", f"dynamic={piece.is_dynamic}"]
    settings += [f"options={rebuilt.options!a}"] * bool(rebuilt.options)
    script.imports |= {"torch._functorch.config", "torch._inductor.config"}
    script.setup += [
        "# A cached graph would hide the bug, or keep it after it is fixed.",
        "torch._inductor.config.fx_graph_cache = False",
        "torch._functorch.config.enable_autograd_cache = False",
    ]
    script.require_device()
    script.steps += [
        f"eager = results(function)[{script.wrong.place}]",
        f"optimized = torch.compile(function, {', '.join(settings)})",
        f"compiled = results(optimized)[{script.wrong.place}]",
        'print(f"eager:\\n{eager}\\ncompiled, with torch {torch.__version__}:\\n{compiled}")',
        'print(f"relative L2 distance: {distance(eager, compiled):.3g}")',
        f"sys.exit(int(distance(eager, compiled) > {limit:.2g}))",
    ]
    return script


def _function(nodes: list[fx.Node], device: str) -> str:
    """Node names come from torch's own names for its ops."""

    def source(item: Any) -> str:
        if isinstance(item, list | tuple):
            return f"[{', '.join(map(source, item))}]"
        if isinstance(item, torch.device):
            return "device" if str(item) == device else quoted(str(item))
        return item.name if isinstance(item, fx.Node) else literal(item)

    parameters = (node.name for node in nodes if node.op == "placeholder")
    lines = [f"def function({', '.join(parameters)}):"]
    for node in nodes:
        if node.op == "output":
            lines.append(f"    return {source(node.args[0])}")
        elif node.target is operator.getitem and node.users:
            lines.append(f"    {node.name} = {source(node.args[0])}[{source(node.args[1])}]")
        elif hasattr(node.target, "_schema"):
            named = (f"{name}={source(item)}" for name, item in node.kwargs.items())
            arguments = ", ".join([*map(source, node.args), *named])
            lines.append(f"    {node.name} = torch.ops.{node.target}({arguments})")
    return "\n".join(lines)


def _inputs(script: Script, tensors: list[Tensor]) -> str:
    """Inputs that share memory still do. The gaps between their elements are zeroed."""
    memories: dict[tuple[int, torch.dtype], tuple[str, Tensor]] = {}
    lines, views = ["def inputs():"], []
    for tensor in (each.detach() for each in tensors):
        if (key := (tensor.untyped_storage()._cdata, tensor.dtype)) not in memories:
            name, size = f"memory{len(memories)}", tensor.untyped_storage().nbytes()
            memories[key] = name, torch.zeros(size // tensor.element_size(), dtype=tensor.dtype)
            device = "device" if str(tensor.device) == script.device else quoted(str(tensor.device))
            loaded = f'torch.from_numpy(data["{name}"]).view({tensor.dtype})'
            if not size:
                loaded = f"torch.zeros(0, dtype={tensor.dtype})"
            lines.append(f"    {name} = {loaded}.to({device})")
        name, memory = memories[key]
        layout = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        once = tuple(slice(None if stride else 1) for stride in tensor.stride())
        memory.as_strided(*layout)[once].copy_(tensor[once])
        views.append(f"{name}.as_strided{layout}.detach()")
    script.arrays |= {name: memory.view(torch.uint8).numpy() for name, memory in memories.values()}
    tracked = (".requires_grad_()" * tensor.requires_grad for tensor in tensors)
    listed = (f"        {view}{flag}," for view, flag in zip(views, tracked, strict=True))
    return "\n".join([*lines, "    return [", *listed, "    ]"])
