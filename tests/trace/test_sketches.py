"""The numerics of a sketch, and format 2."""

import math
import random
import re
import shutil
import zlib
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import xxhash
from recording_support import REPOSITORY, read_whole
from sketch_support import build, record, step

import opdiff
from opdiff._trace import sketches
from opdiff._trace.projection import WIDTH
from opdiff._trace.schema import SKETCH_TABLES
from opdiff._trace.sketches import estimated_length, sketch_of, sketches_of_rows

FORMAT = (REPOSITORY / "docs/format.md").read_text(encoding="utf-8")
FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def apart(a, b):
    return estimated_length(sketch_of(a).projection.astype(float) - sketch_of(b).projection)


def shapes(count):
    choose = random.Random(0)
    widths = [1, 7, 64, 768, WIDTH - 1, WIDTH, 1024, 2 * WIDTH]
    return [(choose.randint(2, 300), choose.choice(widths)) for _ in range(count)]


def one_element(x):
    x.view(-1)[int(torch.randint(x.numel(), ()))] += 1


def swap_rows(x):
    rows = torch.randperm(len(x))[:2]
    x[rows] = x[rows.flip(0)]


CHANGES = {
    "noise": lambda x: x.add_(torch.randn_like(x) / 100),
    "scale": lambda x: x.mul_(1.01),
    "shift": lambda x: x.add_(0.01),
    "one element": one_element,
    "swapped rows": swap_rows,
    "transpose": lambda x: x.copy_(x.t().reshape(x.shape).flip(0)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_estimated_distance_is_near_the_true_one(change):
    for shape in shapes(40):
        before = torch.randn(shape)
        CHANGES[change](after := before.clone())
        assert 1 / 3 < apart(before, after) / float((after - before).norm()) < 2, shape


@pytest.mark.parametrize("scale", [1e-36, 1e-20, 1.0, 1e3, 1e20, 1e37])
def test_float32_arithmetic_adds_little_at_any_size(scale):
    for shape in shapes(8):
        x = torch.randn(shape).abs() * scale
        assert apart(x, x.double()) < 8 * 2**-24 * float(x.double().norm()), shape


def test_float64_keeps_its_precision_and_its_range():
    for scale in (1e-290, 1.0, 1e290):
        x = torch.rand(5000, dtype=torch.float64) * scale
        assert apart(x, x * (1 + 1e-12)) / sketch_of(x).norm == pytest.approx(1e-12, rel=0.05)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.complex64, torch.int64, torch.bool])
def test_a_sketch_depends_on_the_elements_and_not_on_their_layout(dtype):
    x = (torch.randn(6, 5, 4, 30) * 3).relu().to(dtype)
    padded = torch.zeros(6, 5, 4, 33, dtype=dtype)[..., 3:].copy_(x)
    wanted = sketch_of(x)
    for other in (x.flatten(), x.to(memory_format=torch.channels_last), padded, x.conj().conj()):
        found = sketch_of(other)
        assert (found.digest, found.projection.tolist()) == (
            wanted.digest,
            wanted.projection.tolist(),
        )
    assert sketch_of(x.flip(0)).digest != wanted.digest


def test_every_way_of_writing_a_mask_gives_one_sketch_and_hides_nothing():
    scores, hidden = torch.randn(40, 40).half().float(), torch.ones(40, 40).triu(1).bool()
    wanted = sketch_of(scores.masked_fill(hidden, 0))
    masked = [scores + hidden * low for low in (-1e4, -65504.0, -1e9, torch.finfo().min)]
    masked += [scores.masked_fill(hidden, -math.inf), scores.half().masked_fill(hidden, -65504)]
    found = [sketch_of(each) for each in masked]
    assert len({sketch.specials.pattern for sketch in found}) == 1
    for sketch in found:
        assert sketch.specials.masks + sketch.specials.infinities == 780
        assert estimated_length(sketch.projection - wanted.projection) < 1e-6 * wanted.norm


def test_one_float16_mask_among_many_elements_is_found():
    x = torch.zeros(1 << 21, dtype=torch.float16).index_fill(0, torch.tensor(9), -65504)
    assert sketch_of(x).specials.masks == 1


def test_large_negative_data_is_no_mask():
    outlier = torch.randn(1000).index_fill(0, torch.tensor(3), -5e4)
    for x in (torch.randn(1000) * 1e5, torch.randn(1000) - 2e4, outlier):
        assert sketch_of(x).specials == (0, 0, 0, 0)


def test_non_finite_elements_are_counted_and_placed():
    x = torch.randn(3000)
    x[5], x[2000], x[2001] = math.nan, math.inf, -math.inf
    assert sketch_of(x).specials[:3] == (1, 2, 0)
    assert apart(x, x.nan_to_num(0, 0, 0)) < 1e-4
    patterns = {sketch_of(y).specials.pattern for y in (x, x.roll(1), -x)}
    assert len(patterns) == 3


def test_whole_numbers_are_hashed_exactly():
    x = torch.randint(1 << 60, (3000,))
    changed = [x + (torch.arange(3000) == at) for at in (0, 1500, 2999)]
    changed.append(x ^ (torch.arange(3000) < 2) * -(1 << 63))
    assert len({sketch_of(y).digest for y in (x, *changed)}) == 5
    assert sketch_of((x % 99).int()).digest == sketch_of(x % 99).digest


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float8_e4m3fn, torch.int32])
def test_the_code_for_devices_gives_the_cpus_sketch(dtype, monkeypatch):
    monkeypatch.setattr("opdiff._trace.projection._HOST_BLOCK", 3)
    x = (torch.randn(10 * WIDTH + 5) * 9).to(dtype)
    if dtype in FLOATS:
        x[::7], x[11] = -math.inf, math.nan
    there, here = sketches._sketch(x, None, on_host=False), sketch_of(x)
    assert there.specials == here.specials
    assert estimated_length(there.projection - here.projection) < 4e-7 * here.norm


