"""A headless Chromium that can reach no host but 127.0.0.1."""

import base64
from contextlib import contextmanager
from pathlib import Path

import pytest
from selenium import webdriver

BROWSER, DRIVER = Path("/usr/bin/chromium"), Path("/usr/bin/chromedriver")

_ARGUMENTS = (
    "--headless=new",
    "--no-sandbox",  # CI runs as root, where the sandbox refuses to start
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--hide-scrollbars",
)


@contextmanager
def chromium(width=1280, height=900):
    """Yield a selenium driver, or skip the test if Chromium is not installed.

    The driver's `get_log` gives the console ("browser") and the network's events ("performance").
    """
    if not (BROWSER.exists() and DRIVER.exists()):
        pytest.skip(f"there is no {BROWSER} with {DRIVER}; install chromium and chromium-driver")
    options = webdriver.ChromeOptions()
    options.binary_location = str(BROWSER)
    for argument in (*_ARGUMENTS, f"--window-size={width},{height}"):
        options.add_argument(argument)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    # Given a driver's path, selenium downloads nothing.
    with webdriver.Chrome(options, webdriver.ChromeService(str(DRIVER))) as driver:
        yield driver


def screenshot(driver, path):
    """Save the whole page as a PNG, however long it is."""
    size = driver.execute_cdp_cmd("Page.getLayoutMetrics", {})["cssContentSize"]
    options = {"captureBeyondViewport": True, "clip": {**size, "scale": 1}}
    Path(path).write_bytes(
        base64.b64decode(driver.execute_cdp_cmd("Page.captureScreenshot", options)["data"])
    )
