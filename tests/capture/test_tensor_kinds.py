import copy
import io

import pytest
import torch
import torch.nn.functional as F
from recording_support import all_bits, bits, read_whole, recorded
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

pytestmark = pytest.mark.filterwarnings("ignore")

DTYPES = sorted(
    {d for d in vars(torch).values() if isinstance(d, torch.dtype) and ".q" not in str(d)}, key=str
)


def skipped(run):
    return {value.skipped for op in run for value in op.input_values + op.output_values} - {None}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_round_trips_bit_for_bit(dtype):
    raw = torch.randint(2 if dtype == torch.bool else 256, (6 * dtype.itemsize,), dtype=torch.uint8)
    x = raw.view(dtype)
    with recorded() as run:
        x[2:].view(2, 2)
    assert bits(run[0].inputs[0]) == bits(x)
    assert bits(run[1].outputs[0]) == bits(x[2:].view(2, 2))


def test_conjugate_and_negative_views_read_as_their_values():
    z = torch.tensor([[1 + 2j, 3 - 4j]])
    with recorded() as run:
        torch.imag(z.conj())
        torch.mm(z.t(), z.conj())
    assert run.named("aten._conj")[0].outputs[0].tolist() == [[1 - 2j, 3 + 4j]]
    assert run.only("aten.select").outputs[0].tolist() == [[-2, 4]]
    assert run.only("aten.mm").inputs[1].tolist() == [[1 - 2j, 3 + 4j]]


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.tensor(3.0),
        lambda: torch.ones(0, 3),
        lambda: torch.arange(9.0)[9:],
        lambda: torch.arange(3.0).expand(4, 3),
        lambda: torch.arange(9.0).unfold(0, 4, 2),
        lambda: torch.arange(9.0)[4::7],
        lambda: torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        lambda: torch.frombuffer(bytearray(range(17)), dtype=torch.int32, offset=1),
    ],
)
def test_odd_layouts_keep_their_elements_and_strides(make):
    x = make()
    with recorded() as run:
        x.clone()
    assert bits(run[0].inputs[0]) == bits(x)
    assert run[0].inputs[0].stride() == x.stride()


class Tagged(torch.Tensor):
    pass


def sparse_coo():
    weight = torch.randn(3, 3, requires_grad=True)
    sparse = torch.eye(3).to_sparse().requires_grad_()
    torch.sparse.mm(sparse, weight).sum().backward()
    return weight.grad, sparse.grad.to_dense()


def sparse_csr():
    weight = torch.randn(3, 3, requires_grad=True)
    sparse = torch.eye(3).to_sparse_csr().mul_(2)
    (sparse @ weight).sum().backward()
    return weight.grad, sparse.values()


def sparse_gradient():
    table = nn.Embedding(5, 2, sparse=True)
    optimizer = torch.optim.SparseAdam(table.parameters())
    for _ in range(2):
        table(torch.tensor([1, 1, 3])).sum().backward()
        optimizer.step()
    return (table.weight,)


def nested(layout):
    parts = [torch.randn(2, 4), torch.randn(3, 4)]
    x = torch.nested.nested_tensor(parts, layout=layout, requires_grad=True)
    layer = nn.Linear(4, 4)
    F.gelu(layer(x)).to_padded_tensor(0.0).sum().backward()
    return layer.weight.grad, *x.grad.unbind()


def padded_transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    padding = torch.tensor([[False, False, True], [False, False, False]])
    with torch.no_grad():
        return (nn.TransformerEncoder(layer, 1).eval()(torch.randn(2, 3, 8), None, padding),)


def quantized():
    q = torch.quantize_per_tensor(torch.randn(2, 4), 0.1, 3, torch.quint8)
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)))
    return (model(q.relu().dequantize()),)


def mkldnn():
    return (torch.randn(2, 2).to_mkldnn().relu().to_dense(),)


def meta():
    layer = nn.Linear(2, 2, device="meta")
    layer(torch.randn(2, 2, device="meta")).sum().backward()
    return ()


def wrapper_subclass():
    x = TwoTensor(torch.randn(2), torch.randn(2)).requires_grad_()
    (x * x).add_(1).sum().backward()
    return x.grad.a, x.grad.b


def function_subclass():
    x = torch.randn(2).as_subclass(Tagged).requires_grad_()
    y = (x * x).sum()
    y.backward()
    assert type(y) is Tagged
    return (x.grad.as_subclass(torch.Tensor),)


def freed_storage():
    x = torch.ones(4)
    x.untyped_storage().resize_(0)
    x.detach()
    x.untyped_storage().resize_(16)
    return (x.fill_(2),)


def fake():
    with torch._subclasses.FakeTensorMode():
        nn.Linear(2, 2)(torch.ones(2))
    return ()


