"""Builds a script's source and its data.

A trace may come from anyone. Its text enters the source only through `quoted`, and an op's name
only as torch itself spells it.
"""

import math
import re
import textwrap
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from opdiff._errors import OpdiffError
from opdiff._ops import traits
from opdiff._ops.numbers import dtype_name
from opdiff._ops.registry import REGISTERED
from opdiff._printable import printable
from opdiff._report.reproducer.criteria import Criterion, common_dtype, widened
from opdiff._report.reproducer.values import device_of, packed
from opdiff._report.text import WIDTH
from opdiff._trace import Op, Value
from opdiff._trace.arguments import Device, Slot, Unrecorded, positions

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_INTRO = [
    'if hasattr(sys.stdout, "reconfigure"):',
    '    sys.stdout.reconfigure(errors="backslashreplace")',
    "for topic, text in ABOUT.items():",
    '    print(f"{topic}: {text}")',
    "print()",
]
_LOAD = '''\
def load(name, dtype, shape, strides, offset=0, device=device):
    """A tensor with its recorded layout. Dtypes that numpy lacks are stored as their bits."""
    memory = torch.from_numpy(data[name]).view(dtype).to(device)
    return memory.as_strided(shape, strides, offset)'''

_DIFFERS = """\
def differs(label, actual, expected):
    if actual.shape != expected.shape:
        print(f"{{label}}: expected shape {{list(expected.shape)}}, actual {{list(actual.shape)}}")
        return True
    actual, expected = actual.cpu().to({dtype}), expected.cpu().to({dtype})
    error = (actual - expected).abs()
    off = {test}
    print(f"{{label}}: {{int(off.sum())}} of {{off.numel()}} elements are off")
    for index in off.nonzero()[error[off].argsort(descending=True)[:3]].tolist():
        want, got = expected[tuple(index)].item(), actual[tuple(index)].item()
        print(f"  {{index}}: expected {{want:{form}}}, actual {{got:{form}}}")
{extra}    return bool(off.any())"""

_NEEDS_DEVICE = """\
try:
    torch.zeros(1, device=device)
except Exception as error:
    print(f"Cannot run on {device!r}; choose another with --device. {error!r}")
    sys.exit(2)"""


def quoted(text: str) -> str:
    """`repr`, in the script's own quotes where that changes nothing else."""
    literal = ascii(text)
    return literal if re.search(r"""['"\\]""", literal[1:-1]) else f'"{literal[1:-1]}"'


def callable_kernel(op: Op) -> Any:
    """The op in this torch, if it is known to be pure or the user has registered it."""
    if op.name in REGISTERED:
        return traits.find_kernel(op.name, op.overload)
    return traits.kernel_with_reference(op)


