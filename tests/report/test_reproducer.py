import ast
import contextlib
import io
import math
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from faults import place_for
from support import ROOT, call_cli, trace_of, trace_on
from torch import nn

import opdiff
from opdiff._errors import OpdiffError
from opdiff._ops.registry import REGISTERED
from opdiff._quiet import no_warnings
from opdiff._report.reproducer import write_reproducer
from opdiff._trace import Trace

HOSTILE = "\"\"\"'''\nraise SystemExit(7)\r\\ {1/0} \x1b[2J é"


@contextlib.contextmanager
def planted(name, spoil):
    """Beneath the recorder, `spoil(result, *args)` changes what a CPU kernel returns."""
    key, real = place_for(name)

    def faulty(keys, *args, **kwargs):
        result = real(keys, *args, **kwargs)
        first = args[0][0] if isinstance(args[0], list) else args[0]
        if first.dtype not in (torch.float64, torch.complex128):  # the reference stays right
            spoil(result[0] if isinstance(result, tuple) else result, *args)
        return result

    with torch.library._scoped_library("aten", "IMPL") as library:
        with no_warnings():
            library.impl(name, faulty, key, with_keyset=True)
        yield


def scaled(by):
    return lambda result, *_: result.dtype != torch.int64 and result.mul_(1 + by)


def faulty_pair(name, spoil, program, *args):
    return trace_of(program, *args), trace_of(program, *args, fault=planted(name, spoil))


def case_traces(name):
    case = runpy.run_path(str(ROOT / "tests" / "cases" / f"{name}.py"))
    backward = case["PHASE"] != "forward"
    return [trace_on(case["build"], case[s], backward=backward) for s in ("REFERENCE", "CANDIDATE")]


def run_script(*args, path="repro.py"):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as request:
        patch.setattr(sys, "argv", [path, *args])
        runpy.run_path(path, run_name="__main__")
    return request.value.code


def loaded_tensors():
    """Each tensor that the script loads, by name, as (dtype, shape, strides)."""
    calls = (n for n in ast.walk(ast.parse(source())) if isinstance(n, ast.Call))
    return {
        call.args[0].value: (ast.unparse(call.args[1]), *map(ast.literal_eval, call.args[2:4]))
        for call in calls
        if ast.unparse(call.func) == "load"
    }


def source():
    return Path("repro.py").read_text()


def rewrite_traces(monkeypatch, old, new):
    """As if another machine, or another person, had written `new` into the traces."""
    read = Trace._read_string
    monkeypatch.setattr(Trace, "_read_string", lambda *args: read(*args).replace(old, new))


@pytest.mark.parametrize(
    ("case", "op"),
    [
        ("groupnorm_channels_last_variance", "native_group_norm"),
        ("embedding_backward_bf16_stall", "embedding_dense_backward"),
        ("sdpa_flash_hides_nan", "_scaled_dot_product_flash_attention_for_cpu"),
        ("sdpa_flash_masked_row_backward", "_scaled_dot_product_flash_attention_for_cpu_backward"),
    ],
)
def test_a_real_cpu_fault_fails_its_script(case, op, capsys):
    write_reproducer(*case_traces(case), "repro.py")
    assert f"torch.ops.aten.{op}.default(**arguments)" in source()
    assert run_script() == 1
    assert re.search(
        r"on cpu: [1-9].* off\n  \[.*\]: expected .*, actual ", capsys.readouterr().out
    )


def test_a_script_runs_from_any_folder_without_opdiff():
    write_reproducer(*case_traces("groupnorm_channels_last_variance"), "repro.py")
    assert loaded_tensors()["input"] == ("torch.float32", (2, 2, 2, 2), (8, 1, 4, 2))
    folder = Path("bug report + é")
    folder.mkdir()
    for name in ("repro.py", "repro.npz"):
        shutil.move(name, folder)
    without_opdiff = (
        "import runpy, sys; sys.modules['opdiff'] = sys.modules['h5py'] = None; "
        "runpy.run_path(sys.argv.pop(), run_name='__main__')"
    )
    line = [sys.executable, "-c", without_opdiff, folder / "repro.py"]
    done = subprocess.run(line, capture_output=True, text=True, timeout=300, check=False)
    assert (done.returncode, done.stderr) == (1, "")
    assert done.stdout.startswith(f"recorded with: torch {torch.__version__} on cpu")


def test_group_norm_passes_the_same_script_on_its_contiguous_kernel():
    write_reproducer(*case_traces("groupnorm_channels_last_variance"), "repro.py")
    Path("repro.py").write_text(
        source().replace("strides, offset)", "strides, offset).contiguous()")
    )
    assert run_script() == 0


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


