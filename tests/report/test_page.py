"""The page, in real Chromium. Each test also fails on a console message or a network request."""

import json
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch
from browser import NoChromium, open_report, set_screen, start_chromium, wait_for, wait_until_ready
from compiled_support import against_eager, scaling
from faults import planted, scaled
from report_support import MARKUP, Block, csv_rows, hostile_report, train, wrong_gelu
from selenium.webdriver import ActionChains, Keys
from support import ROOT, line_of, trace_of
from torch import nn

import opdiff
from opdiff._findings.wording import number
from opdiff._run.keeping import kept_unless_matching


@pytest.fixture(scope="module")
def chromium():
    try:
        browser = start_chromium()
    except NoChromium as reason:
        pytest.skip(str(reason))
    yield browser
    browser.quit()


class Page:
    def __init__(self, browser):
        self.browser, self.opened = browser, set()

    def open(self, report):
        path = report
        if isinstance(report, opdiff.Report):
            report.write_html(path := Path(f"report{len(self.opened)}.html"))
        self.opened.add(path.resolve().as_uri())
        open_report(self.browser, path)

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def run(self, script, *arguments):
        return self.browser.execute_script(script, *arguments)

    def texts(self, selector):
        found = "[...document.querySelectorAll(arguments[0])]"
        return self.run(f"return {found}.map(each => each.innerText)", selector)

    def text(self, selector):
        return "\n".join(self.texts(selector))

    def rows(self):
        return [row.split("\n") for row in self.texts("#table [role=rowgroup] .row")]

    def press(self, *keys):
        ActionChains(self.browser, duration=0).send_keys(*keys).perform()

    def is_on_screen(self, selector):
        box = self.run("return arguments[0].getBoundingClientRect()", self.find(selector))
        return (
            box["height"] > 0
            and box["top"] >= 0
            and box["bottom"] <= self.run("return innerHeight")
        )

    def requests(self):
        events = (json.loads(e["message"])["message"] for e in self.browser.get_log("performance"))
        sent = (event for event in events if event["method"] == "Network.requestWillBeSent")
        return {event["params"]["request"]["url"] for event in sent}


@pytest.fixture
def page(chromium):
    set_screen(chromium)
    yield (page := Page(chromium))
    assert chromium.get_log("browser") == []
    outside = {url for url in page.requests() if not url.startswith(("data:", "chrome"))}
    assert outside <= page.opened


@pytest.fixture(scope="module")
def wrong(tmp_path_factory):
    """A report with a wrong kernel, and its page."""
    folder = tmp_path_factory.mktemp("wrong")
    reference = train(torch.float64, path=folder / "reference.h5")
    report = opdiff.compare(reference, train(fault=wrong_gelu(), path=folder / "candidate.h5"))
    report.write_html(folder / "report.html")
    return report, folder / "report.html"


# The middle of the highest patch of the plot that has a colour of the style sheet's.
HIGHEST_POINT = """
const canvas = document.getElementById("plot"), probe = document.createElement("i");
document.body.append(probe);
probe.style.color = `var(--${arguments[0]})`;
const wanted = getComputedStyle(probe).color.match(/\\d+/g);
const {width, height} = canvas;
const {data} = canvas.getContext("2d").getImageData(0, 0, width, height);
for (let at = 0; at < data.length; at += 4)
  if (data[at + 3] > 200 && wanted.every((channel, c) => Math.abs(channel - data[at + c]) < 24))
    return [at / 4 % width - width / 2, at / 4 / width - height / 2 + 2];
"""


def named_element(report):
    return re.search(r"lement (\[[\d, ]*\])", str(report).replace("\n ", ""))[1]


def test_the_culprit_its_source_and_its_stack_come_first(page, wrong):
    page.open(wrong[1])
    assert page.text("h1") == str(wrong[0]).splitlines()[0]
    assert page.text("#finding-0 h2").startswith("aten.gelu in 1.act kernel")
    line = line_of(Block, "self.act(hidden)")
    assert page.text(".blamed").split(maxsplit=1) == [str(line), "return self.act(hidden) + x"]
    assert "# The lines around the culprit are shown too." in page.text(".code")
    assert "optimizer" not in page.text(".code")
    assert "net(x).square().mean().backward()" in page.text("#finding-0 .stack")
    assert all(map(page.is_on_screen, ("h1", "#finding-0 h2", ".blamed", "#finding-0 .stack")))
    assert page.texts("#tree .guilty .name") == ["Sequential", "1", "act"]
    assert page.text("#table .guilty .status") == "kernel"


