"""What `empty` leaves in memory may be someone else's data, and is not stored."""

import contextlib
import re
import struct
import zipfile
import zlib
from base64 import b64decode
from pathlib import Path

import numpy as np
import pytest
import torch
from faults import planted, scaled
from recording_support import all_bits, read_whole
from support import assert_match, blamed

import opdiff
from opdiff._report.reproducer import write_reproducer

MARKER = 7306412.0
FIRST_HALF = torch.arange(8)
GAIN = 1.0  # of the code outside torch's own ops, which a test makes wrong


def half_rows(x):
    return FIRST_HALF[:, None].expand_as(x)


def assigned(x, index):
    out = torch.empty(16, x.shape[1])
    out[index] = x
    return out[index] if isinstance(index, slice) else out[:8]


def scattered(write):
    def program(x):
        write(out := torch.empty(16, x.shape[1]), x)
        return out[:8]

    return program


def columns(x):
    out = torch.empty(8, 2 * x.shape[1])
    out[:, ::2] = x
    return out[:, ::2]


def half_written(x):
    out = torch.empty(16, x.shape[1])
    out[:8] = x
    return out


def twice(x):
    out = torch.empty(16, x.shape[1])
    out[:3], out[3:8] = x[:3], x[3:]
    return out[:8]


def after_an_error(x):
    out = torch.empty(16, x.shape[1])
    with contextlib.suppress(RuntimeError):
        out.copy_(x)
    with contextlib.suppress(IndexError):
        out.index_fill_(0, torch.tensor([16]), 1)
    return out[:8].copy_(x)


def through_numpy(x, part):
    out = torch.empty(16, x.shape[1])
    part(out.numpy())[:] = x.numpy() * GAIN
    return part(out)


def grown_for_numpy(x):
    out = x.clone().resize_(16, x.shape[1])
    out.numpy()[8:12] = x[:4].numpy()
    return out[4:12]


def then_cleared(x):
    out = torch.empty(16, x.shape[1])
    out.numpy()[:8] = x.numpy()
    out[12:] = 0
    torch.zeros_like(out)
    return out[:8]


def bracketed(x):
    with opdiff.opaque("half", x):
        out = x.new_empty(16, x.shape[1])
        out.numpy()[:8] = x.numpy() * GAIN
    return out[:8]


@torch.library.custom_op("unwritten::into", mutates_args=["out"])
def into(out: torch.Tensor, x: torch.Tensor) -> None:
    out.numpy()[: len(x)] = x.numpy() * GAIN


@torch.library.custom_op("unwritten::padded", mutates_args=())
def padded(x: torch.Tensor) -> torch.Tensor:
    out = x.new_empty(16, x.shape[1])
    out[: len(x)] = x * GAIN
    return out


@torch.library.custom_op("unwritten::first_rows", mutates_args=())
def first_rows(cache: torch.Tensor) -> torch.Tensor:
    return cache[:8].clone()


padded.register_fake(lambda x: x.new_empty(16, x.shape[1]))


def cached(x):
    into(cache := torch.empty(16, x.shape[1]), x)
    return cache


OUTSIDE = {
    "numpy": lambda x: through_numpy(x, lambda out: out[:8]),
    "numpy, with gaps": lambda x: through_numpy(x, lambda out: out[::2]),
    "numpy, then an op": then_cleared,
    "numpy, after a resize": grown_for_numpy,
    "bracketed": bracketed,
    "custom op": scattered(into),
    "inside a custom op": lambda x: padded(x)[:8],
}
FILLS = OUTSIDE | {
    "slice": lambda x: assigned(x, slice(8)),
    "indices": lambda x: assigned(x, FIRST_HALF),
    "booleans": lambda x: assigned(x, torch.arange(16) < 8),
    "index_copy": scattered(lambda out, x: out.index_copy_(-2, FIRST_HALF, x)),
    "scatter": scattered(lambda out, x: out.scatter_(0, half_rows(x), x)),
    "put": scattered(lambda out, x: out.put_(torch.arange(x.numel()), x)),
    "mask": scattered(lambda out, x: out.masked_scatter_(torch.arange(16)[:, None] < 8, x)),
    "out": scattered(lambda out, x: torch.neg(x, out=out[:8])),
    "shrunk out": lambda x: torch.neg(x, out=torch.empty(2 * x.numel()).resize_(0)),
    "grown out": lambda x: torch.neg(x, out=torch.empty(16)[16:]),
    "columns": columns,
    "gaps": lambda x: torch.empty_strided(x.shape, (2 * x.shape[1], 1)).copy_(x),
    "resize": lambda x: x.clone().resize_(16, x.shape[1])[:8],
    "twice": twice,
    "cloned": lambda x: half_written(x).clone()[:8],
    "rearranged": lambda x: half_written(x).T.contiguous().T[:8],
    "after an error": after_an_error,
}


