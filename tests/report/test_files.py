"""What goes into the page and the CSV, and how they reach the disk."""

import html
import json
import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from faults import planted, scaled
from report_support import Block, csv_rows, hostile_report, train, wrong_gelu
from support import ROOT, compare_runs, trace_of

import opdiff
from opdiff._check import rating
from opdiff._report.page import evidence, pictures
from opdiff._report.page.repeats import first_rows
from opdiff._report.rows import Rows
from opdiff._report.spreadsheet import inert


def page_of(report):
    report.write_html("report.html")
    return Path("report.html").read_text(encoding="utf-8")


def words_of(report):
    body = page_of(report).partition("<body")[2].partition("<script")[0]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", body)).split())


def worst_cells(report):
    """The culprit's heat map, as the row and column of each cell with a large error."""
    heat = json.loads(re.search(r'id="report">(.*?)</script>', page_of(report))[1])["heat"][0]
    grid = np.array(heat["grid"]).reshape(-1, heat["width"])
    return np.argwhere((grid < 0) | (grid > max(grid.max(), 0) / 10 + 1e-3)).tolist()


def picture_of(wanted, got):
    return pictures.Picture(got.shape, [pictures.Piece([0] * got.dim(), wanted, got)])


@pytest.fixture
def traces():
    return train(), train(fault=wrong_gelu())


def test_the_csv_has_a_row_for_each_op_with_the_reports_figures(traces):
    report = opdiff.compare(*traces)
    rows = csv_rows(report)
    statuses = [row["status"] for row in rows]
    assert len(rows) == report.coverage.ops
    assert statuses.count("identical") == report.coverage.identical
    culprit = rows[statuses.index("finding")]
    assert set(statuses[: statuses.index("finding")]) == {"identical"}
    assert [culprit[key] for key in ("step", "phase", "module", "cause", "candidate_output")] == [
        "1", "forward", "1.act", "kernel", "float32[2, 6, 8]",
    ]  # fmt: skip
    assert culprit["code"] == "return self.act(hidden) + x"
    assert float(culprit["own_error"]) > float(culprit["budget"])
    by_index = {int(row["candidate_index"]): row for row in rows}
    for difference in report.to_dict()["differences"]:
        row = by_index[difference["candidate_index"]]
        for key in ("relative_l2", "max_abs_error", "max_ulps", "share_off"):
            assert float(row[key]) == pytest.approx(difference["metrics"][key], rel=1e-5)


def test_what_was_not_compared_is_never_listed_as_identical():
    def program(is_candidate):
        torch.empty(3)
        x = torch.arange(4.0)
        return (x.flip(0).flip(0) if is_candidate else x).exp()

    rows = csv_rows(compare_runs(program, False, True))
    assert [(row["reference_op"], row["candidate_op"], row["status"]) for row in rows] == [
        ("aten.empty", "aten.empty", "not compared: uninitialised"),
        ("aten.arange", "aten.arange", "identical"),
        ("", "aten.flip", "unpaired"),
        ("", "aten.flip", "unpaired"),
        ("aten.exp", "aten.exp", "identical"),
    ]
    assert [row["relative_l2"] for row in rows] == ["", "0", "", "", "0"]


def test_a_view_gets_a_row_when_it_is_the_culprit():
    report = compare_runs(lambda at: torch.arange(6.0).exp().narrow(0, at, 2).sin(), 0, 2)
    assert [(row["candidate_op"], row["cause"]) for row in csv_rows(report)][1:] == [
        ("aten.exp", ""), (report.culprit.op, "argument"), ("aten.sin", ""),
    ]  # fmt: skip
    assert "No heat map" in words_of(report)


def test_a_spreadsheet_runs_nothing_and_keeps_other_scripts():
    rows = csv_rows(hostile_report())
    modules = ["'=1+1", "<b>gras é", "模型\u200c\\u202e\\x1b\\ud800", "a;'@b"]
    assert [row["module"] for row in rows] == modules
    assert Path("ops.csv").read_bytes().startswith(b"\xef\xbb\xbfrank,step,")
    for text in ("+1", "-1", "@x", "  =1", '"=1', "\u3000\uff1d1"):
        assert inert(text) == f"'{text}"
    assert inert("y = a - b; c += 1") == "y = a - b; c += 1"