def test_the_heat_map_says_where_the_tensor_is_wrong(page, wrong):
    page.open(wrong[1])
    assert "float32[2, 6, 8]" in page.text(".evidence figcaption")
    cells = {}
    page.run("document.querySelector('.heat canvas').focus()")
    for name, keys in (("worst", ""), ("beside", Keys.LEFT), ("dim 0", Keys.TAB)):
        page.press(keys)
        cells[name] = page.text(".heat .readout")
    assert cells["worst"] == f"Worst, {named_element(wrong[0])}: off by 0.25"
    assert ", 4]: " in cells["beside"] and "0.25" not in cells["beside"]
    assert cells["dim 0"] == "Worst, dim 0 at 1: off by up to 0.25"
    titles = page.run("return [...document.querySelectorAll('rect.over')].map(r => r.textContent)")
    assert [title.partition(": ")[2] for title in titles] == ["2 elements"]


def near_ties(out):
    """Both are 0.01 to two digits. The last is the larger, the first further over its budget."""
    out[0, 0, 15] += 0.01
    out[1, 7, 266] += 0.0102


def test_the_worst_cell_is_the_element_that_the_message_names(page):
    x, weight = torch.rand(2, 100, 300), torch.randn(4, 8)
    x[0, 0, 15], x[1, 7, 266], other = 0.01, 0.9, weight.clone()
    other[3, 5] += 1
    traces = trace_of(x.tanh), trace_of(x.tanh, fault=planted("tanh", near_ties))
    layers = [trace_of(nn.functional.linear, torch.ones(2, 8), w) for w in (weight, other)]
    for report, worst in (
        (opdiff.compare(*traces), "[0, 0, 15]: off by 0.01"),
        (opdiff.compare(*traces, rtol=0, atol=1e-3), "[1, 7, 266]: off by 0.01"),
        (opdiff.compare(*layers), "[3, 5]: off by 1"),
    ):
        page.open(report)
        assert page.text(".heat .readout") == f"Worst, {worst}"
        assert worst.startswith(named_element(report))
    page.run("document.querySelector('.heat canvas').focus()")
    page.press(Keys.UP)
    assert page.text(".heat .readout") == "[2, 5]: equal"


def test_an_ops_figures_are_those_of_the_json(page):
    x = torch.linspace(1, 2, 1000)
    fault = planted("tanh", lambda out: out[4:].mul_(1.0123))
    report = opdiff.compare(trace_of(x.tanh), trace_of(x.tanh, fault=fault))
    (difference,) = report.to_dict()["differences"]
    figures = difference | difference["metrics"]
    page.open(report)
    shown = dict(zip(page.texts("#detail dt"), page.texts("#detail dd"), strict=True))
    assert (figures["share_off"], shown["Elements off"]) == (0.996, "99.6%")
    for title, name in {
        "Own error": "own_error",
        "Budget": "budget",
        "Difference": "relative_l2",
        "Largest absolute error": "max_abs_error",
        "Largest relative error": "max_rel_error",
        "Largest error in ULPs": "max_ulps",
    }.items():
        assert float(shown[title]) == float(f"{figures[name]:.2g}"), title


