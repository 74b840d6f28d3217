"""Open pages of the Prefect UI.

For a picture: python -m tests.support.servers.prefect_ui FLOW_RUN_URL OUT.png [TAB]
"""

import sys
import time

from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from tests.support.servers.browser import chromium


def page_text(driver):
    return driver.find_element(By.TAG_NAME, "body").text


def open_page(driver, url, *words):
    """Open a page, wait until it has all these words, and return its text."""
    driver.get(url)
    WebDriverWait(driver, 90).until(lambda _: all(word in page_text(driver) for word in words))
    return page_text(driver)


def photograph(driver, url, file, tab="Artifacts"):
    """Save a picture of a flow run's page, with this tab open."""
    driver.set_window_size(1500, 1400)
    dark = [{"name": "prefers-color-scheme", "value": "dark"}]  # in light, the graph's labels are faint
    driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": dark})
    for _ in range(2):  # a first visit can leave the graph blank
        open_page(driver, f"{url}?tab={tab}", "Artifacts")
        time.sleep(12)  # the graph is a canvas, which does not say when it has been drawn
    driver.save_screenshot(str(file))


if __name__ == "__main__":
    with chromium() as browser:
        photograph(browser, *sys.argv[1:])
