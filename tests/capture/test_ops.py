import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from recording_support import all_bits, bits, recorded
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import opdiff


@torch.library.custom_op("capture_tests::scale_into", mutates_args=["target"])
def scale_into(source: torch.Tensor, target: torch.Tensor, factor: float) -> torch.Tensor:
    target.copy_(source * factor)
    return source + 1


def test_an_op_has_its_tensors_scalars_layout_and_line():
    a, b = torch.randn(2, 3), torch.randn(3, 2).t()
    with recorded() as run:
        c = torch.add(a, b, alpha=2)
    (op,) = run
    assert (op.name, op.overload, op.kind) == ("aten.add", "Tensor", "op")
    assert (op.step, op.phase, op.thread, op.module) == (0, "forward", 0, "")
    assert op.arguments["alpha"] == 2
    assert all_bits(op.inputs) == all_bits([a, b])
    assert all_bits(op.outputs) == [bits(c)]
    value = op.input_values[1]
    assert (value.dtype, value.shape, value.strides) == (torch.float32, (2, 3), (1, 2))
    assert value.device == "cpu"
    assert op.inputs[1].stride() == (1, 2)
    assert op.source.code == "c = torch.add(a, b, alpha=2)"
    assert op.stack[-1] == op.source
    assert any(frame.file.startswith("_pytest/") for frame in op.stack)


def test_scalar_arguments_come_back_exactly():
    x = torch.ones(2)
    with recorded() as run:
        x.clamp(-math.inf, 0.1)
        x * (1 - 2j)
        x.masked_fill(x > 0, math.nan)
        torch.full((2,), 2**62, dtype=torch.int64)
        F.gelu(x)
        x * -0.0
    assert list(run[0].arguments.values())[1:] == [-math.inf, 0.1]
    assert run[1].arguments["other"] == 1 - 2j
    assert math.isnan(run.only("aten.masked_fill").arguments["value"])
    full = run.only("aten.full").arguments
    assert (full["size"], full["fill_value"], full["dtype"]) == ([2], 2**62, torch.int64)
    assert run.only("aten.gelu").arguments["approximate"] == "none"
    assert str(run[-1].arguments["other"]) == "-0.0"


def test_a_number_handed_to_python_is_kept():
    x = torch.tensor(2.5)
    with recorded() as run:
        x.item()
    assert run[0].returned == 2.5


def test_an_in_place_op_has_its_input_from_before_and_its_output_from_after():
    x = torch.tensor([1.0, 2.0])
    with recorded() as run:
        x.mul_(3)
        x.add_(x)
    assert [t.tolist() for op in run for t in op.inputs] == [[1, 2], [3, 6], [3, 6]]
    assert [t.tolist() for op in run for t in op.outputs] == [[3, 6], [6, 12]]
    assert run[0].written == {0: 0}


@pytest.mark.parametrize("size", [0, 3])
def test_an_out_argument_is_recorded_before_and_after(size):
    x, out = torch.tensor([1.0, 2.0, 3.0]), torch.zeros(size)
    with recorded() as run:
        torch.neg(x, out=out)
    assert run[0].inputs[1].tolist() == [0] * size
    assert run[0].outputs[0].tolist() == [-1, -2, -3]


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_an_out_argument_may_grow_within_its_storage():
    x, storage = torch.randn(1000), torch.zeros(4000)
    with recorded() as run:
        torch.neg(x, out=storage[:2])
        storage.sum()
    assert bits(run.only("aten.neg").outputs[0]) == bits(-x)
    assert bits(run.only("aten.sum").inputs[0]) == bits(storage)


def test_dataflow_follows_a_write_through_a_view():
    x = torch.ones(2, 2)
    with recorded() as run:
        y = x + 1
        y[0].mul_(5)
        y.sum()
    add, select, mul, total = run
    assert (add.input_values[0].producer, add.input_values[0].writer) == (None, None)
    viewed = mul.input_values[0]
    assert (viewed.producer, viewed.writer) == (select.index, add.index)
    assert total.input_values[0].writer == mul.index
    assert total.inputs[0].tolist() == [[10, 10], [2, 2]]
    assert add.outputs[0].tolist() == [[2, 2], [2, 2]]