def test_a_link_a_reload_and_back_show_the_same_view(page, wrong):
    def view():
        controls = ("#search", "#only", "#step", "#phase")
        values = [page.find(each).get_attribute("value") for each in controls]
        return values, page.text("#scope"), page.text("#count"), page.text("#detail")

    def go(step, wanted):
        step()
        wait_for(page.browser, f"document.getElementById('count').value == {wanted[2]!r}")
        assert view() == wanted

    page.open(wrong[1])
    views = [view()]
    page.find("#search").send_keys("mm é")
    page.press(Keys.BACKSPACE * 2)
    wait_for(page.browser, "location.hash.endsWith('search=mm')")
    views.append(view())
    page.find("#phase").send_keys("b")
    page.find("#step").send_keys("1")
    page.find("#tree").send_keys(Keys.LEFT, Keys.ENTER)
    page.find("#table [role=rowgroup] .row").click()
    last, link = view(), page.browser.current_url
    assert "1.up · step 1 · backward" in last[3] and last[1].startswith("In 1 ")
    page.browser.refresh()
    wait_until_ready(page.browser)
    assert view() == last and page.is_on_screen("#plot")
    go(lambda: page.run("history.go(-4)"), views[1])
    go(page.browser.back, views[0])  # all that was typed is one entry
    go(page.browser.forward, views[1])
    for address, wanted in ((link, last), (link.split("#")[0] + "#op=x&only=?&rank=9", views[0])):
        page.browser.get("data:,")
        page.browser.get(address)
        wait_until_ready(page.browser)
        assert view() == wanted


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(12))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def deep_run(dtype=torch.float32, fault=None):
    torch.manual_seed(0)
    net, x = Deep().to(dtype), torch.randn(4, 8).to(dtype)
    return trace_of(lambda: net(x).sum().backward(), fault=fault)


def test_filters_mean_just_what_they_say_and_findings_include_repeats(page):
    def listed(query):
        page.find("#search").clear()
        page.find("#search").send_keys(query)
        return page.rows()

    report = opdiff.compare(deep_run(), deep_run(fault=planted("gelu", scaled(0.01))))
    page.open(report)
    for query in ("blocks.1 gelu", "module:blocks.1 gelu", "1.act"):
        assert [row[4:7] for row in listed(query)] == [
            ["blocks.1.act", "0", "forward"],
            ["blocks.1.act", "0", "backward"],
        ]
    for phase, others in (("forward", "backward"), ("backward", "forward")):
        rows = listed(f"sum() {phase}")  # that line has the word `backward` in it
        assert rows and not any(others in row for row in rows)
    assert listed("step:1") == listed("module:1") == []
    listed("e")
    page.find("#only").send_keys("Findings")
    assert report.culprit.count == 12
    assert [(row[4], row[-1]) for row in page.rows()] == [
        (f"blocks.{at}.act", "kernel again" if at else "kernel") for at in range(12)
    ]
    page.find("#table .guilty:last-child").click()
    assert page.text("#detail > p .link") == "Read the culprit's finding"


def test_a_match_shows_where_its_drift_comes_from(page):
    class Rounding(Block):
        def forward(self, x):
            return super().forward(x if x.dtype == torch.float64 else x.half().float())

    def run(dtype):
        torch.manual_seed(0)
        net = nn.Sequential(Block(), Rounding(), Block()).to(dtype)
        x, optimizer = torch.randn(4, 8).to(dtype), torch.optim.SGD(net.parameters(), 0.01)
        return trace_of(lambda: [(net(x).sum().backward(), optimizer.step()) for _ in range(3)])

    report = opdiff.compare(run(torch.float64), run(torch.float32))
    page.open(report)
    assert report.verdict == "match" and "grows most in layer 1, by" in page.text("#layers")
    assert page.texts("#layers td code") == ["0", "1", "2"] and page.is_on_screen("#layers")
    points = "return [...document.querySelectorAll('.chart circle')].map(c => c.textContent)"
    assert page.run(points) == [
        f"{title}, step {drift['step']}: {number(drift[name])}"
        for name, title in (("output", "Outputs"), ("gradients", "Gradients"))
        for drift in report.to_dict()["drift"]
    ]
    assert len(page.run(points)) == 6 and page.is_on_screen(".chart")


def test_the_plot_of_compiled_code_shows_its_distance_from_eager(page):
    def program(compile):
        compile(nn.Sequential(Block(), Block()))(torch.randn(4, 8)).sum().backward()

    backend = scaling(torch.ops.aten.gelu.default, 1 + 2**-23)
    report = kept_unless_matching(None, False, lambda _: against_eager(program, backend))
    for trace in Path().glob("*.h5"):
        trace.unlink()
    page.open(report)
    assert report.verdict == "match" and "Compiled against eager" in page.text("#legend")
    assert page.run(HIGHEST_POINT, "compiled")[1] < 80  # above the lane of zeros
    assert re.search(r"compiled \d\.\de-[78]", page.text("#plot-readout"))
    assert page.texts("#layers td code") == ["0", "1"]


