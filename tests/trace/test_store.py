import tracemalloc

import h5py
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from recording_support import all_bits, bits, recorded
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

import opdiff
from opdiff._trace.patches import apply_patch, make_patch

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)


def stored_sizes(run):
    with h5py.File(run.path) as file:
        return file["buffers"]["stored"].tolist()


def test_equal_tensors_and_views_are_stored_once():
    x = torch.randn(100, 100)
    with recorded() as run:
        for _ in range(5):
            x.clone().t()[3:]
    assert stored_sizes(run) == [x.nbytes]
    assert len({op.output_values[0].content_hash for op in run}) == 1


def test_uninitialised_memory_is_not_stored():
    with recorded() as run:
        torch.empty(1000).fill_(2)
    assert stored_sizes(run) == [4000]


@pytest.mark.parametrize("allocate", [torch.zeros, torch.empty])
@pytest.mark.parametrize(
    "write",
    [
        lambda cache, at, new: cache[:, at : at + 1].copy_(new),
        lambda cache, at, new: cache.index_copy_(1, torch.tensor([at]), new),
        lambda cache, at, new: cache.__setitem__((slice(None), torch.tensor([at])), new),
    ],
    ids=["slice", "index_copy", "index_put"],
)
def test_a_partial_write_stores_only_what_was_written(allocate, write):
    tokens = torch.randn(20, 4, 1, 32)
    with recorded() as run:
        cache = allocate(4, 2048, 32)
        for at, new in enumerate(tokens):
            write(cache, at, new)
            cache[:, : at + 1].sum()
    assert sum(stored_sizes(run)) < cache.nbytes + 3 * tokens.nbytes
    for at, op in enumerate(run.named("aten.sum")):
        assert bits(op.inputs[0]) == bits(cache[:, : at + 1])
    assert "opdiff.opaque_write" not in run.names


def test_a_long_series_of_patches_reads_back_in_any_order():
    with recorded() as run:
        x = torch.zeros(5000)
        for at in range(200):
            x[at].fill_(1)
            x.sum()
    totals = [op.inputs[0].sum().item() for op in reversed(run.named("aten.sum"))]
    assert totals == list(range(200, 0, -1))


def test_tensors_stream_to_disk_rather_than_pile_up():
    x = torch.randn(50_000)
    with recorded() as run:
        x.add(0)
        tracemalloc.start()
        for number in range(200):
            x.add(number)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        run.step()
        assert run.path.stat().st_size > 190 * x.nbytes
    assert peak < 20 * x.nbytes


