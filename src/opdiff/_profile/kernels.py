"""The kernel profile: how many kernels one call launches, and how long they take."""

import contextlib
import fnmatch
import json
import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from opdiff._destinations import check_destination, write_text
from opdiff._errors import OpdiffError
from opdiff._profile import compiled, launches, profiler, tables
from opdiff._profile.calls import Call, Runner, calls_of, check_choice, check_count
from opdiff._profile.results import KernelRow, Kernels, KernelTotals, Launch, Profile
from opdiff._run.cotangents import loss_of

# Beside the views: what only allocates, reads one number, or waits.
TRIVIAL = (
    "aten::empty*",
    "aten::new_empty*",
    "aten::resize_",
    "aten::_unsafe_view",
    "aten::unsafe_split*",
    "aten::_local_scalar_dense",
    "aten::_fused_sdp_choice",
    "aten::_assert*",
    "Memset*",
    "EVENT_*",
    "NOTIFY_*",
    "PROFILING_*",
)
_ORDERS: dict[str, Callable[[KernelRow], Any]] = {
    "time": lambda row: -row.seconds,
    "count": lambda row: (-row.count, row.name),
    "name": lambda row: row.name,
}
_CPP_WRAPPER = "With Inductor's cpp_wrapper, its fused CPU kernels cannot be seen."


@dataclass(frozen=True, slots=True)
class Options:
    backward: bool = False
    skip: tuple[str, ...] = ()
    keep_trivial: bool = False
    sort: str = "time"
    warmup: int = 3
    chrome_trace: Path | None = None

    def __post_init__(self) -> None:
        check_choice("order", self.sort, _ORDERS)
        check_count("warmup", self.warmup, 1)
        if self.chrome_trace:
            check_destination(self.chrome_trace, "chrome-trace")

    def skips(self, name: str) -> bool:
        if not self.keep_trivial and launches.is_view(name):
            return True
        patterns = self.skip if self.keep_trivial else (*self.skip, *TRIVIAL)
        spellings = name, name.replace("::", "."), name.removeprefix("aten::")
        return name in patterns or any(
            fnmatch.fnmatchcase(spelling, pattern) for spelling in spellings for pattern in patterns
        )


def profile_kernels(
    model: Callable[..., Any],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    method: str = "forward",
    backward: bool = False,
    targets: str | Sequence[str] = (),
    skip: str | Sequence[str] = (),
    keep_trivial: bool = False,
    sort: str = "time",
    warmup: int = 3,
    chrome_trace: str | os.PathLike[str] | None = None,
) -> Profile:
    """Count and time the kernels of one call, Inductor's fused ones included.

    The model, the arguments and the random streams are left as they were found.

    Args:
        method: the method to call, such as `"generate"`.
        backward: also differentiate the output's `.loss`, or else the sum of the outputs.
        targets: one or two, such as `["cpu", "cpu+inductor"]`. Each runs a copy of the model.
        skip: more kernels to leave out, by name. `*` stands for anything.
        keep_trivial: count views and allocations too.
        sort: `"time"`, `"count"` or `"name"`.
        warmup: calls before the one that is profiled.
        chrome_trace: a file for the timeline. Two targets get `NAME.1.json` and `NAME.2.json`.

    Example:
        print(opdiff.profile_kernels(model, (x,), targets=["cpu", "cpu+inductor"]))
    """
    patterns = (skip,) if isinstance(skip, str) else tuple(skip)
    timeline = None if chrome_trace is None else Path(chrome_trace)
    options = Options(backward, patterns, keep_trivial, sort, warmup, timeline)
    is_pair = not isinstance(targets, str) and len(targets) > 1
    return profile(calls_of(model, args, kwargs, method, targets), options, is_pair=is_pair)


def profile(calls: Iterable[Call], options: Options, *, is_pair: bool) -> Profile:
    profiler.refuse_inside_another()
    sides = []
    for number, call in enumerate(calls, 1):
        timeline = options.chrome_trace
        if timeline and is_pair:
            timeline = timeline.with_suffix(f".{number}{timeline.suffix}")
        sides.append(_measure(Runner(call), options, timeline))
    return Profile(tuple(sides), tables.kernel_table(sides))