def test_a_click_on_a_point_opens_its_op_and_a_drag_zooms(page, wrong):
    page.open(wrong[1])
    plot = page.find("#plot")
    plot.send_keys(Keys.HOME)
    assert page.text("#detail h2") == "aten.addmm"
    page.run("arguments[0].scrollIntoView()", plot)
    x, y = map(int, page.run(HIGHEST_POINT, "own_error"))
    mouse = ActionChains(page.browser, duration=0)
    mouse.move_to_element_with_offset(plot, x, y).click().perform()
    assert f"Candidate, op {wrong[0].culprit.index}: aten.gelu" in page.text("#detail")
    assert page.text("#table [aria-selected=true] .status") == "kernel"
    assert "aten.gelu 1.act: own 0." in page.text("#plot-readout")
    assert not page.find("#unzoom").is_displayed()
    mouse.move_by_offset(-40, 0).click_and_hold().move_by_offset(200, 0).release().perform()
    assert page.find("#unzoom").is_displayed()
    assert page.run(HIGHEST_POINT, "own_error")[0] < -150


def test_search_and_the_table_work_by_keyboard(page, wrong):
    page.open(wrong[1])
    total = page.text("#count").removesuffix(" rows")
    page.press("/", "GELU forward step:1")
    assert page.text("#count") == f"3 of {total}"
    assert [row[1::2][:2] + row[4:5] for row in page.rows()] == [
        ["gelu", "gelu", f"{block}.act"] for block in range(3)
    ]
    page.press(Keys.ENTER, Keys.DOWN)
    assert "1.act · step 1 · forward · finding" in page.text("#detail")
    page.press(Keys.END)
    assert "2.act" in page.text("#detail")
    page.find("#detail .stack .link").send_keys(Keys.ENTER)  # to the op that wrote its input
    assert page.text("#detail h2") == "aten.addmm" and "2.up" in page.text("#detail")
    for query, count in (("self.up(x) forward", 6), (f"#{wrong[0].culprit.index}", 1), ("zz", 0)):
        page.find("#search").clear()
        page.find("#search").send_keys(query)
        assert (page.text("#count"), len(page.rows())) == (f"{count} of {total}", count)
    page.find("[data-locate]").send_keys(Keys.ENTER)
    assert page.text("#table [aria-selected=true] .status") == "kernel"
    page.press(Keys.END)
    assert page.text("#detail h2") == "aten.add_" and page.rows()[-1][1] == "add_"
    page.find("#table .head button").send_keys(Keys.ENTER)  # sorts by own error
    assert page.rows()[0][-1] == "kernel"


def test_the_tree_filters_by_keyboard(page, wrong):
    page.open(wrong[1])
    page.find("#tree").send_keys(Keys.LEFT, Keys.DOWN, Keys.ENTER)
    assert page.text("#scope").startswith("In 1.up")
    assert {row[4] for row in page.rows()} == {"1.up"}
    page.press(Keys.ENTER, Keys.LEFT, Keys.LEFT)
    assert page.text("#count").endswith(" rows")
    assert page.texts("#tree .name") == ["Sequential", "0", "1", "2", "(outside modules)"]


def test_it_follows_the_colour_scheme_and_fits_a_phone(page, wrong):
    def brightness():
        colour = page.run("return getComputedStyle(document.body).backgroundColor")
        return int(colour.removeprefix("rgb(").partition(",")[0])

    set_screen(page.browser, 380, 800, "dark")
    page.open(wrong[1])
    assert brightness() < 40 and page.run(HIGHEST_POINT, "own_error")
    assert (
        page.run("const all = document.documentElement; return all.scrollWidth - all.clientWidth")
        == 0
    )
    page.find("#theme").send_keys(Keys.ENTER)
    assert brightness() > 220 and page.run(HIGHEST_POINT, "own_error")