class Script:
    """Sections of source. `summary`, `setup` and `steps` are code: no trace text goes in raw."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.summary: list[str] = []
        self.setup: list[str] = []
        self.steps: list[str] = []
        self.imports = {"argparse", "sys"}
        self.arrays: dict[str, Any] = {}
        self.runs_ops = False
        self._definitions: list[str] = []
        self._adjustable: torch.dtype | None = None
        self._loads: dict[tuple[Value, bool], str] = {}

    def offer_dtype(self, dtype: torch.dtype) -> None:
        """Let `--dtype` replace this dtype in the calls that are defined afterwards."""
        self._adjustable = dtype

    def store(self, name: str, tensor: Tensor, dtype: torch.dtype) -> str:
        """Source for a tensor whose layout does not matter."""
        self.arrays[name] = widened(tensor, dtype).resolve_conj().contiguous().numpy()
        return f'torch.from_numpy(data["{name}"])'

    def define(self, source: str) -> None:
        self._definitions.append(source)

    def check(self, path: Path) -> None:
        """Given the script in a temporary subfolder. Raises if it is not fit to hand over."""

    def define_test(self, criterion: Criterion, dtype: torch.dtype, extra: str = "") -> None:
        """Define `differs`. `extra` is one more statement for it."""
        test = criterion.source
        if criterion.slack is not None:
            allowed = self.store("allowed", criterion.slack, torch.float64)
            test += f"\n    off &= ~(error <= {allowed})"
        form = "d" if dtype == torch.int64 else ".9g"
        extra = f"    {extra}\n" if extra else ""
        self._definitions.append(_DIFFERS.format(dtype=dtype, test=test, form=form, extra=extra))

    def define_call(self, function: str, op: Op, position: int, prefix: str = "") -> None:
        """Define a function that runs the op and returns one of its outputs."""
        self.runs_ops = True
        arguments = dict(op.arguments)
        if "device" in arguments and not op.input_values:
            arguments["device"] = Device(device_of(op))
        lines = [f"def {function}():", "    arguments = {"]
        lines += [
            f"        {quoted(name)}: {self._literal(item, op, prefix + name)},"
            for name, item in arguments.items()
        ]
        call = f"torch.ops.{callable_kernel(op)}(**arguments)"
        if (path := _path_to(position, op.returned)) is not None:
            ending = [f"    return {call}{path}"]
        else:
            before = next(before for before, after in op.written.items() if after == position)
            ending = [f"    {call}", f"    return arguments{_path_to(before, arguments)}"]
        self._definitions.append("\n".join([*lines, "    }", *ending]))

    def show_recorded(self, recorded: Tensor, expected: Tensor) -> None:
        """This comes before any op runs, so that it shows even where the device is absent."""
        dtype = common_dtype(recorded.dtype, expected.dtype)
        self.steps += [
            f"expected = {self.store('expected', expected, dtype)}",
            f'differs("recorded", {self.store("recorded", recorded, dtype)}, expected)',
        ]
        self.require_device()

    def require_device(self) -> None:
        """From here on the steps run ops."""
        if self.device != "cpu":
            self.steps.append(_NEEDS_DEVICE)

    def _literal(self, item: Any, op: Op, name: str) -> str:
        match item:
            case Slot(position):
                value = op.input_values[position]
                source = self._tensor(value, name, value.device == device_of(op))
                return f"{source}.to(dtype)" if value.dtype == self._adjustable else source
            case list() if positions(item):
                members = "".join(f"{' ' * 12}{self._literal(m, op, name)},\n" for m in item)
                return f"[\n{members}        ]"
            case list():
                return f"[{', '.join(self._literal(member, op, name) for member in item)}]"
            case Device(where):
                return "device" if where == device_of(op) else quoted(where)
            case torch.dtype() if item == self._adjustable:
                return "dtype"
            case Unrecorded() | dict():
                raise OpdiffError(f"{op.name} takes `{name}`, which a trace cannot hold: {item!r}.")
        return literal(item)

    def _tensor(self, value: Value, name: str, follows_device: bool) -> str:
        if (value, follows_device) not in self._loads:
            self._loads[value, follows_device] = self._load(packed(value), name, follows_device)
        return self._loads[value, follows_device]

    def _load(self, value: Value, name: str, follows_device: bool) -> str:
        stem = key = re.sub(r"\W", "_", name, flags=re.ASCII)[:40]
        while key in self.arrays or key in ("expected", "recorded", "allowed"):
            key = f"{stem}_{len(self.arrays)}" if key == stem else f"{key}_"
        memory = value.read_memory()
        try:
            self.arrays[key] = memory.numpy()
        except TypeError:
            self.arrays[key] = memory.view(_INTEGER_OF_SIZE[value.dtype.itemsize]).numpy()
        parts = [quoted(key), str(value.dtype), str(value.shape), str(value.strides)]
        parts += [f"offset={value.offset}"] * bool(value.offset)
        parts += [f"device={quoted(value.device)}"] * (not follows_device)
        source = f"load({', '.join(parts)})" + ".conj()" * value.layout.conj
        return f"torch._neg_view({source})" if value.layout.neg else source

    def source(self, data_name: str, facts: Mapping[str, str]) -> str:
        summary = "\n\n".join(textwrap.fill(text, WIDTH - 3) for text in self.summary)
        imports = "".join(f"import {module}\n" for module in sorted(self.imports))
        opening = [
            f'"""{summary}\n"""',
            f"{imports}from pathlib import Path\n\nimport numpy as np\nimport torch",
            "\n".join(["ABOUT = {", *map(_fact, facts, facts.values()), "}"]),
            "\n".join([*self._options(), *self.setup, _data_line(data_name)]),
        ]
        definitions = [_LOAD] * bool(self._loads) + self._definitions
        return (
            "\n\n\n".join(["\n\n".join(opening), *definitions, "\n".join(_INTRO + self.steps)])
            + "\n"
        )

    def _options(self) -> list[str]:
        if not self.runs_ops:
            return ["argparse.ArgumentParser(description=__doc__).parse_args()"]
        lines = [
            "parser = argparse.ArgumentParser(description=__doc__)",
            f'parser.add_argument("--device", default={quoted(printable(self.device))})',
        ]
        if self._adjustable is None:
            return [*lines, "device = parser.parse_args().device"]
        return [
            *lines,
            f'parser.add_argument("--dtype", default="{dtype_name(self._adjustable)}")',
            "options = parser.parse_args()",
            "device, dtype = options.device, getattr(torch, options.dtype)",
        ]

    def save_data(self, file: IO[bytes]) -> None:
        """As `np.savez_compressed` does, which would take an array named "file" for its own."""
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for name, array in self.arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)


def _data_line(name: str) -> str:
    return f"data = np.load(Path(__file__).with_name({quoted(name)}), allow_pickle=False)"


def _fact(topic: str, text: str) -> str:
    pieces = textwrap.wrap(printable(text), WIDTH - 12, drop_whitespace=False) or [""]
    if len(line := f'    "{topic}": {quoted("".join(pieces))},') <= WIDTH:
        return line
    return "\n".join([f'    "{topic}": (', *(f"        {quoted(p)}" for p in pieces), "    ),"])


def literal(item: Any) -> str:
    if isinstance(item, str):
        return quoted(item)
    if isinstance(item, complex):
        return f"complex({literal(item.real)}, {literal(item.imag)})"
    if isinstance(item, float) and not math.isfinite(item):
        return f'float("{item}")'
    return repr(item)  # None, a number, or one of torch's constants


def _path_to(position: int, item: Any) -> str | None:
    """The subscripts that lead to a tensor within nested arguments or results."""
    if isinstance(item, list | dict):
        for key, member in item.items() if isinstance(item, dict) else enumerate(item):
            if (rest := _path_to(position, member)) is not None:
                return f"[{literal(key)}]{rest}"
    return "" if item == Slot(position) else None