@pytest.mark.parametrize("shape", [(), (700,), (3, 1, 50, 300), (200, 7, 1), (2, 1000)], ids=str)
def test_a_picture_made_in_chunks_is_that_of_the_whole_tensor(shape, monkeypatch):
    wanted = torch.randn(shape[::-1]).permute(*range(len(shape))[::-1]) if shape else torch.ones(())
    got = wanted + torch.rand(shape) * (torch.rand(shape) < 0.6)
    got[tuple(size // 2 for size in shape)] = torch.nan
    whole = picture_of(wanted, got)
    monkeypatch.setattr(pictures, "CHUNK", 257)
    chunked = picture_of(wanted, got)
    errors = (got.double() - wanted.double()).abs().nan_to_num(torch.inf).squeeze()
    errors = torch.atleast_2d(errors).flatten(0, -2).numpy()
    cells = np.indices(errors.shape)
    expected = np.zeros(whole.grid.shape)
    places = zip(cells, expected.shape, errors.shape, strict=True)
    np.maximum.at(expected, tuple(at * count // size for at, count, size in places), errors)
    assert (whole.grid == expected).all() and (chunked.grid == expected).all()
    assert all((chunked.axes[dim] == strip).all() for dim, strip in whole.axes.items())
    assert (chunked.non_finite, chunked.equal) == (1, (errors == 0).sum())
    for bar in chunked.bars():
        assert bar.count == ((errors >= bar.low) & (errors < bar.high)).sum()
    assert sum(bar.count for bar in chunked.bars()) == errors.size - 1 - chunked.equal


def test_pictures_see_large_integers_and_pass_over_shared_masks():
    big = torch.tensor([1 << 60, 5])
    assert picture_of(big, big + torch.tensor([1, 0])).grid.tolist() == [[1, 0]]
    masked = torch.tensor([-torch.inf, torch.nan, 1.0])
    assert picture_of(masked, masked.half()).equal == 3


def test_an_op_that_is_replayed_in_slabs_is_pictured_whole(monkeypatch):
    def spoil(out):
        out[0, 5, 3] += 50
        out[3, 63, 255] += 50

    for module, name in ((evidence, "_SLAB"), (rating, "_SLAB"), (rating, "_LARGEST_WHOLE")):
        monkeypatch.setattr(module, name, 2500)
    factors = torch.randn(4, 64, 8), torch.randn(4, 8, 256)
    report = opdiff.check(trace_of(torch.bmm, *factors, fault=planted("bmm", spoil, call=0)))
    assert worst_cells(report) == [[1, 1], [63, 127]]
    assert "float32[4, 64, 256], 65,536 elements" in words_of(report)


def test_each_cause_shows_the_tensors_that_it_is_about():
    def with_weight(change):
        torch.manual_seed(0)
        block = Block()
        block.up.weight.data[2, 3] += change
        return trace_of(block, torch.ones(4, 8))

    report = opdiff.compare(with_weight(0), with_weight(1))
    assert report.culprit.cause == "input" and worst_cells(report) in ([[2, 3]], [[3, 2]])
    assert "up.weight: the candidate against the reference" in words_of(report)

    x = torch.ones(3, 4)
    x[1, 2] = 300
    norm = torch.nn.Module()
    norm.forward = lambda x: x * x.square().mean(-1, keepdim=True).rsqrt()
    report = opdiff.compare(trace_of(norm, x), trace_of(norm, x.half()))
    assert report.culprit.cause == "precision" and worst_cells(report) == [[1, 2]]

    trace = trace_of(torch.ones(3, 4).tanh)
    with planted("tanh", lambda out: out.dtype == torch.float32 and out[2, 0].add_(1)):
        report = opdiff.check(trace, on="cpu")
        assert worst_cells(report) == [[2, 0]] and "a new run on cpu" in words_of(report)


def test_a_report_outlives_its_traces_and_never_draws_another_run(traces):
    report = pickle.loads(pickle.dumps(opdiff.compare(*traces)))
    assert worst_cells(report) == [[10, 5], [11, 5]]
    shutil.copy(traces[0], traces[1])
    replaced = words_of(report)
    assert "No heat map: its trace was deleted, moved or replaced" in replaced
    assert "The lines around the culprit" in replaced
    traces[1].unlink()
    assert words_of(report) == replaced and len(csv_rows(report)) == report.coverage.ops


def test_a_trace_without_excerpts_shows_its_one_line_and_no_file_is_read():
    report = opdiff.check(ROOT / "golden/format-1.h5")
    assert csv_rows(report) and "INCONCLUSIVE" in words_of(report)  # it has a sparse tensor
    with planted("abs", scaled(0.1), when=lambda x: x.dtype == torch.float32):
        report = opdiff.check(ROOT / "golden/format-1.h5", on="cpu")
    source = report.culprit.source
    Path(source.file).parent.mkdir(parents=True, exist_ok=True)
    Path(source.file).write_text("private\n" * 100)
    assert f"{source.line}{source.code}" in words_of(report) and "private" not in words_of(report)


def test_a_failed_golden_gives_a_page():
    x = torch.linspace(0, 1, 400).reshape(20, 20)
    with opdiff.golden("g.h5", level="full", update=True):
        x.tanh()
    golden = opdiff.golden("g.h5", level="full")
    fault = planted("tanh", lambda out: out[3, 4].add_(1))
    with pytest.raises(AssertionError, match="does not match"), fault, golden:
        x.tanh()
    assert worst_cells(golden.report) == [[3, 4]]


def test_the_commands_write_what_python_writes(cli, traces):
    done = cli("compare", *traces, "--html", "r.html", "--csv", "r.csv", "--json", "r.json")
    report = opdiff.compare(*traces)
    assert (done.returncode, done.stdout) == (1, f"{report}\n")
    assert Path("r.html").read_text(encoding="utf-8") == page_of(report)
    csv_rows(report)
    assert Path("r.csv").read_bytes() == Path("ops.csv").read_bytes()
    done = cli("check", traces[0], "--csv", "-", "--html", "r.html")
    assert done.returncode == 0 and done.stdout.startswith("\ufeffrank,step")
    assert "MATCH" not in done.stdout and ">MATCH<" in Path("r.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_run_writes_the_page_of_a_match_after_deleting_its_traces(cli):
    Path("m.py").write_text("import torch\nbuild = lambda: (torch.nn.GELU(), torch.randn(9))\n")
    targets = "--reference", "cpu+fp64", "--candidate", "cpu"
    assert cli("run", "m.py:build", *targets, "--html", "r.html", "--csv", "r.csv").returncode == 0
    assert ">MATCH<" in Path("r.html").read_text(encoding="utf-8")
    assert "aten.gelu" in Path("r.csv").read_text(encoding="utf-8")
    assert not list(Path().rglob("*.h5"))
    assert cli("run", "m.py:build", *targets, "--keep", "k", "--html", "k/r.html").returncode == 0
    assert len(list(Path("k").iterdir())) == 3


@pytest.mark.parametrize("flag", ["--html", "--csv"])
def test_a_bad_destination_is_refused_before_the_work(cli, flag):
    trace = trace_of(torch.ones(2).exp).rename("golden")
    before = trace.read_bytes()
    Path("link").symlink_to(trace)
    Path("damaged.h5").write_bytes(before[:-1])
    refusals = {
        "golden": "would overwrite golden",
        "link": "would overwrite link",
        "new.H5": "would overwrite",
        "model.py": "would overwrite",
        ".": "is a folder",
        "absent/r": "no folder absent",
        "x" * 300: "cannot be written",
        "r.json": "both name r.json",
    }
    for path, cause in refusals.items():
        done = cli("compare", "damaged.h5", "damaged.h5", "--json", "r.json", flag, path)
        assert done.returncode == 2 and cause in done.stderr and "Traceback" not in done.stderr
    with pytest.raises(opdiff.OpdiffError, match="would overwrite"):
        getattr(opdiff.check(trace), f"write_{flag[2:]}")(trace)
    assert trace.read_bytes() == before


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_file_that_cannot_be_written_costs_no_other(cli):
    trace = trace_of(torch.ones(2).exp)
    done = cli("check", trace, "--html", "/dev/full", "--csv", "r.csv")
    assert done.returncode == 2 and "/dev/full cannot be written: No space" in done.stderr
    assert done.stdout.startswith("MATCH") and sorted(map(str, Path().iterdir())) == [
        "r.csv",
        trace.name,
    ]


@pytest.mark.parametrize("cause", ["argument", "input", "random"])
def test_the_rows_in_which_a_finding_recurs(cause):
    def run(differs):
        torch.manual_seed(0)
        net = torch.nn.Sequential(*(torch.nn.LayerNorm(8) for _ in range(4)))
        x = torch.randn(4, 8)
        for norm in net[1::2] if differs else ():
            norm.eps = 0.1 if cause == "argument" else norm.eps
            norm.weight.data[0] += cause == "input"
        if cause == "random":
            return trace_of(lambda: [x + torch.randn(8) for _ in range(2)], seed=int(differs))
        return trace_of(net, x)

    report = opdiff.compare(run(False), run(True))
    assert (report.culprit.cause, report.culprit.count) == (cause, 2)
    rows = Rows(report._parts[0], report.findings)
    (first,) = rows.of_finding
    firsts = first_rows(rows, report.findings).tolist()
    assert {at: row for at, row in enumerate(firsts) if row >= 0} == {first + 2: first}


def test_a_pass_keeps_its_heat_map_although_its_trace_is_deleted():
    def relu_to_abs(graph):
        graph.find_nodes(op="call_function", target=torch.relu)[0].target = torch.abs

    x = torch.ones(2, 3)
    x[1, 0] = -1
    report = opdiff.verify_pass(torch.fx.symbolic_trace(lambda x: torch.relu(x)), relu_to_abs, x)
    assert worst_cells(report) == [[1, 0]] and "after the pass against before" in words_of(report)
    assert [row["cause"] for row in csv_rows(report)] == ["compiler"]