PROGRAMS = {
    "gelu": lambda d: F.gelu(randn(33, 70, dtype=d)),
    "tanh_": lambda d: randn(33, 70, dtype=d).tanh_(),
    "atan2": lambda d: randn(9, 1, 70, dtype=d).atan2(randn(33, 1, dtype=d)),
    "mm": lambda d: randn(40, 300, dtype=d) @ randn(40, 300, dtype=d).T,
    "addmm": lambda d: F.linear(randn(16, 16, dtype=d), randn(16, 16, dtype=d), randn(16, dtype=d)),
    "bmm": lambda d: randn(5, 12, 20, dtype=d) @ randn(5, 20, 7, dtype=d),
    "_softmax": lambda d: randn(6, 50, 9, dtype=d).softmax(1),
    "sum.dim_IntList": lambda d: randn(6, 50, 19, dtype=d).sum(1),
    "native_layer_norm": lambda d: F.layer_norm(randn(5, 9, 48, dtype=d), [48], randn(48, dtype=d)),
    "avg_pool2d": lambda d: F.avg_pool2d(randn(4, 6, 12, 12, dtype=d), 2),
    "convolution": lambda d: F.conv2d(randn(6, 8, 12, 12, dtype=d), randn(5, 8, 3, 3, dtype=d)),
    "_scaled_dot_product_flash_attention_for_cpu": lambda d: F.scaled_dot_product_attention(
        *randn(3, 4, 6, 20, 8, dtype=d), is_causal=True
    ),
}


@pytest.mark.parametrize(
    ("dtype", "by", "live"),
    [(torch.float32, 1e-3, True), (torch.float32, 1e-4, False), (torch.bfloat16, 5e-2, False)],
)
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_script_fails_with_the_fault_and_passes_without(name, dtype, by, live):
    traces = faulty_pair(name, scaled(by), PROGRAMS[name], dtype)
    with planted(name, scaled(by)) if live else contextlib.nullcontext():
        written = write_reproducer(*traces, "repro.py")
    assert f"inputs were {'shrunk' if live else 'cut'}" in written.summary[-1]
    with planted(name, scaled(by)):
        assert run_script() == 1
    assert run_script() == 0


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("convolution_backward", lambda: nn.Conv2d(6, 4, 3)),
        ("native_batch_norm_backward", lambda: nn.BatchNorm2d(6)),
        ("native_group_norm_backward", lambda: nn.GroupNorm(2, 6)),
        ("native_layer_norm_backward", lambda: nn.LayerNorm(12)),
        ("max_pool2d_with_indices_backward", lambda: nn.MaxPool2d(2)),
    ],
)
def test_a_backward_op_is_shrunk_to_inputs_that_a_correct_kernel_passes(name, layer):
    traces = faulty_pair(
        name,
        scaled(1e-2),
        lambda: layer()(randn(8, 6, 12, 12).requires_grad_()).sin().sum().backward(),
    )
    with planted(name, scaled(1e-2)):
        assert "inputs were shrunk" in write_reproducer(*traces, "repro.py").summary[-1]
        assert run_script() == 1
    assert run_script() == 0


def test_a_list_of_tensors_is_kept_whole_where_no_cut_is_known_to_be_sound():
    traces = faulty_pair("cat", scaled(1e-3), torch.cat, [randn(8, 30), randn(5, 30)])
    assert write_reproducer(*traces, "repro.py").summary[-1].startswith("The inputs are whole.")
    with planted("cat", scaled(1e-3)):
        assert run_script() == 1
    assert run_script() == 0


def ignoring_strides(result, x):
    if not x.is_contiguous():
        result.add_(0.5)


@pytest.mark.parametrize(
    ("view", "shape", "strides"),
    [
        (lambda x: x[0].T, (2, 2), (1, 2)),
        (lambda x: x[0, :, ::3], (2, 2), (8, 2)),
        (lambda x: x[0, :, :20], (2, 2), (4, 1)),
        (lambda x: x[0, :1].expand(30, 64), (2, 2), (0, 1)),
        (lambda x: x.permute(2, 0, 1), (2, 2, 2), (1, 4, 2)),
        (lambda x: x[0, 0].unfold(0, 8, 1), (2, 2), (1, 1)),
    ],
)
def test_shrinking_keeps_the_layout_that_a_fault_needs(view, shape, strides):
    traces = faulty_pair("tanh", ignoring_strides, lambda: view(randn(4, 32, 64)).tanh())
    with planted("tanh", ignoring_strides):
        write_reproducer(*traces, "repro.py")
        assert run_script() == 1
    assert loaded_tensors() == {"self": ("torch.float32", shape, strides)}


