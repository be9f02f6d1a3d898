"""Sparse, nested, quantized and mkldnn tensors and wrapper subclasses, by their stand-ins."""

import gc
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from recording_support import all_bits, bits, read_whole, recorded, run_script
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import opdiff
from opdiff._golden.contents import write_golden

pytestmark = pytest.mark.filterwarnings("ignore")

aten = torch.ops.aten
DENSE = torch.arange(-200.0, 376).view(24, 24).mul(37).remainder(11).sub(4).relu()


def nested(dense, layout):
    return torch.nested.as_nested_tensor([dense[:9], dense[9:]], layout=layout)


# How to make one from a dense tensor, its kind, and its stand-in.
KINDS = {
    "coo": (torch.Tensor.to_sparse, "sparse tensor", DENSE),
    "csr": (torch.Tensor.to_sparse_csr, "sparse tensor", DENSE),
    "bsc": (lambda x: x.to_sparse_bsc((2, 3)), "sparse tensor", DENSE),
    "nested": (lambda x: nested(x, torch.strided), "nested tensor", DENSE.flatten()),
    "jagged": (lambda x: nested(x, torch.jagged), "nested tensor", DENSE.flatten()),
    "quantized": (
        lambda x: torch.quantize_per_tensor(x, 0.5, 3, torch.quint8),
        "quantized tensor",
        DENSE,
    ),
    "mkldnn": (torch.Tensor.to_mkldnn, "mkldnn tensor", DENSE),
    "subclass": (
        lambda x: TwoTensor(x.clone(), x * 2),
        "tensor subclass TwoTensor",
        torch.cat([DENSE, DENSE * 2]).flatten(),
    ),
}


def ancestors(trace, value):
    """The names of the ops that the value comes from."""
    found, waiting = set(), [value]
    while waiting:
        if (writer := waiting.pop().writer) is not None and writer not in found:
            found.add(writer)
            waiting += trace[writer].input_values
    return {trace[index].name for index in found}


def check_dataflow(trace):
    """Each version comes from an op that has it as an output, and nothing changed unseen."""
    read_whole(trace)
    for op in trace:
        assert op.name != "opdiff.opaque_write"
        for value in op.input_values:
            if value.writer is not None:
                assert value.version in {v.version for v in trace[value.writer].output_values}


def stand_in(tensor):
    with recorded() as run:
        aten.detach(tensor)
    return run[0].inputs[0]


@pytest.mark.parametrize("name", KINDS)
def test_the_stand_in_is_stored_and_flows_from_op_to_op(name):
    make, kind, expected = KINDS[name]
    x = make(DENSE)
    with recorded() as run:
        y = x.clone()
        y.detach().clone()
        y.relu_()
        y.clone()
    first, second, third = run.named("aten.clone")
    (source,), (made,) = first.input_values, first.output_values
    assert (source.layout.packed, source.writer, source.skipped) == (kind, None, None)
    assert bits(first.inputs[0]) == bits(first.outputs[0]) == bits(expected)
    assert made.writer == first.index and made.storage != source.storage
    write = run.only("aten.relu_")
    assert second.input_values[0].version == write.input_values[0].version == made.version
    assert third.input_values[0].version == (made.storage, write.index)
    check_dataflow(run.trace)


@pytest.mark.parametrize("name", KINDS)
def test_sketches_and_goldens_show_a_change(name):
    make, kind, _ = KINDS[name]
    changed, digests = DENSE.clone(), []
    changed[5, 5] += 1
    for dense in (DENSE, changed):
        x = make(dense)
        for level in ("sketch", "full"):
            with opdiff.record(f"{level}.h5", level=level, overwrite=True):
                x.relu()
        Path("golden.h5").unlink(missing_ok=True)
        with opdiff.open("full.h5") as full:
            write_golden(full, Path("golden.h5"), "sketch", [], Path.cwd(), Path.cwd())
        for path in ("sketch.h5", "golden.h5"):
            with opdiff.open(path) as trace:
                (value,) = trace[-1].output_values
                assert value.is_sketched and value.layout.packed == kind
                digests.append(value.sketch().digest)
    assert digests[0] == digests[1] != digests[2] == digests[3]


