"""The memory profile: parameters, activations, peak memory and time, by module."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from opdiff._profile import compiled, tables
from opdiff._profile.calls import Call, Runner, calls_of, check_choice, check_count
from opdiff._profile.gauges import Reading, gauge_for
from opdiff._profile.results import Memory, MemoryTotals, ModuleRow, Profile
from opdiff._profile.state import dense_parts
from opdiff._profile.watching import Hooks, Visit, Watch, module_tree, storage_of

_ORDERS: dict[str, Callable[[ModuleRow], Any]] = {
    "model": lambda row: 0,
    "name": lambda row: [(len(p) * p.isdecimal(), p) for p in row.module.split(".")],
    "parameter": lambda row: -row.parameter_bytes,
    "activation": lambda row: -row.activation_bytes,
    "peak": lambda row: -(row.peak_bytes or 0),
    "time": lambda row: -row.forward_seconds,
}


@dataclass(frozen=True, slots=True)
class Options:
    children: bool = True
    sort: str = "model"
    depth: int | None = None
    warmup: int = 1
    repeats: int = 3

    def __post_init__(self) -> None:
        check_choice("order", self.sort, _ORDERS)
        check_count("depth", 0 if self.depth is None else self.depth, 0)
        check_count("warmup", self.warmup, 0)
        check_count("repeats", self.repeats, 1)


def profile_memory(
    model: Callable[..., Any],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    method: str = "forward",
    children: bool = True,
    sort: str = "model",
    depth: int | None = None,
    targets: str | Sequence[str] = (),
    warmup: int = 1,
    repeats: int = 3,
) -> Profile:
    """Measure what each module holds, saves for backward, allocates and takes in time.

    The model, the arguments and the random streams are left as they were found.

    Args:
        method: the method to call, such as `"generate"`.
        children: whether a module's parameters, activations and time include its children's.
        sort: `"model"`, `"name"`, `"parameter"`, `"activation"`, `"peak"` or `"time"`.
        depth: leave out the modules that lie deeper than this.
        targets: one or two, such as `["cpu", "cpu+bf16"]`. Each runs a copy of the model.
        warmup: calls before anything is measured.
        repeats: timed calls, of which the median is shown.

    Example:
        profile = opdiff.profile_memory(nn.Linear(8, 8), (torch.randn(2, 8),))
        print(profile)
        profile.to_dict()["modules"][0]["activation_bytes"]
    """
    options = Options(children, sort, depth, warmup, repeats)
    return profile(calls_of(model, args, kwargs, method, targets), options)


def profile(calls: Iterable[Call], options: Options) -> Profile:
    sides = tuple(_measure(call, options) for call in calls)
    return Profile(sides, tables.memory_table(sides))


def _measure(call: Call, options: Options) -> Memory:
    runner, hooks = Runner(call), Hooks()
    tree = module_tree(runner.roots)
    paths = {id(module): path for path, module in tree}
    gauge = gauge_for(runner.accelerators)
    detailed = Watch(paths, gauge.mark, details=True)
    timed = [Watch(paths, runner.synchronize, details=False) for _ in range(options.repeats)]
    parameters = [tensor for root in runner.roots.values() for tensor in root.parameters()]
    with runner.session(), hooks.installed():
        has_grad = torch.is_grad_enabled()
        for _ in range(options.warmup):
            runner.rewind()
            runner.run()
        runner.rewind()
        hooks.watch = detailed
        with compiled.labelled_graphs() as graphs, gauge.running(), detailed.saving(parameters):
            detailed.run(runner.run, (call.built.args, call.built.kwargs))
        for watch in timed:
            hooks.watch = watch
            runner.rewind()
            watch.run(runner.run, ())
    modules: dict[str, nn.Module | None] = {"": None, **dict(tree)}
    figures = _Figures(modules, detailed.visits, gauge.readings, [w.visits for w in timed])
    whole = figures.row("", children=True)
    unique = sum(detailed.saved_storages.values())
    totals = MemoryTotals(
        whole.parameter_bytes,
        whole.activation_bytes,
        unique,
        whole.peak_bytes,
        whole.forward_seconds,
    )
    shown = (p for p in modules if options.depth is None or len(_ancestors(p)) <= options.depth)
    rows = sorted(
        (figures.row(path, options.children) for path in shown), key=_ORDERS[options.sort]
    )
    return Memory(
        runner.label, totals, rows, _notes(totals, has_grad=has_grad, has_graphs=bool(graphs))
    )


def _notes(totals: MemoryTotals, *, has_grad: bool, has_graphs: bool) -> list[str]:
    notes = {
        "Gradients are off, so nothing is saved for backward.": not has_grad,
        "This device's allocator keeps no statistics, so there is no peak.": (
            totals.peak_bytes is None
        ),
        "A compiled graph calls no modules: what it saves, allocates and takes counts for the "
        "module around it.": has_graphs,
    }
    return [note for note, applies in notes.items() if applies]


def _ancestors(path: str) -> list[str]:
    parts = path.split(".") if path else []
    return [".".join(parts[:end]) for end in range(len(parts))]


class _Tally:
    """One run's visits, by the path that they count for."""

    def __init__(self, visits: list[Visit]) -> None:
        self.own: dict[str, list[Visit]] = defaultdict(list)
        self.callees: dict[str, list[Visit]] = defaultdict(list)
        # With its children: what ran within its calls, or for a container, within its members'.
        self.within: dict[str, list[Visit]] = defaultdict(list)
        self.outermost: dict[str, list[Visit]] = defaultdict(list)
        called = {visit.path for visit in visits}
        owners: dict[int, set[str]] = {id(None): set()}
        for visit in visits:
            outer = owners[id(visit.caller)]
            containers = (path for path in _ancestors(visit.path) if path not in called)
            owners[id(visit)] = outer | {visit.path, *containers}
            self.own[visit.path].append(visit)
            if visit.caller:
                self.callees[visit.caller.path].append(visit)
            for path in owners[id(visit)]:
                self.within[path].append(visit)
                if path not in outer:
                    self.outermost[path].append(visit)

    def seconds(self, path: str, children: bool) -> float:
        if children:
            return sum(visit.seconds for visit in self.outermost[path])
        spent = sum(visit.seconds for visit in self.own[path])
        return max(spent - sum(visit.seconds for visit in self.callees[path]), 0.0)

    def spans(self, path: str) -> list[tuple[int, int]]:
        """A container runs from its first member's entry to its last one's exit, by caller."""
        if self.own[path]:
            return [(visit.first, visit.last) for visit in self.own[path]]
        by_caller = defaultdict(list)
        for visit in self.outermost[path]:
            by_caller[id(visit.caller)].append(visit)
        return [(visits[0].first, visits[-1].last) for visits in by_caller.values()]