def test_shrinking_stops_at_the_size_that_a_fault_needs():
    def long_sums_only(result, left, right):
        result.mul_(1.01 if left.shape[1] > 100 else 1)

    traces = faulty_pair("mm", long_sums_only, lambda: randn(64, 512) @ randn(512, 64))
    with planted("mm", long_sums_only):
        write_reproducer(*traces, "repro.py")
    assert [shape for _, shape, _ in loaded_tensors().values()] == [(2, 128), (128, 2)]


def one_element(result, *_):
    if result.shape == (64, 48):
        result[41, 7] += 3


def test_a_fault_seen_only_in_the_recording_is_cut_to_its_rows_and_still_shown(capsys):
    traces = faulty_pair("mm", one_element, lambda: randn(64, 32) @ randn(32, 48))
    written = write_reproducer(*traces, "repro.py")
    assert "it does not fail where this script was written" in written.summary[-1]
    assert [shape for _, shape, _ in loaded_tensors().values()] == [(2, 32), (32, 2)]
    assert run_script() == 0
    assert re.findall(r"(\d) of 4 elements", capsys.readouterr().out) == ["1", "0"]


def test_no_time_to_shrink_keeps_the_inputs_whole():
    traces = faulty_pair("mm", one_element, lambda: randn(64, 32) @ randn(32, 48))
    write_reproducer(*traces, "repro.py", shrink_seconds=0)
    with planted("mm", one_element):
        assert run_script() == 1


def test_an_absent_device_shows_the_recorded_failure_and_can_be_overridden(monkeypatch, capsys):
    traces = faulty_pair("gelu", scaled(1e-3), PROGRAMS["gelu"], torch.float32)
    rewrite_traces(monkeypatch, '"cpu"', '"xpu:7"')
    assert "its device is absent" in write_reproducer(*traces, "repro.py").summary[-1]
    assert run_script() == 2
    assert re.search(r"recorded: [1-4] of 4 .*Cannot run on 'xpu:7'", capsys.readouterr().out, re.S)
    assert run_script("--device", "cpu") == 0


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.complex64, torch.int64, torch.bool])
def test_dtypes_are_kept(dtype):
    def first_is_last(result, x, *_):
        result[0] = x[0]

    x = torch.cat([torch.zeros(1, 6), torch.ones(7, 6)]).to(dtype)
    traces = faulty_pair("index_select", first_is_last, x.index_select, 0, torch.tensor([7, 3, 0]))
    write_reproducer(*traces, "repro.py")
    assert loaded_tensors()["self"] == (str(dtype), (8, 6), (6, 1))
    with planted("index_select", first_is_last):
        assert run_script() == 1
    assert run_script() == 0


def test_a_conjugate_view_stays_one():
    x = torch.randn(8, 8, dtype=torch.complex64)
    write_reproducer(*faulty_pair("mm", scaled(1e-3), lambda: x.mH @ x), "repro.py")
    assert ".conj()" in source()
    assert run_script() == 0


def test_a_list_op_is_reduced_to_its_wrong_member():
    def second_member(_, tensors, *others):
        for tensor in tensors:
            tensor.mul_(1.01 if tensor.dim() == 2 else 1)

    def step():
        torch._foreach_add_([randn(9), randn(8, 8), randn(7)], [randn(9), randn(8, 8), randn(7)])

    write_reproducer(*faulty_pair("_foreach_add_.List", second_member, step), "repro.py")
    assert [shape for _, shape, _ in loaded_tensors().values()] == [(2, 2), (2, 2)]
    with planted("_foreach_add_.List", second_member):
        assert run_script() == 1
    assert run_script() == 0


def test_a_tie_broken_the_other_way_is_not_off(capsys):
    def always_last(result, x, *_):
        result.fill_(x.shape[1] - 1)

    x = torch.tensor([[5.0, 1.0, 5.0], [9.0, 1.0, 2.0]])
    write_reproducer(*faulty_pair("argmax", always_last, x.argmax, 1), "repro.py")
    assert run_script() == 0
    assert (
        "recorded: 1 of 2 elements are off\n  [1]: expected 0, actual 2" in capsys.readouterr().out
    )


def test_rows_of_very_different_size_get_a_tolerance_each():
    def small_rows(result, *_):
        result[result.abs() < 1] *= 1.5

    left = randn(2, 64) * torch.tensor([[1e3], [1e-2]])
    write_reproducer(*faulty_pair("mm", small_rows, lambda: left @ randn(64, 2)), "repro.py")
    with planted("mm", small_rows):
        assert run_script() == 1
    assert run_script() == 0