def test_a_write_through_data_is_seen():
    weight = nn.Parameter(torch.ones(2))
    with recorded() as run:
        weight.data.add_(1)
        weight.sum()
    assert run[-1].input_values[0].writer == run.only("aten.add_").index


def test_metadata_changed_in_place_is_recorded_before_and_after():
    x = torch.arange(6.0).view(2, 3)
    with recorded() as run:
        x.t_()
    assert (run[0].input_values[0].shape, run[0].output_values[0].shape) == ((2, 3), (3, 2))


def test_lists_of_tensors_are_recorded_in_order():
    parts = [torch.randn(n) for n in (1, 2, 3)]
    with recorded() as run:
        pieces = torch.cat(parts).split(4)
    assert all_bits(run[0].inputs) == all_bits(parts)
    assert [value.shape for value in run[0].values_of("tensors")] == [(1,), (2,), (3,)]
    assert all_bits(run[1].outputs) == all_bits(pieces)


def test_a_foreach_op_over_one_flat_buffer_keeps_every_part():
    flat = torch.randn(3000)
    before, parts = flat.clone(), list(flat.split(1000))[::2]
    with recorded() as run:
        torch._foreach_mul_(parts, 2)
    assert all_bits(run[0].inputs) == all_bits(before.split(1000)[::2])
    assert all_bits(run[0].outputs) == all_bits(parts)


@pytest.mark.parametrize("kind", ["foreach", "fused"])
def test_foreach_and_fused_optimizers_record_weights_before_and_after(kind):
    model = nn.Linear(3, 2)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1, **{kind: True})
    model(torch.randn(4, 3)).sum().backward()
    before = all_bits(model.parameters())
    with recorded() as run:
        optimizer.step()
    op = run.only("aten._fused_adam_" if kind == "fused" else "aten._foreach_addcdiv_")
    assert all_bits(op.inputs[:2]) == before
    assert all_bits(op.outputs[op.written[at]] for at in (0, 1)) == all_bits(model.parameters())
    assert {op.phase for op in run} == {"optimizer"}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_batch_norm_writes_its_running_statistics_though_its_schema_is_silent(mode):
    norm, x = nn.BatchNorm1d(2), torch.randn(4, 2)
    with recorded() as run, mode():
        norm(x)
        norm.running_mean.sum()
    (op,) = [op for op in run if "batch_norm" in op.name]
    assert op.values_of("running_mean")[0].tensor().tolist() == [0, 0]
    assert all_bits(op.outputs[-2:]) == all_bits([norm.running_mean, norm.running_var])
    assert run[-1].input_values[0].writer == op.index


def test_aten_prims_and_custom_ops_called_directly_are_recorded():
    x, target = torch.tensor([1.0, 2.0]), torch.zeros(2)
    with recorded() as run:
        torch.ops.aten.neg.default(x)
        torch.ops.prims.mul(x, x)
        torch.ops.capture_tests.scale_into(x, target, 3.0)
    assert run.names == ["aten.neg", "prims.mul", "capture_tests.scale_into"]
    assert run[1].outputs[0].tolist() == [1, 4]
    assert [t.tolist() for t in run[2].inputs] == [[1, 2], [0, 0]]
    assert [t.tolist() for t in run[2].outputs] == [[2, 3], [3, 6]]
    assert run[2].source.code == "torch.ops.capture_tests.scale_into(x, target, 3.0)"


def test_autocast_shows_its_casts_and_the_op_in_the_narrow_dtype():
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    with recorded() as run, torch.autocast("cpu", torch.bfloat16):
        y = model(x)
    assert len(run.named("aten._to_copy")) == 3
    assert {value.dtype for value in run.only("aten.addmm").input_values} == {torch.bfloat16}
    assert bits(run.only("aten.addmm").outputs[0]) == bits(y)


