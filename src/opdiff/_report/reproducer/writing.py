"""Compares two traces, and writes the culprit's script and data."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from opdiff._check.replay import plain_torch
from opdiff._devices.switches import assignment
from opdiff._errors import OpdiffError
from opdiff._evidence.metrics import Tolerance
from opdiff._findings import Finding, Progress
from opdiff._report.comparing import FilePath, compare_files, no_progress
from opdiff._report.ranks.report import files_to_reproduce
from opdiff._report.reproducer.causes import script_for
from opdiff._report.reproducer.compiled import compiled_script
from opdiff._report.reproducer.culprit import Culprit
from opdiff._report.reproducer.script import Script, quoted
from opdiff._report.reproducer.shrinking import Shrinker
from opdiff._report.reproducer.values import device_of
from opdiff._trace import Trace

SHRINK_SECONDS = 30.0
_COMPILING = 4  # times as long, since each trial is a compile
_BUILT_IN_DEVICES = ("cpu", "cuda", "mps", "xpu")
# The settings that choose a kernel, with the values that a script restores.
_SETTINGS: dict[str, tuple[object, ...]] = {
    "torch.backends.mkldnn.enabled": (False,),
    "torch.backends.mkldnn.matmul.fp32_precision": ("bf16", "tf32"),
    "torch.backends.cuda.matmul.fp32_precision": ("tf32",),
    "torch.backends.cudnn.conv.fp32_precision": ("ieee",),
    "torch.backends.cudnn.benchmark": (True,),
    "torch.backends.cudnn.deterministic": (True,),
}


@dataclass(frozen=True, slots=True)
class Written:
    """`summary` is the script's docstring, a paragraph at a time."""

    script: Path
    data: Path
    culprit: Finding
    summary: tuple[str, ...]


def write_reproducer(
    reference: FilePath,
    candidate: FilePath,
    output: FilePath,
    *,
    tolerance: Tolerance = Tolerance(),  # noqa: B008
    overwrite: bool = False,
    imports: Sequence[str] = (),
    shrink_seconds: float = SHRINK_SECONDS,
    progress: Progress = no_progress,
) -> Written:
    """`imports` are the files and modules, already loaded, that define custom ops or a device."""
    path = Path(output)
    _check_writable(path, overwrite)
    report = compare_files(reference, candidate, tolerance, progress)
    if report.culprit is None:
        why = "the traces match" if report.verdict == "match" else "the comparison is inconclusive"
        raise OpdiffError(f"There is nothing to reproduce: {why}. See `opdiff compare`.")
    reference, candidate = files_to_reproduce(report)
    with Trace(reference) as left, Trace(candidate) as right, plain_torch():
        culprit = Culprit(report.culprit, {"reference": left, "candidate": right})
        _refuse_sketches(culprit)
        if culprit.is_compiled:
            script: Script = compiled_script(culprit, _COMPILING * shrink_seconds, progress)
        else:
            script = script_for(culprit, Shrinker(shrink_seconds, progress))
        if script.runs_ops:
            _load_libraries(script, culprit, imports, path.parent)
            _restore_settings(script, culprit)
        data = path.with_suffix(".npz")
        _save(script, script.source(data.name, _facts(culprit)), path, data)
    return Written(path, data, report.culprit, tuple(script.summary))


def _refuse_sketches(culprit: Culprit) -> None:
    """A wrong kernel or graph needs only its own side's tensors. Any other cause needs both."""
    is_alone = culprit.finding.cause == "kernel" or "fused_ops" in culprit.finding.details
    values = (*culprit.op.input_values, *culprit.op.output_values)
    if culprit.finding.cause == "kernel" and not any(value.is_sketched for value in values):
        return  # as after zooming
    for trace in [culprit.trace] if is_alone else culprit.traces.values():
        if trace.level == "sketch":
            raise OpdiffError(
                f"{trace.path} holds sketches, and a reproducer needs its tensors. Record it at "
                "the level 'full'."
            )


def _check_writable(path: Path, overwrite: bool) -> None:
    """A comparison can take minutes, so this comes first."""
    if path.suffix != ".py":
        raise OpdiffError(f"{path} is no name for a script. Give -o one like repro.py.")
    if not os.path.isdir(path.parent):  # noqa: PTH112  (`Path.is_dir` raises on a name too long)
        raise OpdiffError(f"{path} cannot be written: there is no folder {path.parent}.")
    if not os.access(path.parent, os.W_OK):
        raise OpdiffError(f"{path} cannot be written: {path.parent} is read-only.")
    for file in (path, path.with_suffix(".npz")):
        if os.path.isdir(file):  # noqa: PTH112
            raise OpdiffError(f"{file} cannot be written: it is a folder.")
        if os.path.lexists(file) and not overwrite:
            raise OpdiffError(f"{file} already exists. Use --overwrite to replace it.")


def _save(script: Script, source: str, path: Path, data: Path) -> None:
    """A full disk must not leave an old script beside half of the new data."""
    try:
        with tempfile.TemporaryDirectory(prefix=".opdiff-", dir=path.parent) as folder:
            with Path(folder, data.name).open("wb") as file:
                script.save_data(file)
            Path(folder, path.name).write_text(source, encoding="ascii", errors="backslashreplace")
            script.check(Path(folder, path.name))
            for target in (data, path):
                Path(folder, target.name).replace(target)
    except OSError as error:
        raise OpdiffError(f"{path} cannot be written: {error.strerror}.") from None


def _facts(culprit: Culprit) -> dict[str, str]:
    finding, environment = culprit.finding, culprit.trace.environment
    device = device_of(culprit.op)
    model = environment.get(f"device {device}")
    facts = {
        "recorded with": f"torch {environment.get('torch')} on {device}"
        + (f" ({model})" if model else "")
        + f", {environment.get('platform')}, threads: {environment.get('threads')}",
        "found in": f"{finding.module or 'the top level'}, {finding.phase}, step {finding.step}",
    }
    if source := finding.source:  # without its folders, which are no business of a bug report
        facts["line"] = f"{PureWindowsPath(source.file).name}:{source.line}  {source.code}"
    if finding.cause != "kernel":  # its message is about elements that shrinking has moved
        facts["finding"] = finding.message
    return facts


def _restore_settings(script: Script, culprit: Culprit) -> None:
    environment = culprit.trace.environment
    for name, settings in _SETTINGS.items():
        if environment.get(name) in settings:
            script.setup.append(assignment(name, settings[settings.index(environment[name])]))
    if environment.get("deterministic algorithms") is True:
        script.setup.append("torch.use_deterministic_algorithms(True, warn_only=True)")


def _load_libraries(script: Script, culprit: Culprit, imports: Sequence[str], folder: Path) -> None:
    """Only where torch alone lacks the op or the device, or they may change the compiler."""
    is_custom = not (culprit.op.name.startswith(("aten.", "prims.")) or culprit.is_compiled)
    if (
        not (is_custom or culprit.is_compiled)
        and script.device.partition(":")[0] in _BUILT_IN_DEVICES
    ):
        return
    if is_custom and not imports:
        script.setup.append("# Import the library that defines the op here.")
    for number, name in enumerate(imports):
        if name.endswith(".py") or not all(part.isidentifier() for part in name.split(".")):
            script.imports.add("runpy")
            file = f"Path(__file__).parent / {quoted(os.path.relpath(name, folder))}"
            # Kept in a variable, since torch unregisters a library's ops when it is collected.
            script.setup.append(f"library{number or ''} = runpy.run_path(str({file}))")
        else:
            script.imports.add("importlib")
            script.setup.append(f"importlib.import_module({quoted(name)})")