@pytest.mark.parametrize("dense_dim", [0, 1])
@pytest.mark.parametrize("batch", [(), (2, 3)])
@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_every_sparse_layout_gives_its_dense_form(layout, batch, dense_dim):
    mask = torch.tensor([[1, 0, 1], [0, 0, 1]]).kron(torch.ones(2, 3))
    dense = torch.randn(*batch, 4, 9, *[5] * dense_dim) * mask.view(4, 9, *[1] * dense_dim)
    blocks = (2, 3) if layout[0] == "b" else None
    layout = getattr(torch, f"sparse_{layout}")
    sparse = dense.to_sparse(layout=layout, blocksize=blocks, dense_dim=dense_dim)
    assert torch.equal(stand_in(sparse), dense)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("dense", [torch.eye(3), torch.zeros(2, 2), torch.ones(()), torch.ones(0)])
def test_odd_sparse_tensors_give_their_dense_form(dense, dtype):
    assert bits(stand_in(dense.to(dtype).to_sparse())) == bits(dense.to(dtype))


def test_duplicates_are_summed_and_the_tensor_stays_uncoalesced():
    x = torch.sparse_coo_tensor([[2, 0, 2]], [1.0, 2.0, 4.0], (3,))
    assert stand_in(x).tolist() == [2, 0, 5]
    assert not x.is_coalesced() and x._nnz() == 3


def test_a_huge_sparse_tensor_is_folded():
    def folded(rows, values):
        return stand_in(torch.sparse_coo_tensor([rows, [7] * len(rows)], values, (10**8, 10**8)))

    base = folded([1, 10**7], [3.0, 4.0])
    assert base.shape == (2**20,) and base.norm() == 5
    z = 10**8 + 7 + 1  # by the formula in the format's description
    for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        z = z * factor % 2**64
        z ^= z >> 32
    assert base[z % 2**20] == (-3 if z >= 2**63 else 3)
    assert torch.equal(base, folded([10**7, 1, 1, 9], [4.0, 1.0, 2.0, 0.0]))
    assert (base - folded([1, 10**7], [3.0, 4.5])).norm() == 0.5
    assert not torch.equal(base, folded([2, 10**7], [3.0, 4.0]))
    assert not torch.equal(base, folded([1, 10**7], [4.0, 3.0]))


def test_a_sparse_tensor_with_indices_out_of_range_stays_skipped():
    with recorded() as run:
        torch.sparse_coo_tensor([[10**9]], [1.0], (3,), check_invariants=False)
        torch.sparse_csr_tensor([0, 1], [10**9], [1.0], (1, 3), check_invariants=False)
    made = [op.output_values[0] for op in run if "sparse" in op.name]
    assert [(value.skipped, value.layout.packed) for value in made] == [("sparse tensor", None)] * 2


def test_a_jagged_tensor_gives_its_components_without_the_holes():
    starts, lengths = torch.tensor([1, 0]), torch.tensor([2, 3])
    x = torch.nested.narrow(torch.randn(2, 4, 3), 1, starts, lengths, layout=torch.jagged)
    for each in (x, x.transpose(1, 2)):
        assert torch.equal(stand_in(each), torch.cat([part.flatten() for part in each.unbind()]))


class Scaled(torch.Tensor):
    def __new__(cls, whole, scale):
        self = cls._make_wrapper_subclass(cls, whole.shape)
        self.whole, self.scale, self.members = whole, scale, ["whole", "scale"]
        return self

    def __tensor_flatten__(self):
        return self.members, None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Scaled(**inner)

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        return Scaled(args[0].whole, args[0].scale)


