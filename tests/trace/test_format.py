import math
import re
import shutil
from pathlib import Path

import h5py
import pytest
import torch
from recording_support import REPOSITORY, read_whole, recorded

import opdiff
from opdiff._trace.schema import HEAP_START, SKETCH_TABLES, TABLES

GOLDEN = REPOSITORY / "golden/format-1.h5"
FORMAT = (REPOSITORY / "docs/format.md").read_text(encoding="utf-8")
MANUAL = (REPOSITORY / "docs/recording.md").read_text(encoding="utf-8")
X = [[1, 2], [-3, 0.5]]


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", page, re.DOTALL)


def test_the_documented_code_reads_what_opdiff_reads(capsys):
    z = torch.tensor([1 + 2j, 3 - 4j])
    with recorded("run.h5") as run:
        cache = torch.zeros(3, 1000)
        cache[:, 5].fill_(2)
        cache[1, 900:].add_(1)
        cache.t()[3:8].bfloat16().gt(0).long()
        z.conj().imag.sum()
        wide = torch.arange(70_001.0)
        (wide * 0.1 / wide.exp()).relu()
        wide * (wide < 300)
        torch.empty(2)
        torch.ones(0)
    documented = {}
    exec(python_blocks(FORMAT)[0], documented)
    assert capsys.readouterr().out.startswith("aten.zeros [array([[0., 0.")
    with h5py.File("run.h5") as file:
        assert (file["buffers"]["base"] >= 0).sum() == 2
        assert (file["buffers"]["base"] == -2).sum() == 3
        found = [documented["outputs"](file, row)[0] for row in file["ops"]]
    assert found[-2:] == [None, None]
    assert [array.tolist() for array in found[:-2]] == [
        op.outputs[0].tolist() for op in list(run)[:-2]
    ]


@pytest.mark.parametrize("name", [n for n, t in (TABLES | SKETCH_TABLES).items() if t.names])
def test_every_table_and_column_is_documented(name):
    (section,) = [s for s in FORMAT.split("\n\n") if s.startswith(f"**`{name}`**")]
    table = (TABLES | SKETCH_TABLES)[name]
    columns = [(column, table[column].str[1:]) for column in table.names]
    assert re.findall(r"`(\w+)`\s\(([iu]\d)\)", section) == columns


def test_the_seal_lays_the_heap_over_the_log():
    with recorded() as run:
        torch.ones(2)
        run.step()
        log = run.path.read_bytes()[HEAP_START:]
    with h5py.File(run.path) as file:
        assert dict(file.attrs) == {"format": b"opdiff-trace", "version": 1}
        assert set(file) == {"heap", *TABLES}
        assert file["heap"].id.get_offset() == HEAP_START
        assert file["heap"][: len(log)].tobytes() == log


def test_the_manuals_examples_run_and_print_what_it_shows(capsys):
    scope = {}
    for block in python_blocks(MANUAL):
        exec(block, scope)
    assert f"```text\n{capsys.readouterr().out}```" in MANUAL


@pytest.fixture
def golden():
    with opdiff.open(shutil.copy(GOLDEN, "golden.h5")) as trace:
        yield trace


def named(trace, name):
    return [op for op in trace if op.name == name]


def test_the_format_3_sample_opens_whole():
    with opdiff.open(REPOSITORY / "golden/format-3.h5") as trace:
        read_whole(trace)
        zeros = torch.zeros(70_001)
        zeros[:3] = torch.tensor([1.0, -2.0, 3.0])
        assert trace.level == "full"
        assert torch.equal(trace[-1].outputs[0], (zeros * 0.1 + 3) / 7 - zeros)


def test_the_format_1_golden_opens_whole_and_holds_no_machine_path(golden):
    read_whole(golden)
    assert (golden.steps, golden.ended_early) == (2, None)
    assert golden.environment["torch"].startswith("2.13.0")
    files = {frame.file for op in golden for frame in op.stack}
    assert {file.partition("/")[0] for file in files} == {"format_1.py", "torch"}
    assert Path(golden.path).stat().st_size < 100_000


def test_the_format_1_golden_holds_a_training_step(golden):
    first, second = named(golden, "aten.addmm")
    assert (first.root, first.module, first.step, second.step) == ("Sequential", "0", 0, 1)
    assert [t.tolist() for t in first.inputs] == [[0.5], X, [[1], [2]]]
    assert first.outputs[0].tolist() == [[5.5], [-1.5]]
    (gate,) = named(golden, "aten.threshold_backward")
    assert (gate.phase, gate.module, golden[gate.forward].name) == ("backward", "1", "aten.relu")
    assert (str(gate.source), gate.source.code) == ("format_1.py:18", "model(x).sum().backward()")
    update = named(golden, "aten.add_")[0]
    assert (update.phase, update.arguments["alpha"]) == ("optimizer", -0.25)
    assert update.input_values[0].label == "0.weight"
    assert update.outputs[0].tolist() == [[0.75, 1.5]]
    results = {result.name: result.value.tensor().tolist() for result in golden.results}
    assert results["gradient of 0.weight"] == [[1, 2]]


def test_the_format_1_golden_holds_dtypes_patches_and_skips(golden):
    casts = {str(op.output_values[0]): op.outputs[0] for op in named(golden, "aten._to_copy")}
    assert {name: tensor.float().tolist() for name, tensor in casts.items()} == {
        "bfloat16[2, 2]": X,
        "float16[2, 2]": X,
        "float8_e4m3fn[2, 2]": X,
        "float64[2, 2]": X,
        "int8[2, 2]": [[1, 2], [-3, 0]],
        "bool[2, 2]": [[1, 1], [1, 1]],
    }
    assert named(golden, "aten._conj")[0].outputs[0].tolist() == [1 - 2j, -3 - 0.5j]
    assert named(golden, "aten.clamp")[0].arguments["min"] == -math.inf
    assert named(golden, "aten._to_sparse")[0].output_values[0].skipped == "sparse tensor"
    (cached,) = named(golden, "aten.abs")[0].input_values
    assert cached.content_hash is None
    assert cached.tensor().tolist() == [[1, 2, -1, -2, 0], [-3, 0.5, 3, -0.5, 0]]
    (opaque,) = named(golden, "opdiff.opaque_write")
    assert (opaque.inputs[0], opaque.outputs[0].tolist()) == (None, [1.25, 2.5])