def _measure(runner: Runner, options: Options, timeline: Path | None) -> Kernels:
    def run() -> None:
        output = runner.run()
        if options.backward:
            loss_of(output).backward()
        runner.synchronize()

    with runner.session(), tempfile.TemporaryDirectory(prefix="opdiff-") as folder:
        for _ in range(options.warmup):
            runner.rewind()
            run()
        runner.rewind()
        exported = Path(folder, "timeline.json")
        with compiled.labelled_graphs():
            found, notes = _collect(run, runner.device, exported, wants_export=bool(timeline))
        if timeline:
            with exported.open(encoding="utf-8", errors="replace") as lines:
                write_text(timeline, "chrome-trace", lines)
    by_name = defaultdict(list)
    for launch in found:
        by_name[launch.name].append(launch)
    skipped = {name: len(by_name.pop(name)) for name in sorted(filter(options.skips, by_name))}
    rows = sorted((_row(*named) for named in by_name.items()), key=_ORDERS[options.sort])
    written = str(timeline) if timeline else None
    return Kernels(runner.label, _totals(rows), rows, skipped, written, notes)


def _collect(
    run: Callable[[], None], device: torch.device, exported: Path, *, wants_export: bool
) -> tuple[list[Launch], list[str]]:
    activity: Any = getattr(ProfilerActivity, device.type.upper(), None)
    if device.type == "npu" and (ascend := getattr(sys.modules.get("torch_npu"), "profiler", None)):
        activities = [ascend.ProfilerActivity.CPU, ascend.ProfilerActivity.NPU]
        # Given a folder, it keeps its raw data there instead of in the working folder.
        handler = ascend.tensorboard_trace_handler(str(exported.parent), analyse_flag=False)
        with ascend.profile(activities=activities, on_trace_ready=handler) as finished:
            run()
        return _from_timeline(finished, exported, launches.on_npu), []
    if device.type in ("cuda", "xpu") and activity in torch.profiler.supported_activities():
        with profiler.profiling(activity) as finished:
            run()
        return _from_timeline(finished, exported, launches.on_gpu), []
    with compiled.labelled_kernels() as generated, profiler.profiling() as finished:
        run()
    found = list(launches.on_host(profiler.outermost_events(finished), generated))
    if wants_export:
        finished.export_chrome_trace(str(exported))
    notes = []
    if device.type != "cpu":
        notes.append(
            f"torch has no profiler for {device.type}: these are ops, with the host's time."
        )
    if getattr(sys.modules.get("torch._inductor.config"), "cpp_wrapper", False):
        notes.append(_CPP_WRAPPER)
    return found, notes


def _from_timeline(
    finished: Any, exported: Path, find: Callable[[list[Any]], Iterable[Launch]]
) -> list[Launch]:
    """Both profilers only warn when they fail, which must not read as a model without kernels."""
    finished.export_chrome_trace(str(exported))
    found: list[Launch] = []
    with contextlib.suppress(OSError, ValueError):
        data = json.loads(exported.read_text("utf-8", "replace"), strict=False)
        found = list(find(data["traceEvents"] if isinstance(data, dict) else data))
    if not found:
        raise OpdiffError(
            "The device's profiler reported no kernel. Either the model launched none, or "
            "profiling is not installed or not permitted here: see its warnings."
        )
    return found


def _row(name: str, runs: list[Launch]) -> KernelRow:
    inside = [launch.seconds for launch in runs if launch.is_compiled]
    seconds = sum(launch.seconds for launch in runs)
    return KernelRow(name, len(runs), seconds, len(inside), float(sum(inside)))


def _totals(rows: list[KernelRow]) -> KernelTotals:
    count, inside = sum(row.count for row in rows), sum(row.compiled_count for row in rows)
    seconds = float(sum(row.seconds for row in rows))
    spent = float(sum(row.compiled_seconds for row in rows))
    return KernelTotals(
        count, seconds, inside, spent, inside / (count or 1), spent / (seconds or 1)
    )