def test_opening_and_iterating_reads_no_tensor():
    x = torch.randn(1 << 20)
    with recorded() as run:
        x.neg()
    tracemalloc.start()
    with opdiff.open(run.path) as trace:
        assert [repr(op.outputs) for op in trace] == ["[float32[1048576]]"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 4


def test_a_tensor_that_was_read_is_the_readers_own():
    with recorded() as run:
        torch.ones(2)
    run[0].outputs[0].zero_()
    assert run[0].outputs[0].tolist() == [1, 1]


def test_reading_a_tensor_after_closing_is_a_clear_error():
    with recorded() as run:
        torch.ones(2)
    with opdiff.open(run.path) as trace:
        (op,) = trace
    with pytest.raises(opdiff.TraceError, match="is closed"):
        op.outputs[0]


def test_the_same_run_gives_the_same_bytes():
    runs = []
    for _ in range(2):
        torch.manual_seed(0)
        with recorded() as run:
            torch.randn(3, requires_grad=True).tanh().sum().backward()
        runs.append(run.path.read_bytes())
    assert runs[0] == runs[1]


def test_a_path_may_hold_spaces_pluses_and_accents():
    with recorded("new folder/é + ü/cpu+bf16 run.h5") as run:
        torch.ones(2)
    assert run[0].outputs[0].tolist() == [1, 1]
    assert [file.name for file in run.path.parent.iterdir()] == ["cpu+bf16 run.h5"]


def test_a_trace_is_replaced_only_on_request_and_its_readers_are_unharmed():
    with recorded("run.h5") as old:
        torch.ones(2)
    refused = pytest.raises(opdiff.OpdiffError, match=r"run\.h5 already exists.*overwrite=True")
    with refused, opdiff.record("run.h5"):
        pass
    with opdiff.record("run.h5", overwrite=True):
        torch.zeros(2)
    with opdiff.open("run.h5") as new:
        assert (old[0].outputs[0].tolist(), new[0].outputs[0].tolist()) == ([1, 1], [0, 0])


@pytest.mark.parametrize(
    ("path", "cause"), [(".", "is a folder"), ("file/run.h5", "cannot be written")]
)
def test_an_impossible_destination_is_a_clear_error(tmp_path, path, cause):
    (tmp_path / "file").touch()
    with pytest.raises(opdiff.OpdiffError, match=cause), opdiff.record(path, overwrite=True):
        pass


@seeded
@given(st.integers(0, 400), st.integers(0, 99), st.lists(st.integers(0, 399), max_size=8))
def test_a_patch_turns_the_old_bytes_into_the_new(size, start, changes):
    data = np.arange(start + size + 5, dtype=np.uint8)
    expected = data.copy()
    expected[[start + at for at in changes if at < size]] += 1
    part = slice(start, start + size)
    apply_patch(data, make_patch(data[part], expected[part], start))
    assert data.tobytes() == expected.tobytes()


class Cloning(TorchDispatchMode):
    """The obvious recorder: copies every tensor before and after every op."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        inputs = self.copies((args, kwargs))
        result = func(*args, **(kwargs or {}))
        self.ops.append((inputs, self.copies(args[0] if result is None else result)))
        return result

    def copies(self, item):
        with _disable_current_modes():
            leaves = tree_leaves(item)
            return all_bits(leaf.clone() for leaf in leaves if isinstance(leaf, torch.Tensor))


def index(x, n):
    return torch.tensor([n % len(x)])


MOVES = [
    lambda x, n: x.t(),
    lambda x, n: x[n % len(x) :],
    lambda x, n: x[: 1 + n % len(x)],
    lambda x, n: x[:: 1 + n % 3],
    lambda x, n: x[n % len(x)].unsqueeze(0),
    lambda x, n: x.view(torch.int32).bitwise_xor_(n).view(torch.float32),
    lambda x, n: x + n,
    lambda x, n: x.clone(),
    lambda x, n: x.add_(n),
    lambda x, n: x.zero_(),
    lambda x, n: x.data.mul_(2),
    lambda x, n: torch.add(torch.ones(x.shape), n, out=x),
    lambda x, n: x.index_fill_(0, index(x, n), n),
    lambda x, n: x.index_put_((index(x, n),), torch.tensor(1.0), accumulate=True),
    lambda x, n: x.masked_fill_(x > n % 3, -1),
    lambda x, n: torch._foreach_add_([x[0], x[-1]], n)[-1].unsqueeze(0),
    lambda x, n: np.add(x.numpy()[0], n, out=x.numpy()[0]) is None or x,
]


@seeded
@given(
    st.sampled_from([(3, 4), (40, 70), (200, 250)]),
    st.lists(
        st.tuples(st.sampled_from(MOVES), st.integers(0, 99), st.integers(0, 299)), min_size=8
    ),
)
def test_any_program_of_views_and_writes_reads_back_as_its_clones(shape, program):
    tensors = [torch.randn(shape)]
    with recorded() as run, Cloning() as cloning:
        for move, pick, number in program:
            tensors.append(move(tensors[pick % len(tensors)], number))
        for tensor in tensors:
            tensor.neg()
    found = [(all_bits(op.inputs), all_bits(op.outputs)) for op in run if op.kind == "op"]
    assert len(found) == len(cloning.ops)
    assert [at for at, op in enumerate(found) if op != cloning.ops[at]] == []
    run.trace.verify()
    run.trace.close()
    run.path.unlink()