def test_inference_tensors_are_followed_through_writes_and_aliases():
    with recorded() as run, torch.inference_mode():
        x = torch.ones(2, 3)
        x.reshape(6).add_(1)
        x.t().reshape(6).add_(1)
        x.sum()
    first, second = run.named("aten.add_")
    assert second.outputs[0].tolist() == [3] * 6
    assert run[-1].inputs[0].tolist() == [[2] * 3] * 2
    assert run[-1].input_values[0].writer == first.index


def test_a_random_op_has_a_fingerprint_of_the_state_it_drew_from():
    q = torch.randn(1, 1, 2, 4)
    with recorded() as run:
        for seed in (1, 1, 2):
            torch.manual_seed(seed)
            torch.rand(2)
        torch.rand(2, generator=torch.Generator().manual_seed(2))
        F.scaled_dot_product_attention(q, q, q)
    first, same, other, own = (op.rng for op in run.named("aten.rand"))
    assert first == same != other == own
    assert {op.rng for op in run if op.name != "aten.rand"} == {None}


def train(options):
    torch.manual_seed(3)
    model = nn.Sequential(
        nn.Conv1d(5, 5, 3, padding=1),
        nn.BatchNorm1d(5),
        nn.Dropout(0.3),
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
    )
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.randn(3, 5, 8)).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    with torch.no_grad():
        output = model.eval()(torch.randn(3, 5, 8))
    return [output, *model.state_dict().values(), torch.get_rng_state()]


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_results_and_rng_state_stay_bit_identical(options):
    with recorded():
        results = train(options)
    assert all_bits(results) == all_bits(train(options))


def test_a_recorded_tensor_can_still_be_resized_swapped_and_freed():
    with recorded():
        x, y = torch.ones(2) + 1, torch.zeros(3)
        x.resize_(100)
        torch.utils.swap_tensors(x, y)
        storage = torch.multiprocessing.reductions.StorageWeakRef(y.untyped_storage())
        del y
        assert storage.expired()


def test_the_programs_own_dispatch_mode_sees_what_it_would_have():
    x = torch.randn(4, 4)
    with recorded() as run, FlopCounterMode(display=False) as counter:
        x @ x
    assert counter.get_total_flops() == 128
    assert run.only("aten.mm").source.code == "x @ x"


def test_a_mode_that_outlives_the_recording_stays_active():
    x, counter = torch.randn(4, 4), FlopCounterMode(display=False)
    with recorded():
        counter.__enter__()
    x @ x
    counter.__exit__(None, None, None)
    assert counter.get_total_flops() == 128
    assert torch._C._len_torch_dispatch_stack() == 0


@pytest.mark.parametrize("size", [4, 1 << 19])
def test_a_write_through_numpy_is_an_opaque_op_at_the_allocating_line(size):
    with recorded() as run:
        x = torch.zeros(size)
        x.numpy()[1] = 7
        x[:2].sum()
    opaque = run.only("opdiff.opaque_write")
    assert (opaque.kind, opaque.source.code) == ("opaque", "x = torch.zeros(size)")
    assert opaque.inputs[0][:2].tolist() == [0, 0]
    assert opaque.outputs[0][:2].tolist() == [0, 7]
    assert run.only("aten.slice").outputs[0].tolist() == [0, 7]
    assert run.only("aten.sum").input_values[0].writer == opaque.index


@pytest.mark.parametrize("size", [4, 1 << 19])
def test_a_refilled_input_buffer_is_new_input_and_no_op(size):
    array = np.zeros(size, np.float32)
    x = torch.from_numpy(array)
    with recorded() as run:
        for batch in range(3):
            array[:] = batch
            x.view(2, -1).sum()
    assert run.names == ["aten.view", "aten.sum"] * 3
    assert [op.inputs[0].max().item() for op in run] == [0, 0, 1, 1, 2, 2]