def test_markup_in_source_and_names_stays_text(page):
    page.open(hostile_report())
    assert MARKUP in page.text(".blamed") and MARKUP in page.text("#detail")
    assert "<script> {{ 7 * 7 }} $x$ é 模型 \\u202e" in page.text(".code")
    assert "<i>mödel&.py:7" in page.text(".source figcaption")
    assert page.texts("#tree .name")[2:4] == ["<b>gras é", "模型\u200c\\u202e\\x1b\\ud800"]
    page.press("/", "<b>gras e\u0301")
    assert [row[4] for row in page.rows()] == ["<b>gras é"]
    assert page.texts("img") == [] and page.browser.title.startswith("opdiff: diverged")


def test_the_policy_stops_a_script_that_is_not_the_pages_own(page, wrong):
    added = "<script>document.title = 'run'</script></body>"
    Path("edited.html").write_text(wrong[1].read_text("utf-8").replace("</body>", added), "utf-8")
    page.open(Path("edited.html"))
    assert page.browser.title != "run"
    assert "Content Security Policy" in page.browser.get_log("browser")[0]["message"]


def test_a_notebook_gets_text_and_a_sandboxed_page(page):
    shown = hostile_report()._repr_html_()
    host = Path("notebook.html")
    host.write_text(
        f'<!doctype html><meta charset="utf-8"><title>host</title>{shown}<p id="next">', "utf-8"
    )
    page.opened.add(host.resolve().as_uri())
    page.browser.get(host.resolve().as_uri())
    assert "DIVERGED" in page.text("body") and MARKUP in page.text("body")
    assert page.texts("script, style, img, link, [id]:not(#next)") == []
    assert page.run("return document.getElementById('next').parentNode.tagName") == "BODY"
    page.find("summary").click()
    assert page.run("return document.querySelector('iframe').contentDocument") is None
    page.browser.switch_to.frame(page.find("iframe"))
    try:
        wait_until_ready(page.browser)
        assert len(page.rows()) == 4 and MARKUP in page.text(".blamed")
    finally:
        page.browser.switch_to.default_content()
    assert page.browser.title == "host"


def test_a_match_and_an_inconclusive_report(page):
    def crash():
        torch.ones(2).exp()
        raise ValueError("out of luck")

    report = opdiff.compare(train(torch.float64), train())
    for trace in report.traces.values():
        trace.unlink()
    page.open(report)
    assert page.text("h1").startswith("MATCH") and "report_support.py" in page.text("#drift")
    assert page.text("#count") == f"{report.coverage.ops} rows" and page.rows()
    with pytest.raises(ValueError, match="luck"), opdiff.record("crashed.h5"):
        crash()
    page.open(opdiff.compare("crashed.h5", "crashed.h5"))
    assert page.text(".verdict") == "INCONCLUSIVE" and "out of luck" in page.text("#doubts")
    assert [row[-1] for row in page.rows()] == ["identical"] * 2


def test_one_trace_sketches_and_a_tolerance(page, wrong):
    page.open(opdiff.check(wrong[0].traces["candidate"]))
    assert page.texts("[role=columnheader]") == "# Op Module Step Phase Own Budget Status".split()  # noqa: SIM905
    assert "off by 0.25" in page.text(".heat") and page.run(HIGHEST_POINT, "own_error")
    page.open(opdiff.compare(*wrong[0].traces.values(), rtol=1e-3, atol=1e-3))
    assert "the candidate against the reference" in page.text("#finding-0 .evidence")
    assert page.text("#legend").split() == ["■", "Difference"]
    x = torch.randn(40, 40)
    for name, fault in (("a.h5", torch.no_grad()), ("b.h5", planted("tanh", scaled(0.1)))):
        with fault, opdiff.record(name, level="sketch"):
            x.exp().tanh().sin()
    page.open(opdiff.compare("a.h5", "b.h5"))
    assert "zoom=" in page.text("#advice .command")
    assert "No heat map: sketches hold no elements" in page.text("#finding-0")
    assert "aten.tanh: estimate 0." in page.text("#plot-readout")


