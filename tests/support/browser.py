"""Headless Chromium, and a page as a person sees it."""

import os
import shutil
from contextlib import contextmanager
from unittest.mock import patch

from selenium import webdriver
from selenium.common.exceptions import (
    ElementClickInterceptedException,
    StaleElementReferenceException,
)

from support.waiting import eventually_sync

_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--hide-scrollbars",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


def _program(*names):
    found = next(filter(None, map(shutil.which, names)), None)
    assert found, f"{names[0]} is not on PATH: run `sh tools/install_heavy.sh`"
    return found


@contextmanager
def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = _program("chromium", "chromium-browser", "google-chrome")
    for flag in _FLAGS:
        options.add_argument(flag)
    if os.geteuid() == 0:  # as root, Chromium does not start with its sandbox
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    # With both programs named, Selenium downloads nothing.
    with patch.dict(os.environ, no_proxy="localhost,127.0.0.1"):
        driver = webdriver.Chrome(options, webdriver.ChromeService(_program("chromedriver")))
    with driver:
        yield driver


class Page:
    def __init__(self, driver):
        self.driver = driver
        self.run = driver.execute_script

    def resize(self, width, height, scale=1):
        size = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)

    def prefer(self, scheme):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def all(self, selector, what="textContent"):
        script = "return [...document.querySelectorAll(arguments[0])].map((e) => e[arguments[1]])"
        return self.run(script, selector, what)

    def until(self, look, fits):
        """Wait until what `look` sees `fits`, and say what it last saw if that never happens."""
        seen = None

        def settled():
            nonlocal seen
            return fits(seen := look())

        try:
            eventually_sync(settled, interval=0.05)
        except AssertionError:
            raise AssertionError(f"the page still shows {seen!r}") from None
        return seen

    def shows(self, selector, text="", what="textContent"):
        self.until(lambda: self.all(selector, what), lambda seen: any(text in s for s in seen))

    def lists(self, selector, expected, what="textContent"):
        self.until(lambda: self.all(selector, what), lambda seen: seen == expected)

    def find(self, selector, text=""):
        script = """return [...document.querySelectorAll(arguments[0])].find((e) =>
            !e.disabled && (e.textContent + e.ariaLabel).includes(arguments[1]))"""
        return self.until(lambda: self.run(script, selector, text), bool)

    def click(self, selector, text=""):
        def clicked():
            try:
                element = self.find(selector, text)
                self.run("arguments[0].scrollIntoView({block: 'center'})", element)
                element.click()
            except (StaleElementReferenceException, ElementClickInterceptedException):
                return False
            return True

        eventually_sync(clicked)

    def press(self, *keys):
        webdriver.ActionChains(self.driver).send_keys(*keys).perform()