def test_the_data_leaves_out_what_lies_between_a_views_elements():
    x = torch.full((8, 8), 1234.5)
    x[:, 0] = 0.5
    traces = faulty_pair("tanh", scaled(1e-2), lambda: x[:, 0].tanh())
    write_reproducer(*traces, "repro.py", shrink_seconds=0)
    with np.load("repro.npz", allow_pickle=False) as data:
        assert set(data["self"].tolist()) == {0.0, 0.5}


@pytest.mark.parametrize(
    ("case", "shown"),
    [
        ("rmsnorm_fp16_square_overflow", r"expected [\d.]+, actual inf"),
        ("grad_underflow_fp16", r"expected -?[\d.]+e-\d+, actual -?0\n"),
        ("rope_bf16_positions", "2 different values become 1"),
    ],
)
def test_a_precision_script_fails_until_the_dtype_is_wider(case, shown, capsys):
    assert write_reproducer(*case_traces(case), "repro.py").culprit.cause == "precision"
    assert run_script() == 1
    assert re.search(shown, capsys.readouterr().out.partition("\nnow")[2])
    assert run_script("--dtype", "float32") == 0


def test_a_cast_before_the_recording_is_made_in_the_script(capsys):
    def build():
        return nn.Linear(4, 4), (torch.tensor([[1.0, 1e5, 2.0, 3.0]]),)

    write_reproducer(trace_on(build, "cpu"), trace_on(build, "cpu+fp16"), "repro.py")
    assert "torch.ops.aten._to_copy.default(**arguments)" in source()
    assert run_script() == 1
    assert "expected 100000, actual inf" in capsys.readouterr().out


def test_an_argument_script_makes_both_calls():
    x = randn(4, 8)
    traces = [trace_of(F.layer_norm, x, [8], eps=eps) for eps in (1e-5, 0.25)]
    write_reproducer(*traces, "repro.py")
    assert re.findall(r'"eps": (.*),', source()) == ["1e-05", "0.25"]
    assert run_script() == 1
    Path("repro.py").write_text(source().replace("0.25", "1e-05"))
    assert run_script() == 0


def test_an_argument_script_shows_the_output_that_the_argument_changes():
    def step(beta):
        weight = nn.Parameter(torch.zeros(64))
        weight.grad = torch.ones(64)
        torch.optim.Adam([weight], betas=(0.5, beta), eps=0, fused=True).step()

    write_reproducer(trace_of(step, 0.75), trace_of(step, 0.9375), "repro.py")
    assert run_script() == 1


def test_an_input_script_holds_both_tensors(capsys):
    layer, x = nn.Linear(4, 4), randn(2, 4)
    layer.bias.data[2] = 0.5
    reference = trace_of(layer, x)
    layer.bias.data[2] = 1.5
    write_reproducer(reference, trace_of(layer, x), "repro.py")
    assert run_script() == 1
    assert "1 of 4 elements are off\n  [2]: expected 0.5, actual 1.5" in capsys.readouterr().out


def test_a_tolerance_script_runs_both_sides(capfd, monkeypatch):
    x = randn(8, 8)
    traces = [trace_of(torch.exp, x.to(dtype)) for dtype in (torch.float32, torch.float16)]
    assert (
        call_cli(capfd, monkeypatch, "repro", *traces, "--rtol", 1e-6, "--atol", 0).returncode == 0
    )
    assert "rtol=1e-06, atol=0.0" in source()
    assert run_script() == 1
    assert "reference's call, now on cpu: 0 of 64 elements are off" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda side: torch.ones(3).exp(), "the traces match"),
        (lambda side: torch.ones(3 + side).exp(), r"\(structure\).*Check this line"),
        (lambda side: (torch.manual_seed(side), torch.rand(9).exp()), r"\(random\).*--sync-rng"),
    ],
)
def test_what_cannot_be_reproduced_says_why_and_writes_nothing(program, message):
    with pytest.raises(OpdiffError, match=f"There is nothing to reproduce: .*{message}"):
        write_reproducer(trace_of(program, 0), trace_of(program, 1), "repro.py")
    assert not list(Path().glob("repro*"))


LIBRARY = """
import os, torch

@torch.library.custom_op("reproduced::swish", mutates_args=())
def swish(x: torch.Tensor, note: str) -> torch.Tensor:
    return x * x.sigmoid() * float(os.environ["SWISH_GAIN"])
"""


