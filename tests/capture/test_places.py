import importlib.util
import statistics
from pathlib import Path

import pytest
import torch
from recording_support import all_bits, recorded, run_script
from support import needs_torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

import opdiff


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(3, 3)
        self.act = nn.Tanh()

    def forward(self, x):
        h = self.up(x)
        return self.act(h).sin()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x.exp()

    def generate(self, x):
        return self.blocks[1](x)


def places(ops):
    return [(op.module, op.source.code) for op in ops]


def modules(ops):
    return [op.module for op in ops]


def test_an_op_has_the_path_of_its_module_in_the_outermost_one():
    with recorded() as run:
        Net()(torch.ones(2, 3)).sum()
    assert modules(run.named("aten.tanh")) == ["blocks.0.act", "blocks.1.act"]
    assert modules(run.named("aten.sin")) == ["blocks.0", "blocks.1"]
    assert [(op.root, op.module) for op in list(run)[-2:]] == [("Net", ""), ("", "")]
    assert run.named("aten.addmm")[0].input_values[0].label == "blocks.0.up.bias"


def test_a_method_or_a_direct_forward_call_still_gives_whole_paths():
    model, x = Net(), torch.ones(2, 3)
    with recorded() as run:
        model.blocks[1](x)
        model.generate(x)
        Net().forward(x)
    paths = ["act", "blocks.1.act", "blocks.0.act", "blocks.1.act"]
    assert modules(run.named("aten.tanh")) == paths


def test_a_shared_module_has_its_first_path_and_a_stray_one_its_callers():
    class Stray(nn.Module):
        def forward(self, x):
            return nn.Sigmoid()(x)

    shared = nn.Tanh()
    with recorded() as run:
        nn.Sequential(shared, Stray(), shared)(torch.ones(1))
    assert modules(run)[1:] == ["0", "1", "0"]


def test_wrappers_add_no_segment_to_a_path():
    model = Net()
    model.blocks[0] = checkpoint_wrapper(model.blocks[0])
    with recorded() as run:
        nn.DataParallel(model, device_ids=[])(torch.ones(2, 3))
    assert modules(run.named("aten.tanh")) == ["blocks.0.act", "blocks.1.act"]
    assert run.only("aten.exp").root == "Net"


def test_a_module_that_raised_is_no_longer_running():
    with recorded() as run:
        with pytest.raises(RuntimeError):
            Net()(torch.ones(2, 5))
        torch.zeros(1)
    assert (run[-1].root, run[-1].module) == ("", "")


def test_outputs_and_gradients_are_listed_as_results():
    model = Block()
    with recorded() as run:
        output = model(torch.ones(2, 3))
        output.sum().backward()
    results = {result.name: result.value.tensor() for result in run.trace.results}
    assert list(results) == ["output", "gradient of up.bias", "gradient of up.weight"]
    assert all_bits(results.values()) == all_bits(
        [output, model.up.bias.grad, model.up.weight.grad]
    )


def test_a_backward_op_has_the_line_and_module_of_its_forward_op():
    model = Net()
    with recorded() as run:
        model(torch.ones(2, 3)).sum().backward()
    forward, backward = run.named("aten.tanh"), run.named("aten.tanh_backward")[::-1]
    assert places(backward) == places(forward)
    assert [op.forward for op in backward] == [op.index for op in forward]
    assert places(run.named("aten.mm"))[0] == ("blocks.1.up", "h = self.up(x)")
    assert {op.phase for op in backward} == {"backward"}
    own = [frame.code for frame in backward[0].stack if frame.role == "user"]
    assert own[-1] == "model(torch.ones(2, 3)).sum().backward()"


def test_the_backward_of_a_view_written_in_place_has_the_writing_line():
    x = torch.ones(2, 2, requires_grad=True)
    with recorded() as run:
        y = x.sin()
        y[0].tanh_()
        z = y.neg()
        z[1].sigmoid_()
        z.log().sum().backward()
    lines = [
        run.only(name, "backward").source.code
        for name in ("aten.cos", "aten.tanh_backward", "aten.sigmoid_backward", "aten.div")
    ]
    assert lines == ["y = x.sin()", "y[0].tanh_()", "z[1].sigmoid_()", "z.log().sum().backward()"]
    assert run.only("aten.neg", "backward").source.code == "z = y.neg()"


def test_a_view_multiplied_in_place_by_a_weight_has_the_writing_line_in_backward():
    x, weight = torch.ones(2, 2, requires_grad=True), torch.ones(2, requires_grad=True)
    with recorded() as run:
        y = x.clone()
        y[0].mul_(weight)  # saves a clone of y[0] before the op is dispatched
        y.sum().backward()
    lines = [op.source.code.partition("  #")[0] for op in run.named("aten.mul", "backward")]
    assert lines == ["y[0].mul_(weight)"] * 2


def test_the_backward_of_a_custom_function_has_a_line_of_its_forward():
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad.cosh()

    x = torch.ones(2, requires_grad=True)
    with recorded() as run:
        Doubled.apply(x).sum().backward()
    op = run.only("aten.cosh")
    assert (op.phase, op.source.code) == ("backward", "return x * 2")
    assert op.stack[-1].code == "return grad.cosh()"