def test_other_findings_unpaired_ops_and_environments(page):
    def program(is_candidate):
        x = torch.linspace(1, 2, 12).reshape(3, 4)
        x.clamp(max=1.5 if is_candidate else 1.7)
        return (x.flip(0) if is_candidate else x).exp()

    reference = trace_of(program, False)
    torch.use_deterministic_algorithms(True)
    try:
        candidate = trace_of(program, True)
    finally:
        torch.use_deterministic_algorithms(False)
    page.open(opdiff.compare(reference, candidate))
    assert page.text("#others h2") == "1 other finding"
    assert "determinis" in page.text("#environment > table .differs")
    page.find("#only").send_keys("Unpaired")
    (row,) = page.rows()
    assert "flip" in row and row[-1] == "structure"
    page.find("#table .guilty").click()
    page.find("#detail .link").click()
    assert "The candidate runs aten.flip" in page.text("#finding-1")


@pytest.mark.slow
def test_a_compiled_finding_is_held_to_eager(page):
    def program(compile):
        compile(Block())(torch.randn(4, 8)).square().sum().backward()

    page.open(against_eager(program, scaling(torch.ops.aten.gelu_backward.default, 1.01)))
    assert page.text("#finding-0 h2").startswith("aten.gelu_backward in act compiler")
    assert "compiled against eager" in page.text(".evidence") and "Worst, [" in page.text(".heat")
    assert "Stack of its forward op" in page.text("#finding-0")
    assert page.text("#table .guilty").split("\n")[-2:] == ["9.9e-3", "compiler"]
    assert [row[-1] for row in page.rows() if "gelu" in row] == ["twin: identical"]


@pytest.mark.slow
def test_imported_dumps(page, cli):
    names = "tensor-L1", "tensor-L1-noise-tanh", "statistics-mix", "statistics-mix-noise-tanh"
    with tarfile.open(ROOT / "tests/importing/dumps.tar.xz") as tar:
        tar.extractall(members=[m for m in tar if m.name.split("/")[0] in names], filter="data")
    for name in names:
        assert cli("import", name, "-o", f"{name}.h5").returncode == 0
    page.open(opdiff.compare(*(f"{name}.h5" for name in names[:2])))
    assert "self.act(" in page.text(".blamed") and "Worst, [" in page.text("#finding-0 .heat")
    page.open(opdiff.compare(*(f"{name}.h5" for name in names[2:])))
    assert "No heat map: the traces do not hold this op's elements" in page.text("#finding-0")
    assert "tanh" in page.text("#table .guilty")


def test_a_trace_without_ops_to_list(page):
    x = torch.ones(2, 2)
    page.open(opdiff.check(trace_of(x.t)))
    assert page.text("#waiting") == "There are no ops to list."
    assert "No computing op" in page.text("#doubts")


RANKS = """\
import torch, torch.distributed as dist
from faults import planted, scaled
import opdiff

dist.init_process_group("gloo")
for name in ("reference", "candidate"):
    torch.manual_seed(dist.get_rank())
    x, is_wrong = torch.randn(4, 4), (name, dist.get_rank()) == ("candidate", 1)
    with planted("tanh", scaled(0.01 * is_wrong)), opdiff.record(name):
        dist.all_reduce(y := x.tanh())
        y.exp()
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_ranks_open_at_the_culprits_and_can_be_changed(page):
    Path("job.py").write_text(RANKS)
    shutil.copy(ROOT / "tools/faults.py", ".")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
    subprocess.run([*launcher, "--standalone", "--nproc-per-node=2", "job.py"], check=True)
    report = opdiff.compare("reference", "candidate")
    page.open(report)
    assert "on rank 1" in page.text("h1") and "Worst, [" in page.text(".heat")
    assert page.text("#ranks .differs").split()[:3] == ["1", "aten.tanh", "(kernel)"]
    assert page.rows()[0][-1] == "kernel"
    page.find("#rank").send_keys("0")
    wait_for(page.browser, "!document.querySelector('#table .guilty')")
    assert [page.rows()[at][-1] for at in (0, -1)] == ["identical", "differs"]
    page.find("[data-locate]").click()
    wait_for(page.browser, "document.querySelector('#table .guilty')")
    page.browser.back()
    wait_for(page.browser, "!document.querySelector('#table .guilty')")
    page.browser.refresh()
    wait_until_ready(page.browser)
    assert page.text("#rank :checked") == "0" and page.rows()[0][-1] == "identical"
    rows = csv_rows(report)
    assert {row["rank"] for row in rows} == {"0", "1"}
    assert [row["rank"] for row in rows if row["cause"]] == ["1"]