def per_sample_gradients():
    model = nn.Sequential(nn.Linear(3, 2), nn.Dropout(), nn.Tanh())

    def loss(weights, x):
        return torch.func.functional_call(model, weights, x).sum()

    gradients = torch.vmap(torch.func.grad(loss), (None, 0), randomness="different")
    return gradients(dict(model.named_parameters()), torch.randn(4, 3)).values()


def jacobians():
    model, x = nn.Sequential(nn.Linear(3, 2), nn.Tanh()), torch.randn(3)
    transforms = torch.func.jacfwd, torch.func.jacrev, torch.func.hessian
    return [transform(model)(x) for transform in transforms]


def functionalized():
    model = nn.Sequential(nn.Linear(3, 2), nn.ReLU(inplace=True))
    return (torch.func.functionalize(model)(torch.randn(2, 3)),)


def forward_mode():
    with torch.autograd.forward_ad.dual_level():
        x = torch.autograd.forward_ad.make_dual(torch.randn(3), torch.ones(3))
        return torch.autograd.forward_ad.unpack_dual(x * torch.randn(3))


def torchscript(convert):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    model, x = nn.Sequential(nn.Linear(3, 2), nn.Tanh()), torch.randn(2, 3)
    converted = convert(model, x)
    for _ in range(3):  # the optimised graph takes over after the first calls
        converted(x).sum().backward()
    return (model[0].weight.grad,)


def lazy():
    model = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())
    model(torch.randn(3, 4)).square().sum().backward()
    return model[0].weight, model[0].weight.grad


def parametrized():
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))
    layer(torch.randn(2, 3)).sum().backward()
    return (layer.parametrizations.weight.original.grad,)


def copied_and_saved():
    file = io.BytesIO()
    torch.save(copy.deepcopy(nn.Linear(2, 2)).share_memory().state_dict(), file)
    file.seek(0)
    return [tensor * 2 for tensor in torch.load(file).values()]


def recurrent():
    model = nn.LSTM(3, 4, 2, dropout=0.5)
    packed = nn.utils.rnn.pack_sequence([torch.randn(3, 3), torch.randn(2, 3)])
    (model(packed)[0].data.sum() + model(torch.randn(3, 2, 3))[0].sum()).backward()
    return [weight.grad for weight in model.parameters()]


PROGRAMS = {
    "sparse_coo": (sparse_coo, set()),
    "sparse_csr": (sparse_csr, set()),
    "sparse_gradient": (sparse_gradient, set()),
    "nested": (lambda: nested(torch.strided), set()),
    "jagged": (lambda: nested(torch.jagged), {"tensor without data"}),
    "padded_transformer": (padded_transformer, set()),
    "quantized": (quantized, set()),
    "mkldnn": (mkldnn, set()),
    "meta": (meta, {"tensor without data"}),
    "wrapper_subclass": (wrapper_subclass, set()),
    "function_subclass": (function_subclass, set()),
    "freed_storage": (freed_storage, {"tensor without data"}),
    "fake": (fake, set()),
    "per_sample_gradients": (per_sample_gradients, set()),
    "jacobians": (jacobians, {"tensor without data"}),
    "functionalized": (functionalized, set()),
    "forward_mode": (forward_mode, {"tensor without data"}),
    "scripted": (lambda: torchscript(lambda model, _: torch.jit.script(model)), set()),
    "traced": (lambda: torchscript(lambda *given: torch.jit.trace(*given)), set()),
    "lazy": (lazy, set()),
    "parametrized": (parametrized, set()),
    "copied_and_saved": (copied_and_saved, set()),
    "recurrent": (recurrent, set()),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_is_unchanged_and_its_tensors_are_stored_or_listed_as_skipped(name):
    program, reasons = PROGRAMS[name]
    with recorded() as run:
        results = program()
    torch.manual_seed(0)
    assert all_bits(results) == all_bits(program())
    assert skipped(run) - {"uninitialised"} == reasons
    assert run.trace.ended_early is None
    read_whole(run.trace)


def test_a_skipped_tensor_keeps_its_dtype_and_shape_and_reads_as_none():
    x = torch.eye(3, device="meta")
    with recorded() as run:
        torch.ones_like(x, device="cpu")
    assert (str(run[0].input_values[0]), run[0].inputs[0]) == ("float32[3, 3]", None)
    assert bits(run[0].outputs[0]) == bits(torch.ones(3, 3))


def test_vmap_records_the_whole_batch():
    x = torch.randn(5, 3)
    with recorded() as run:
        torch.vmap(torch.tanh)(x)
    assert bits(run.only("aten.tanh").outputs[0]) == bits(x.tanh())