class _Figures:
    def __init__(
        self,
        modules: dict[str, nn.Module | None],
        visits: list[Visit],
        readings: list[Reading],
        timed: list[list[Visit]],
    ) -> None:
        self._modules, self._readings = modules, readings
        self._tally, self._timed = _Tally(visits), [_Tally(run) for run in timed]

    def row(self, path: str, children: bool) -> ModuleRow:
        module, own = self._modules[path], self._tally.own[path]
        holders = [module] if module is not None else self._modules.values() if children else []
        parameters = (p for m in holders if m is not None for p in m.parameters(recurse=children))
        # Wrappers share their module's path, and the root may be entered by another method.
        calls = sum(visit.module is module for visit in own) or min(len(own), 1)
        return ModuleRow(
            module=path,
            type="function" if module is None else type(module).__name__,
            parameter_bytes=_bytes_once(parameters),
            activation_bytes=sum(
                v.saved_bytes for v in (self._tally.within[path] if children else own)
            ),
            calls=calls,
            input_shapes=own[0].inputs if own else [],
            output_shapes=own[0].outputs if own else [],
            peak_bytes=self._peak(path) if self._readings else None,
            forward_seconds=statistics.median(
                float(t.seconds(path, children)) for t in self._timed
            ),
        )

    def _peak(self, path: str) -> int:
        peaks = (
            reading.highest - self._readings[first].level
            for first, last in self._tally.spans(path)
            for reading in self._readings[first + 1 : last + 1]
        )
        return max(peaks, default=0)


def _bytes_once(parameters: Iterable[Tensor]) -> int:
    """Weights may be tied by sharing a parameter, or only its memory."""
    parts = (part for parameter in parameters for part in dense_parts(parameter))
    return sum(
        size for _, _, size in {(storage_of(p), p.storage_offset(), p.nbytes) for p in parts}
    )