def test_double_backward_keeps_the_first_forward_line():
    x = torch.ones(2, requires_grad=True)
    with recorded() as run:
        y = x.sin()
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        slope.sum().backward()
    second = run.only("aten.sin", "backward")
    assert (second.source.code, second.forward) == ("y = x.sin()", 0)


def test_accumulating_a_gradient_has_the_line_that_used_the_leaf():
    shift = torch.ones(2, requires_grad=True)
    shift.grad = torch.ones(2)
    with recorded() as run:
        y = torch.ones(2) + shift
        y.exp().sum().backward()
    op = run.only("aten.add_")
    assert (op.phase, op.source.code) == ("backward", "y = torch.ones(2) + shift")


def test_the_backward_of_an_unrecorded_forward_has_the_line_that_started_it():
    loss = torch.ones(2, requires_grad=True).sin().sum()
    with recorded() as run:
        loss.backward()
    assert {(op.phase, op.source.code, op.forward) for op in run} == {
        ("backward", "loss.backward()", None)
    }


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant
        self.gate = nn.Sequential(nn.Sigmoid(), nn.Dropout())
        self.block = Block()

    def inner(self, x):
        x = checkpoint(self.gate, x, use_reentrant=self.reentrant)
        return self.block(x).erf().exp()

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=self.reentrant)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoints_rerun_is_backward_with_the_first_runs_module_and_line(reentrant):
    def gradients():
        torch.manual_seed(0)
        model = nn.Sequential(Checkpointed(reentrant), Checkpointed(reentrant))
        model(torch.ones(2, 3, requires_grad=True)).sum().backward()
        return all_bits([*(weight.grad for weight in model.parameters()), torch.get_rng_state()])

    with recorded() as run:
        found = gradients()
    assert found == gradients()
    assert modules(run.named("aten.erf", "forward")) == ["0", "1"]
    for name in ("aten.erf", "aten.tanh"):
        assert places(run.named(name, "backward")) == places(run.named(name, "forward"))[::-1]
    gates = places(run.named("aten.sigmoid", "forward"))
    assert gates[0] == ("0.gate.0", "x = checkpoint(self.gate, x, use_reentrant=self.reentrant)")
    assert set(places(run.named("aten.sigmoid", "backward"))) == set(gates)
    assert places(run.named("aten.sigmoid_backward")) == gates[::-1]


def load(path):
    specification = importlib.util.spec_from_file_location(Path(path).stem, Path(path).absolute())
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


def test_an_installed_package_is_the_source_and_the_users_frame_is_kept_too():
    path = Path("env/site-packages/layers/gate.py")
    path.parent.mkdir(parents=True)
    path.write_text("import torch\ndef gate(x):\n    return torch.nn.functional.silu(x)\n")
    gate, x = load(path).gate, torch.ones(1)
    with recorded() as run:
        gate(x)
    assert (str(run[0].source), run[0].source.role) == ("layers/gate.py:3", "package")
    assert run[0].user_source.code == "gate(x)"
    assert run[0].stack[-1].file == "torch/nn/functional.py"


def test_the_standard_library_is_never_the_source():
    x = [torch.ones(1), torch.zeros(1), torch.ones(1), torch.ones(1)]
    with recorded() as run:
        statistics.median(x)
    assert run[-1].stack[-1].file == "statistics.py"
    assert (run[-1].source.code, run[-1].user_source) == ("statistics.median(x)", None)


@pytest.mark.parametrize(
    ("header", "encoding", "newline"),
    [("#", "utf-8-sig", "\n"), ("#", "utf-8", "\r\n"), ("# coding: latin-1", "latin-1", "\n")],
)
def test_a_source_line_is_saved_in_the_trace_whatever_its_encoding(header, encoding, newline):
    path = Path("modèle + v2.py")
    lines = [header, "def double(x):", "    return x * 2  # café", ""]
    path.write_bytes(newline.join(lines).encode(encoding))
    double, x = load(path).double, torch.ones(1)
    with recorded() as run:
        double(x)
    path.unlink()
    assert (str(run[0].source), run[0].source.code) == (f"{path}:3", "return x * 2  # café")


def test_code_without_a_file_has_a_line_number_and_no_text():
    with recorded() as run:
        exec("\ntorch.ones(1)", {"torch": torch})
    assert (str(run[0].source), run[0].source.code) == ("<string>:2", "")


@needs_torch("2.10", "no device can be written in Python")
def test_an_out_of_tree_device_is_recorded_and_its_code_is_never_the_source():
    Path("project").mkdir()
    Path("project/__init__.py").touch()
    Path("project/device.py").write_text((Path(__file__).parent / "toy_device.py").read_text())
    Path("project/model.py").write_text("def run(x):\n    return x.square()\n")
    done = run_script("""
        import opdiff, torch
        from project import device, model
        with opdiff.record("run.h5"):
            x = torch.arange(2000.0).to("toy")
            x[1:3].fill_(-3)
            model.run(x)
    """)
    assert done.returncode == 0, done.stderr
    with opdiff.open("run.h5") as trace:
        op = trace[-1]
        assert (op.name, op.input_values[0].device) == ("aten.mul", "toy:0")
        assert op.stack[-1].file == "project/device.py"
        assert str(op.source) == "project/model.py:2"
        assert op.outputs[0][:5].tolist() == [0, 9, 9, 9, 16]
        assert "opaque" not in {op.kind for op in trace}