def test_memory_is_uninitialised_until_each_part_is_written():
    with recorded() as run:
        x = torch.empty(2, 3)
        x[0].fill_(1)
        x.clone()
        x[1].fill_(2)
        x.clone()
    empty = run[0].output_values[0]
    assert (empty.state, empty.skipped, empty.tensor()) == ("uninitialised",) * 2 + (None,)
    states = [op.input_values[0].state for op in run.named("aten.clone")]
    assert states == ["partly uninitialised", "initialised"]
    assert run[-1].inputs[0].tolist() == [[1] * 3, [2] * 3]


def test_growing_a_tensor_keeps_its_old_elements_initialised():
    with recorded() as run:
        x = torch.ones(2).resize_(50)
        x[:2]
        x[2:]
    states = [op.output_values[0].state for op in run]
    assert states == ["initialised", "partly uninitialised", "initialised", "uninitialised"]


def test_an_outside_write_initialises_empty_memory():
    with recorded() as run:
        x = torch.empty(3)
        x.numpy()[:] = [1.5, 2.5, 3.5]
        x.sum()
    assert run[-1].input_values[0].state == "initialised"
    assert run.only("opdiff.opaque_write").outputs[0].tolist() == [1.5, 2.5, 3.5]


def test_a_second_recording_is_refused_and_the_first_goes_on(tmp_path):
    with recorded("first.h5") as run:
        message = r"second\.h5: a recording to .*first\.h5 is already active"
        with pytest.raises(opdiff.OpdiffError, match=message), opdiff.record("second.h5"):
            pass
        torch.ones(1)
    assert run.names == ["aten.ones"]
    assert not (tmp_path / "second.h5").exists()


def test_an_exception_leaves_a_trace_that_ends_at_the_failing_op():
    model, x = nn.Sequential(nn.ReLU(), nn.Linear(3, 2)), torch.randn(2, 4)
    with pytest.raises(RuntimeError, match="cannot be multiplied"), recorded() as run:
        model(x)
    assert (run[-1].name, run[-1].module, len(run[-1].outputs)) == ("aten.addmm", "1", 0)
    assert [op.index for op in run if op.raised] == [run[-1].index]
    assert bits(run[-1].inputs[1]) == bits(x.relu())
    assert run.trace.ended_early.startswith("it raised RuntimeError: ")
    assert "mat1 and mat2" in run.trace.ended_early


def test_an_exception_in_backward_ends_the_trace_there():
    class Broken(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad @ grad

    x = torch.ones(2, 3, requires_grad=True)
    with pytest.raises(RuntimeError, match="cannot be multiplied"), recorded() as run:
        Broken.apply(x).sum().backward()
    assert (run[-1].name, run[-1].phase, run[-1].raised) == ("aten.mm", "backward", True)


def test_an_exception_that_the_program_handles_does_not_end_the_trace():
    with recorded() as run:
        with pytest.raises(RuntimeError):
            torch.ones(2).add_(torch.ones(3))
        torch.zeros(1)
    assert [op.raised for op in run] == [False, False, True, False]
    assert run.trace.ended_early is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"level": "fast"}, "Unknown level 'fast'"),
        ({"level": ""}, "Unknown level"),
    ],
)
def test_options_that_do_not_exist_are_refused(options, message):
    with pytest.raises(opdiff.OpdiffError, match=message):
        opdiff.record("run.h5", **options)


def test_the_environment_holds_settings_and_only_listed_variables(monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "-".join(["do", "not", "share"]))
    with recorded() as run:
        torch.ones(1)
    environment = run.trace.environment
    assert (environment["torch"], environment["threads"]) == (torch.__version__, 1)
    assert environment["OMP_NUM_THREADS"] == "1"
    assert environment["torch.backends.mkldnn.enabled"] is True
    assert b"do-not-share" not in run.path.read_bytes()