def test_a_subclass_gives_every_inner_tensor_exactly():
    whole, scale = torch.tensor([2**30 + 1, 2], dtype=torch.int32), torch.tensor([0.0, 0.5])
    assert stand_in(Scaled(whole, scale.to_sparse())).tolist() == [2**30 + 1, 2, 0, 0.5]


def test_a_subclass_whose_own_code_fails_stays_skipped():
    x = Scaled(torch.ones(2), torch.ones(1))
    x.members = ["missing"]
    assert stand_in(x) is None


TAKEN_OUT = {
    "coo": torch.Tensor._values,
    "csr": torch.Tensor.col_indices,
    "nested": lambda x: x.unbind()[1],
    "jagged": lambda x: x.values(),
}


@pytest.mark.parametrize("is_outside", [False, True])
@pytest.mark.parametrize("name", TAKEN_OUT)
def test_an_op_that_takes_a_plain_tensor_out_has_written_it(name, is_outside):
    x = KINDS[name][0](DENSE)
    with recorded() as run:
        y = x if is_outside else x.relu()
        part = TAKEN_OUT[name](y)
        part.neg()
        y.clone()
    (value,) = run.only("aten.neg").input_values
    assert bits(value.tensor()) == bits(part) and not value.layout.packed
    (source,) = run[value.writer].input_values
    assert source.version == run.only("aten.clone").input_values[0].version
    check_dataflow(run.trace)


BUILT = {
    "coo": lambda v: torch.sparse_coo_tensor([[0, 2, 3]], v, (4, 2), is_coalesced=True),
    "csr": lambda v: torch.sparse_csr_tensor([0, 1, 3], [0, 0, 1], v, (2, 2, 2)),
    "jagged": lambda v: torch.nested.nested_tensor_from_jagged(v, torch.tensor([0, 1, 3])),
    "subclass": lambda v: TwoTensor(v, torch.ones(3, 2)),
}


@pytest.mark.parametrize("name", BUILT)
def test_writes_flow_both_ways_between_a_packed_tensor_and_its_part(name):
    with recorded() as run:
        values = torch.randn(3, 2).cos()
        x = BUILT[name](values)
        x.sin()
        values.sub_(0.8)
        x.relu_()
        values.exp()
    assert "aten.cos" in ancestors(run.trace, run.only("aten.sin").input_values[0])
    (last,) = run.only("aten.exp").input_values
    assert {"aten.cos", "aten.sub_", "aten.relu_"} <= ancestors(run.trace, last)
    assert bits(last.tensor()) == bits(values)
    check_dataflow(run.trace)


def test_an_inner_tensor_that_is_read_as_an_attribute_comes_from_its_wrapper():
    x = TwoTensor(torch.ones(2), torch.ones(2))
    with recorded() as run:
        x.sin().b.exp()
        x.a.neg()
    assert run.names == ["aten.sin", "opdiff.alias", "aten.exp", "aten.neg"]
    assert ancestors(run.trace, run[2].input_values[0]) == {"aten.sin", "opdiff.alias"}
    assert run[3].input_values[0].writer is None


@pytest.mark.parametrize("name", ["nested", "jagged", "quantized", "subclass"])
def test_a_write_through_a_packed_view_reaches_its_base(name):
    x = KINDS[name][0](DENSE - 1)
    with recorded() as run:
        y = x.clone()
        y.unsqueeze(-1).relu_()
        y.clone()
    assert "aten.relu_" in ancestors(run.trace, run[-1].input_values[0])
    check_dataflow(run.trace)


def test_an_in_place_op_that_returns_a_new_wrapper_writes_one_storage():
    x = nested(DENSE.bool(), torch.jagged)
    other = ~x
    with recorded() as run:
        x.logical_or_(other)
    assert {v.version for v in run[0].output_values} == {(run[0].input_values[0].storage, 0)}


def test_a_resized_sparse_tensor_keeps_its_elements():
    x = torch.eye(2).to_sparse()
    with recorded() as run:
        x.resize_as_(torch.zeros(3, 3).to_sparse())
    assert torch.equal(run[-1].outputs[0], x.to_dense())