@contextlib.contextmanager
def freed_memory_holds(number):
    """Beneath the recorder, since an allocator does not promise which block it hands out again."""

    def fill(tensor, start=0):
        if tensor.dtype == torch.float32:
            count = tensor.untyped_storage().nbytes() // 4
            tensor.as_strided((count,), (1,), 0)[start:].fill_(number)

    with (
        planted("empty.memory_format", fill),
        planted("empty_strided", fill),
        planted(
            "resize_",
            lambda out: fill(out, out.numel() // 2),
            when=lambda _, size, **__: size[0] == 16,
        ),
    ):
        yield


def record(name, program, *args, level="full", garbage=MARKER, fault=None):
    with freed_memory_holds(garbage), fault or torch.no_grad(), opdiff.record(name, level):
        program(*args)
    return name


def holds_the_marker(data):
    return struct.pack("<f", MARKER) in data or re.search(rb"7306412|7\.3\d*e\+?0?6", data)


def written_files():
    """With what is compressed inside them."""
    yield from (path.read_bytes() for path in Path().glob("*.*"))
    with zipfile.ZipFile("repro.npz") as archive:
        yield from map(archive.read, archive.namelist())
    (block,) = re.findall(rb'id="part-0">([^<]*)', Path("page.html").read_bytes())
    yield zlib.decompress(b64decode(block))


def data(width):
    return torch.linspace(-1, 1, 8 * width).view(8, width)


@pytest.mark.parametrize(("level", "width"), [("full", 4), ("full", 4096), ("sketch", 4)])
@pytest.mark.parametrize("how", FILLS)
def test_only_what_was_written_is_stored(how, level, width):
    x, seen = data(width), []
    record("run.h5", lambda: seen.append(FILLS[how](x).neg_()), level=level)
    assert MARKER in torch.empty(0).set_(seen[0].untyped_storage())
    assert all_bits(seen) == all_bits([-FILLS[how](x)])
    assert not holds_the_marker(Path("run.h5").read_bytes())
    with opdiff.open("run.h5") as trace:
        read_whole(trace)
        assert all_bits(trace[-1].outputs) == all_bits(seen)
        assert trace[-1].input_values[0].state == "initialised"


@pytest.mark.parametrize("how", ["slice", "index_copy", "columns", "resize", "numpy", "custom op"])
def test_nor_does_it_reach_the_page_or_the_reproducer(how):
    def program():
        return FILLS[how](data(16)).tanh().sum(0)

    traces = record("a.h5", program), record("b.h5", program, fault=planted("tanh", scaled(0.1)))
    report = opdiff.compare(*traces)
    assert blamed(report) == ("aten.tanh", "kernel")
    report.write_html("page.html")
    write_reproducer(*traces, "repro.py")
    assert not any(map(holds_the_marker, written_files()))


def test_a_wrong_scatter_into_empty_memory_is_named_and_its_reproducer_is_clean():
    def program():
        out = torch.empty(16, 16)
        out[12] = 1
        return out.index_copy_(0, FIRST_HALF, data(16))[:8].exp()

    fault = planted("index_copy_", lambda out: out[2].mul_(2))
    report = opdiff.compare(record("a.h5", program), record("b.h5", program, fault=fault))
    assert blamed(report) == ("aten.index_copy_", "kernel")
    report.write_html("page.html")
    write_reproducer("a.h5", "b.h5", "repro.py", shrink_seconds=0)
    assert not any(map(holds_the_marker, written_files()))


@pytest.mark.parametrize("how", ["indices", "booleans", "index_copy", "scatter", "put", "mask"])
def test_a_scatter_that_writes_what_was_there_has_still_written(how):
    path = record("run.h5", lambda: FILLS[how](torch.full((8, 4), 3.0)).exp(), garbage=3.0)
    with opdiff.open(path) as trace:
        assert trace[-1].inputs[0].eq(3).all()
        assert trace[-1].input_values[0].state == "initialised"


def test_a_scatter_that_adds_to_garbage_is_not_a_wrong_kernel():
    def program():
        out = torch.empty(16, 4)
        out[:4] = 1
        return out.index_add_(0, FIRST_HALF, data(4))[:4].exp()

    assert_match(opdiff.check(record("run.h5", program)))


@pytest.mark.parametrize("level", ["full", "sketch"])
@pytest.mark.parametrize("how", FILLS)
def test_other_garbage_on_each_side_is_no_difference(how, level):
    def program():
        return FILLS[how](data(32)).exp()

    sides = [record(f"{n}.h5", program, level=level, garbage=n) for n in (MARKER, 5.0)]
    assert_match(opdiff.compare(*sides))


@pytest.mark.parametrize("how", ["slice", "index_copy", "resize", "cloned"])
def test_garbage_that_reaches_a_result_is_still_a_finding(how):
    def program():
        return FILLS[how](data(4)).as_strided((16, 4), (4, 1)).sum(0)

    sides = [record(f"{n}.h5", program, garbage=n) for n in (MARKER, 5.0)]
    assert blamed(opdiff.compare(*sides))[1] == "input"


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_code_that_fills_part_of_a_cache(backend, inductor):
    def step(cache, x):
        return cache.index_copy_(0, FIRST_HALF, x.sin())[:8].cos()

    def program(function):
        function(torch.empty(16, 4), data(4))

    torch.compiler.reset()
    compiled = record("compiled.h5", program, torch.compile(step, backend=backend))
    assert not holds_the_marker(Path(compiled).read_bytes())
    assert_match(opdiff.compare(record("eager.h5", program, step), compiled))


def test_a_cast_of_a_half_written_tensor_is_compared_where_it_was_written():
    def program(x):
        opdiff.result("copy", half_written(x).double())

    sides = [record(f"{n}.h5", program, data(4), garbage=n) for n in (MARKER, 5.0)]
    assert struct.pack("<d", MARKER) not in Path(sides[0]).read_bytes()
    assert_match(opdiff.compare(*sides))
    assert opdiff.compare(sides[0], record("other.h5", program, -data(4))).verdict == "diverged"


@pytest.mark.parametrize("how", OUTSIDE)
def test_zeros_that_were_there_are_no_difference(how):
    def program():
        return OUTSIDE[how](data(32).relu()).exp()

    assert_match(opdiff.compare(*(record(f"{n}.h5", program, garbage=n) for n in (MARKER, 0.0))))


WRITERS = {
    "numpy": "opdiff.opaque_write",
    "bracketed": "half",
    "custom op": "unwritten.into",
    "inside a custom op": "unwritten.padded",
}


@pytest.mark.parametrize("level", ["full", "sketch"])
@pytest.mark.parametrize("width", [32, 1 << 16], ids=["in one block", "in two"])
@pytest.mark.parametrize("how", WRITERS)
def test_a_whole_write_of_some_bytes_that_were_there_is_stored_whole(how, width, level):
    x = data(2 * width).view(16, width).clamp(max=0.5)

    def program():
        if how == "inside a custom op":
            return padded(x).exp()
        with opdiff.opaque("half", x) if how == "bracketed" else contextlib.nullcontext():
            out = torch.empty(x.shape)
            into(out, x) if how == "custom op" else np.copyto(out.numpy(), x.numpy())
        return out.t().exp()

    paths = [record(f"{n}.h5", program, level=level, garbage=n) for n in (0.5, MARKER)]
    with opdiff.open(paths[0]) as warm, opdiff.open(paths[1]) as cold:
        assert [op.name for op in warm] == [op.name for op in cold]
        (mine,), (theirs,) = (next(t.named(WRITERS[how])).output_values for t in (warm, cold))
        assert mine.state == "initialised"
        assert mine.sketch().digest == theirs.sketch().digest
        warm.verify()
    assert_match(opdiff.compare(*paths))


@pytest.mark.parametrize("level", ["full", "sketch"])
@pytest.mark.parametrize("how", WRITERS)
def test_a_wrong_partial_write_from_outside_is_named(how, level, monkeypatch):
    def program():
        return OUTSIDE[how](data(32)).exp().sum(0)

    right = record("a.h5", program, level=level)
    monkeypatch.setitem(globals(), "GAIN", 1.01)
    report = opdiff.compare(right, record("b.h5", program, level=level, garbage=5.0))
    assert blamed(report) == (WRITERS[how], "tolerance")
    report.write_html("page.html")


def test_a_custom_op_that_reads_a_half_written_cache_is_compared_and_stores_none_of_the_rest(
    monkeypatch,
):
    def program():
        return first_rows(cached(data(32))).exp()

    sides = [record(f"{n}.h5", program, garbage=n) for n in (MARKER, 5.0)]
    assert not holds_the_marker(Path(sides[0]).read_bytes())
    assert_match(opdiff.compare(*sides))
    wrong = record("wrong.h5", program, fault=planted("clone", scaled(0.1)))
    assert blamed(opdiff.compare(sides[1], wrong))[0] == "unwritten.first_rows"
    monkeypatch.setitem(globals(), "GAIN", 1.01)
    assert blamed(opdiff.compare(sides[1], record("gain.h5", program)))[0] == "unwritten.into"


def test_a_few_elements_that_a_kernel_left_as_they_were_reach_the_next_kernel():
    x = data(32).repeat(2, 1)
    with opdiff.open(record("run.h5", lambda: first_rows(cached(x)), garbage=x[3, 3])) as trace:
        assert trace[-1].inputs[0].equal(x) and trace[-2].outputs[0].equal(x)


def test_bytes_that_were_there_are_not_lost_to_a_later_write():
    def program():
        out = cached(data(64).view(16, 32).clamp(max=0.5))
        out[0] = 1
        return out.exp().sum(0)

    def plain():
        out = data(64).view(16, 32).clamp(max=0.5)
        out[0] = 1
        return out.exp().sum(0)

    warm = record("warm.h5", program, garbage=0.5)
    assert_match(opdiff.compare(record("cold.h5", program), warm))
    assert_match(opdiff.compare(record("plain.h5", plain), warm))


def test_bytes_that_were_there_may_be_read_in_another_dtype():
    x = data(64).view(16, 32).clamp(max=0.5)
    with opdiff.open(record("a.h5", lambda: cached(x).view(torch.int16) + 1, garbage=0.5)) as trace:
        assert next(trace.named("unwritten.into")).outputs[0].equal(x)


def test_a_gradient_with_bytes_that_were_there_is_stored_whole():
    x = data(32).clamp(max=0.5)

    class Product(torch.autograd.Function):
        forward = staticmethod(lambda context, weight: (weight * x).sum())

        @staticmethod
        def backward(context, _):
            into(gradient := torch.empty(x.shape), x)
            return gradient

    @torch.enable_grad()
    def program():
        Product.apply(torch.ones(x.shape, requires_grad=True)).backward()

    with opdiff.open(record("run.h5", program, garbage=0.5)) as trace:
        assert trace[-1].outputs[0].equal(x)


GRAPHS = {
    "intermediate": lambda x: half_written(x.sin())[:8].cos(),
    "scatter": lambda x: FILLS["index_copy"](x.sin()).cos(),
    "view": lambda x: half_written(x.sin())[:8],
    "whole": lambda x: half_written(x.sin()),
    "custom op": lambda x: cached(x.sin())[:8].cos(),
    "inside a custom op": lambda x: padded(x.sin())[:8].cos(),
}


@pytest.mark.parametrize("how", GRAPHS)
@pytest.mark.parametrize(
    "backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_compiled_code_that_allocates(backend, how, inductor, monkeypatch):
    def allocate(size, stride, dtype):  # Inductor's own way goes past the dispatcher
        return torch.empty_strided(size, stride, dtype=dtype)

    def program(function):
        function(data(4))[:8].exp()

    monkeypatch.setattr(torch._C._dynamo.guards, "_empty_strided_cpu", allocate)
    torch.compiler.reset()
    compiled = record("compiled.h5", program, torch.compile(GRAPHS[how], backend=backend))
    assert not holds_the_marker(Path(compiled).read_bytes())
    assert_match(opdiff.compare(record("eager.h5", program, GRAPHS[how], garbage=5.0), compiled))


def test_the_padding_of_a_graphs_output_is_not_stored():
    def padding(graph, _):
        return lambda *args: [torch.empty(8, 6)[:, :4].copy_(graph(*args)[0])]

    def program(function):
        function(data(4)).exp()

    torch.compiler.reset()
    compiled = record("compiled.h5", program, torch.compile(lambda x: x.sin(), backend=padding))
    assert not holds_the_marker(Path(compiled).read_bytes())
    assert_match(opdiff.compare(record("eager.h5", program, torch.sin), compiled))
