"""Remakes docs/images/report.png: the top of the page for the model of `opdiff demo`."""

import os
import tempfile
from pathlib import Path

from browser import open_report, set_screen, start_chromium, wait_until_ready

import opdiff
from opdiff._demo.model import build

IMAGE = Path(__file__).resolve().parent.parent / "docs/images/report.png"
WIDTH = 1180


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        opdiff.run(build, "cpu", "cpu+fp16", keep="traces").write_html("report.html")
        with start_chromium() as browser:
            browser.execute_cdp_cmd("Emulation.setScrollbarsHidden", {"hidden": True})
            set_screen(browser, WIDTH)
            open_report(browser, "report.html")
            plot = browser.find_element("id", "plot-card").rect
            set_screen(browser, WIDTH, int(plot["y"] + plot["height"]) + 12)
            wait_until_ready(browser)
            IMAGE.write_bytes(browser.get_screenshot_as_png())
    print(f"{IMAGE}: {IMAGE.stat().st_size / 1e3:.0f} kB")


if __name__ == "__main__":
    main()