def test_a_write_by_numpy_is_an_opaque_op():
    x = TwoTensor(torch.ones(2), torch.ones(2))
    with recorded() as run:
        y = x.neg()
        with torch._C._DisableTorchDispatch():
            y.b.numpy()[0] = 7
        y.clone()
    assert run.names == ["aten.neg", "opdiff.opaque_write", "aten.clone"]
    assert run[1].outputs[0].tolist() == [-1, -1, 7, -1]


@pytest.mark.parametrize("name", ["csr", "nested", "jagged", "quantized", "subclass"])
def test_garbage_is_not_stored(name):
    x = KINDS[name][0](DENSE)
    with recorded() as run:
        empty = torch.empty_like(x)
        if name != "csr":
            empty.unsqueeze(-1)
        if name in ("nested", "jagged"):
            empty.values()
        empty.copy_(x)
    *before, copy = (op.output_values[0] for op in run)
    assert {value.skipped for value in before} == {"uninitialised"}
    assert bits(copy.tensor()) == bits(KINDS[name][2])


@pytest.mark.parametrize("name", KINDS)
def test_no_tensor_is_kept_alive_or_weakly_referenced(name):
    with recorded():
        dense = DENSE.clone()
        x, y = KINDS[name][0](dense).clone(), KINDS[name][0](dense).clone()
        x.relu_()
        torch.utils.swap_tensors(x, y)
        held = [x, y, dense.untyped_storage()]
        if name in TAKEN_OUT:
            held.append(TAKEN_OUT[name](y).untyped_storage())
        references = [weakref.ref(item) for item in held]
        del x, y, dense, held
        gc.collect()
        assert not any(reference() is not None for reference in references)


def test_a_packed_parameter_keeps_its_label_and_storage_through_updates():
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.eye(3).to_sparse())

        def forward(self, x):
            return torch.sparse.mm(self.weight, x)

    layer = Layer()
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    with recorded() as run:
        for _ in range(2):
            optimizer.zero_grad()
            layer(torch.randn(3, 2)).sum().backward()
            optimizer.step()
    first, second = (op.input_values[0] for op in run.named("aten.add_", "optimizer"))
    assert (first.label, second.label, second.storage) == ("weight", "weight", first.storage)
    assert run[second.writer].phase == "optimizer"
    assert "gradient of weight" in {result.name for result in run.trace.results}
    check_dataflow(run.trace)


