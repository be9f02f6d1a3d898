"""Drives the Chromium on PATH, for the page's tests, its benchmark and its screenshot."""

import os
import shutil
from pathlib import Path

from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

_QUIET = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage --disable-smooth-scrolling"
)


class NoChromium(Exception):
    pass


def start_chromium():
    names = ("chromium", "chromium-browser", "google-chrome")
    binary, driver = (
        next(filter(None, map(shutil.which, names)), None),
        shutil.which("chromedriver"),
    )
    if not (binary and driver):
        raise NoChromium("needs chromium and chromedriver on PATH (Debian: chromium-driver)")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # Chromium's sandbox refuses root
    for flag in _QUIET.split() + ["--no-sandbox"] * is_root:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


def wait_for(browser, expression):
    waiting = WebDriverWait(browser, 60, poll_frequency=0.02)
    return waiting.until(lambda _: browser.execute_script(f"return {expression}"))


def set_screen(browser, width=1400, height=900, scheme="light"):
    size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    features = [{"name": "prefers-color-scheme", "value": scheme}]
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})


def open_report(browser, path):
    browser.get(Path(path).resolve().as_uri())
    wait_until_ready(browser)


def wait_until_ready(browser):
    wait_for(browser, "document.body?.classList.contains('ready')")
    browser.execute_async_script("requestAnimationFrame(() => setTimeout(arguments[0]))")