def test_a_custom_op_needs_its_library_and_a_registration(monkeypatch):
    Path("swish.py").write_text(LIBRARY)
    library, traces = runpy.run_path("swish.py"), []
    for gain in ("1", "1.01"):
        monkeypatch.setenv("SWISH_GAIN", gain)
        traces.append(trace_of(library["swish"], torch.linspace(-2, 2, 64), HOSTILE))
    with pytest.raises(OpdiffError, match=r"cannot call reproduced\.swish.*--import"):
        write_reproducer(*traces, "repro.py")
    try:
        opdiff.register_op("reproduced::swish", reference=lambda x, note: x * x.sigmoid())
        write_reproducer(*traces, "repro.py", imports=["swish.py"])
    finally:
        del REGISTERED["reproduced.swish"]
    assert 'runpy.run_path(str(Path(__file__).parent / "swish.py"))' in source()
    assert run_script() == 1
    monkeypatch.setenv("SWISH_GAIN", "1")
    assert run_script() == 0


def test_text_from_a_trace_stays_text(monkeypatch, capsys):
    model = nn.Sequential()
    model.add_module(HOSTILE, nn.GELU())
    traces = faulty_pair("gelu", scaled(1e-3), lambda: model(randn(8, 8)) + math.pi)
    rewrite_traces(monkeypatch, "math.pi", HOSTILE)
    rewrite_traces(monkeypatch, "test_reproducer", HOSTILE.replace("/", "").replace("\\", ""))
    rewrite_traces(monkeypatch, torch.__version__, r"\"\nraise SystemExit(7)\n\"")
    name = 'it\'s """\n{x}.py'
    write_reproducer(*traces, name)
    assert run_script(path=name) == 0
    printed = capsys.readouterr().out
    assert printed.count("SystemExit(7)") == 4
    assert "\x1b" not in printed


def test_a_script_prints_other_writing_systems_to_an_ascii_terminal(monkeypatch):
    model = nn.Sequential()
    model.add_module("激活", nn.GELU())
    write_reproducer(*faulty_pair("gelu", scaled(1e-3), model, randn(8, 8)), "repro.py")
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert run_script() == 0
    terminal.flush()
    assert rb"\u6fc0\u6d3b" in terminal.buffer.getvalue()


def test_a_hostile_device_name_stays_text(monkeypatch):
    traces = faulty_pair("gelu", scaled(1e-3), PROGRAMS["gelu"], torch.float32)
    rewrite_traces(monkeypatch, '"cpu"', r'"\"); raise SystemExit(7)\n#"')
    write_reproducer(*traces, "repro.py")
    assert run_script() == 2


@pytest.mark.parametrize("name", ["aten.from_file", "aten._print", "aten.exp(); open('x', 'w')#"])
def test_an_op_that_is_not_known_to_be_pure_is_never_called(name, monkeypatch):
    traces = faulty_pair("gelu", scaled(1e-1), PROGRAMS["gelu"], torch.float32)
    rewrite_traces(monkeypatch, "aten.gelu", name)
    write_reproducer(*traces, "repro.py")
    assert "torch.ops" not in source()
    assert run_script() == 1
    assert not Path("x").exists()


@pytest.mark.parametrize("existing", ["out.py", "out.npz"])
def test_nothing_is_replaced_without_overwrite(existing, capfd, monkeypatch):
    line = ["repro", *faulty_pair("gelu", scaled(1e-3), PROGRAMS["gelu"], torch.float32), "-o"]
    Path(existing).write_text("mine")
    refused = call_cli(capfd, monkeypatch, *line, "out.py")
    assert refused.returncode == 2
    assert f"{existing} already exists. Use --overwrite" in refused.stderr
    assert [(file.name, file.read_text()) for file in Path().glob("out.*")] == [(existing, "mine")]
    done = call_cli(capfd, monkeypatch, *line, "out.py", "--overwrite")
    assert done.returncode == 0
    assert done.stdout.startswith("Wrote out.py and out.npz (")
    assert not list(Path().glob(".opdiff*"))


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("absent/repro.py", "there is no folder absent"),
        ("folder.py", "it is a folder"),
        ("reference.h5", "is no name for a script"),
        ("x" * 300 + ".py", "File name too long"),
    ],
)
def test_an_unwritable_output_exits_with_2(output, message, capfd, monkeypatch):
    Path("folder.py").mkdir()
    traces = faulty_pair("gelu", scaled(1e-3), PROGRAMS["gelu"], torch.float32)
    done = call_cli(capfd, monkeypatch, "repro", *traces, "-o", output, "--overwrite")
    assert done.returncode == 2
    assert message in done.stderr