def embedding(optimizer_type):
    table = nn.Embedding(10, 4, sparse=True)
    optimizer = optimizer_type(table.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        for rows in ([1, 1, 3], [3, 7]):
            table(torch.tensor(rows).add(1)).square().sum().backward()
        optimizer.step()
    return table.weight


def encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    padding = torch.tensor([[False, False, True], [False, False, False]])
    with torch.no_grad():
        return nn.TransformerEncoder(layer, 2).eval()(torch.randn(2, 3, 8).add(1), None, padding)


def jagged_attention():
    layer, parts = nn.Linear(8, 8), [torch.randn(length, 8).add(1) for length in (2, 3)]
    x = torch.nested.as_nested_tensor(parts, layout=torch.jagged)
    heads = F.gelu(layer(x)).unflatten(-1, (2, 4)).transpose(1, 2)
    F.scaled_dot_product_attention(heads, heads, heads).values().square().sum().backward()
    return layer.weight.grad


def dynamically_quantized():
    model = nn.Sequential(nn.Linear(4, 4))
    return torch.ao.quantization.quantize_dynamic(model)(torch.randn(2, 4).add(1))


PROGRAMS = {
    "sgd": lambda: embedding(torch.optim.SGD),
    "adagrad": lambda: embedding(torch.optim.Adagrad),
    "sparse_adam": lambda: embedding(torch.optim.SparseAdam),
    "encoder": encoder,
    "jagged_attention": jagged_attention,
    "dynamically_quantized": dynamically_quantized,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_real_program_is_unchanged_and_its_result_leads_back_to_its_input(name):
    def program():
        torch.manual_seed(0)
        return PROGRAMS[name]().detach().neg(), torch.get_rng_state()

    with recorded() as run:
        results = program()
    assert all_bits(results) == all_bits(program())
    assert "aten.add" in ancestors(run.trace, run.named("aten.neg")[-1].input_values[0])
    packed = [value for op in run for value in op.input_values if value.layout.packed]
    assert packed and all(value.writer is not None for value in packed)
    check_dataflow(run.trace)
    with recorded() as again:
        program()
    assert [all_bits(t for t in op.outputs if t is not None) for op in run] == [
        all_bits(t for t in op.outputs if t is not None) for op in again
    ]


def test_a_sparse_gradient_is_a_result():
    table = nn.Embedding(4, 2, sparse=True)
    with recorded() as run:
        table(torch.tensor([1, 1, 3])).sum().backward()
    gradient = [result for result in run.trace.results if result.parameter == "weight"][-1]
    assert torch.equal(gradient.value.tensor(), table.weight.grad.to_dense())


def test_a_sparse_all_reduce_is_recorded_before_its_result_is_used():
    finished = run_script("""
        import torch, opdiff
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, world_size=1, rank=0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(5, 2, sparse=True))
        with opdiff.record("run.h5"):
            model(torch.tensor([1, 3, 1])).sum().backward()
            model.module.weight.grad.neg()
        torch.distributed.destroy_process_group()
    """)
    assert finished.returncode == 0, finished.stderr
    with opdiff.open("run.h5") as trace:
        assert trace[-1].name == "aten.neg"
        assert "c10d.allreduce_" in ancestors(trace, trace[-1].input_values[0])


def test_a_filter_makes_a_packed_tensor_outside_data_and_keeps_the_rest_linked():
    with opdiff.record("run.h5", ops=["sin", "neg"]):
        DENSE.to_sparse().sin().neg().mul_(2).neg()
    with opdiff.open("run.h5") as trace:
        sin, first, second = (op.input_values[0] for op in trace)
        assert (sin.writer, first.writer, second.writer) == (None, 0, None)
        assert second.label.endswith("filtered out)")


def test_a_zoom_stores_a_stand_in_that_was_only_sketched():
    with opdiff.record("run.h5", zoom=1):
        DENSE.to_sparse().neg()
    with opdiff.open("run.h5") as trace:
        assert trace[0].output_values[0].is_sketched
        assert trace[1].input_values[0].writer == 0
        assert torch.equal(trace[1].inputs[0], DENSE)


def test_a_compiled_graph_writes_its_packed_output():
    x = nested(DENSE, torch.jagged)
    compiled = torch.compile(lambda x: x.sin(), backend="aot_eager")
    with recorded() as run:
        compiled(x).neg()
    (value,) = run.only("aten.neg").input_values
    assert run[value.writer].kind == "compiled"
    assert torch.equal(value.tensor(), DENSE.sin().flatten())


def test_recording_adds_no_warning():
    """In a new process, since torch gives most of these warnings only once."""
    finished = run_script("""
        import warnings, torch, opdiff
        x = torch.eye(4)
        packed = [x.to_sparse(), x.to_sparse_csr(), x.to_mkldnn()]
        packed.append(torch.quantize_per_tensor(x, 0.1, 0, torch.qint8))
        packed += [torch.nested.nested_tensor([x], layout=l) for l in (torch.strided, torch.jagged)]
        torch.set_warn_always(True)

        def caught():
            with warnings.catch_warnings(record=True) as found:
                warnings.simplefilter("always")
                for each in packed:
                    each.clone()
            return [str(warning.message) for warning in found]

        expected = caught()
        with opdiff.record("run.h5"):
            assert (found := caught()) == expected, (found, expected)
    """)
    assert finished.returncode == 0, finished.stderr