def test_no_setting_of_torch_changes_a_sketch():
    x = torch.randn(300, 300)
    wanted = sketch_of(x).projection.tolist()
    with torch.autocast("cpu"), torch.device("meta"), torch.inference_mode():
        assert sketch_of(x).projection.tolist() == wanted


def test_the_documented_formula_gives_the_recorded_sketch():
    (code,) = [b for b in re.findall(r"```python\n(.*?)```", FORMAT, re.DOTALL) if "def mix" in b]
    exec(code, documented := {})
    x, whole = torch.randn(7, 500, dtype=torch.float64), torch.randint(-9, 9, (2500,))
    assert documented["projection"](x.numpy()) == pytest.approx(sketch_of(x).projection)
    assert documented["checksum"](whole.numpy()) == sketch_of(whole).digest


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("count", [300, WIDTH, 3 * WIDTH + 5])
def test_sketches_made_in_a_batch_are_those_made_alone(dtype, count):
    rows = torch.randn(6, count).mul(torch.tensor([1, 1, 1, 0, 3e3, 1e-36])[:, None]).to(dtype)
    rows[1, ::3], rows[2, 7] = torch.finfo(dtype).min, torch.nan
    alone = list(map(sketch_of, rows))
    data = bytearray(rows.view(torch.uint8).numpy())
    batch = sketches_of_rows(data, dtype, [sketch.digest for sketch in alone])
    for mine, theirs in zip(batch, alone, strict=True):
        assert (mine.specials, mine.projection.dtype) == (theirs.specials, theirs.projection.dtype)
        assert estimated_length(mine.projection - theirs.projection) <= 2e-7 * theirs.norm


def test_the_format_2_sample_opens_whole_and_still_matches_its_program():
    shutil.copy(REPOSITORY / "golden/format-2.h5", ".")
    with opdiff.open("format-2.h5") as trace:
        read_whole(trace)
        assert (trace.level, trace.steps, trace.ended_early) == ("sketch", 2, None)
        (masked,) = [op.output_values[0] for op in trace if op.name == "aten.masked_fill"]
        assert masked.tensor() is None and masked.sketch().specials[:3] == (0, 64, 0)
    with h5py.File("format-2.h5") as file:
        assert file.attrs["version"] == 2 and file["projections"].compression == "gzip"
        assert set(file["sketches"]["words"]) == {64, 128}
    program = (REPOSITORY / "golden/format_2.py").read_text()
    exec(compile(program, str(REPOSITORY / "golden/format_2.py"), "exec"), scope := {})
    assert scope["check"].status == "matched"


@pytest.fixture
def packed():
    with opdiff.golden("bad.h5", update=True):
        step(*build())
    return Path("bad.h5")


def complaint(path):
    with pytest.raises(opdiff.TraceError) as caught, opdiff.open(path) as trace:
        read_whole(trace)
    return str(caught.value)


def test_a_table_that_would_inflate_past_the_limit_is_refused(packed):
    with h5py.File(packed, "r+") as file:
        del file["text"]
        options = {"chunks": (1 << 26,), "shuffle": True, "compression": "gzip"}
        text = file.create_dataset("text", (1 << 26,), "u1", **options)
        text.id.write_direct_chunk((0,), zlib.compress(bytes(1 << 26)))
    assert "/text declares more data than the file holds" in complaint(packed)


@pytest.mark.parametrize(
    "options", [{"compression": "lzf"}, {"compression": "gzip", "shuffle": True, "chunks": (5,)}]
)
def test_other_filters_and_chunks_are_refused(packed, options):
    with h5py.File(packed, "r+") as file:
        data = file["ops"][:]
        del file["ops"]
        file.create_dataset("ops", data=data, **options)
    assert "/ops is filtered in a way that the format does not allow" in complaint(packed)


def test_a_flipped_bit_in_a_golden_is_reported_or_changes_nothing(packed):
    def read():
        try:
            with opdiff.open(packed) as trace:
                trace.verify()
                return [table.tobytes() for table in trace._tables.values()]
        except opdiff.TraceError:
            return None

    sound, wanted, choose = packed.read_bytes(), read(), random.Random(0)
    for at in choose.sample(range(len(sound)), 60):
        packed.write_bytes(sound[:at] + bytes([sound[at] ^ 4]) + sound[at + 1 :])
        assert read() in (None, wanted)


def test_a_wrong_number_among_the_sketches_raises_only_trace_error():
    path = record("sketch", torch.tanh, torch.randn(500))
    sound, outcomes = path.read_bytes(), set()
    columns = [("sketches", name) for name in SKETCH_TABLES["sketches"].names]
    for name, column in [*columns, ("projections", slice(None))]:
        for number in (-2, 1, 2**31 - 1):
            path.write_bytes(sound)
            with h5py.File(path, "r+") as file:
                table = file[name][:]
                table[column] = np.int64(number).astype(table[column].dtype)
                file[name][:] = table
                file[name].attrs["xxh3_64"] = np.uint64(xxhash.xxh3_64_intdigest(table.tobytes()))
            try:
                outcomes.add(opdiff.compare(path, path).verdict)
            except opdiff.TraceError:
                outcomes.add("refused")
    assert {"refused", "match"} <= outcomes
