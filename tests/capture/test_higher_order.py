import pytest
import torch
from recording_support import all_bits, recorded
from support import needs_torch
from torch import nn
from torch._higher_order_ops import while_loop
from torch.nn.attention.flex_attention import flex_attention

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_compiled_code_that_the_program_itself_runs_eagerly_is_recorded():
    compiled, x = torch.compile(lambda x: x * 2), torch.ones(2)
    with torch.compiler.set_stance("force_eager"), recorded() as run:
        compiled(x)
        torch.compiler.disable(torch.neg)(x)
    assert run.names == ["aten.mul", "aten.neg"]


def branch():
    layer, x = nn.Linear(2, 2), torch.randn(3, 2, requires_grad=True)
    y = torch.cond(x.sum() > -99, lambda x: layer(x).sin(), lambda x: x.cos(), (x,))
    y.sum().backward()
    return y, x.grad, layer.weight.grad


def loop():
    x = torch.randn(2, requires_grad=True)
    _, y = while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x.sin()), (torch.tensor(0), x))
    y.sum().backward()
    return y, x.grad


def attention():
    q, bias = torch.randn(1, 1, 4, 8), torch.randn(4)
    return (flex_attention(q, q, q, lambda score, b, h, row, column: score + bias[column]),)


@pytest.mark.parametrize(
    ("program", "name"),
    [
        pytest.param(
            branch, "cond", marks=needs_torch("2.9", "its backward runs the branches again")
        ),
        pytest.param(loop, "while_loop", marks=needs_torch("2.9", "it has no backward")),
        (attention, "flex_attention"),
    ],
)
def test_a_higher_order_op_is_recorded_whole_and_works_the_same_afterwards(program, name):
    with recorded() as run:
        results = program()
    torch.manual_seed(0)
    assert all_bits(results) == all_bits(program())
    (op,) = [op for op in run if op.name.startswith("higher_order.") and op.phase == "forward"]
    assert op.name.startswith(f"higher_order.{name}")
    assert f"{name}(" in op.source.code
    assert not {"aten.sin", "aten.bmm"} & set(run.names)
    backward = [o for o in run if o.name.startswith("higher_order.") and o.phase == "backward"]
    assert [o.source for o in backward] == [op.source] * (program is not attention)
    if program is not loop:
        assert all_bits(op.outputs[:1]) == all_bits(results[:1])
