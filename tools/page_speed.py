"""Times the report page of a long run: writing it, opening it in Chromium, and searching it.

A small network trains in float64 and in float32, so nearly every row has figures to plot.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
from browser import open_report, set_screen, start_chromium
from faults import planted, scaled
from torch import nn

import opdiff

BLOCKS = 24
ROWS_PER_STEP = 8 * BLOCKS + 6
OPENINGS = 5
# Milliseconds until the frame that follows what the script did.
TIMED = """
const start = performance.now(), done = arguments[0];
%s;
requestAnimationFrame(() => setTimeout(() => done(performance.now() - start)));
"""
ACTIONS = {
    "Search": "search.value = 'tanh 17'; search.dispatchEvent(new Event('input'))",
    "Clear the search": "search.value = ''; search.dispatchEvent(new Event('input'))",
    "Sort by error": "document.querySelector('.head button').click()",
    "Open the last row": "table.dispatchEvent(new KeyboardEvent('keydown', {key: 'End'}))",
}


def record(path, dtype, steps):
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(BLOCKS))
    net, x = nn.Sequential(*blocks).to(dtype), torch.randn(4, 8).to(dtype)
    optimizer = torch.optim.SGD(net.parameters(), 1e-3)
    with opdiff.record(path):
        for _ in range(steps):
            net(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()


def measure(rows):
    if not Path("candidate.h5").exists():
        steps = -(-rows // ROWS_PER_STEP)
        record("reference.h5", torch.float64, steps)
        with planted("tanh", scaled(0.01), call=BLOCKS * (steps // 2)):
            record("candidate.h5", torch.float32, steps)
    report = opdiff.compare("reference.h5", "candidate.h5")
    print(f"{report.coverage.ops:,} aligned ops, {report.verdict}")
    for path, write in (("report.html", report.write_html), ("ops.csv", report.write_csv)):
        start = time.process_time()
        write(path)
        seconds, size = time.process_time() - start, Path(path).stat().st_size / 1e6
        print(f"Write {path}: {seconds:.1f} s of CPU, {size:.1f} MB", flush=True)


def cpu_seconds(browser):
    metrics = browser.execute_cdp_cmd("Performance.getMetrics", {})["metrics"]
    return next(each["value"] for each in metrics if each["name"] == "ProcessTime")


def browse(path):
    with start_chromium() as browser:
        set_screen(browser)
        open_report(browser, path)  # the browser's own start is not the page's doing
        browser.execute_cdp_cmd("Performance.enable", {})
        openings, costs = [], []
        for _ in range(OPENINGS):
            browser.get("about:blank")
            before = cpu_seconds(browser)
            open_report(browser, path)
            openings.append(browser.execute_script("return performance.now()") / 1e3)
            costs.append(cpu_seconds(browser) - before)
        middle, slowest = statistics.median(openings), max(openings)
        print(f"Open, until all is drawn: median {middle:.2f} s, slowest {slowest:.2f} s")
        print(f"  CPU time of the page's process: median {statistics.median(costs):.2f} s")
        for name, script in ACTIONS.items():
            before, waited = cpu_seconds(browser), browser.execute_async_script(TIMED % script)
            print(f"{name}: {waited / 1e3:.2f} s, {cpu_seconds(browser) - before:.2f} s of CPU")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", type=int, default=100_000, help="how many aligned ops, at least")
    parser.add_argument("--keep", type=Path, help="work in this folder, and reuse what is in it")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(options.keep or folder)
        if not Path("report.html").exists():
            measure(options.ops)
        browse("report.html")


if __name__ == "__main__":
    main()
