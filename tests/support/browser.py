"""Headless Chromium, on pages that are files."""

import contextlib
import os
from unittest import mock

from support import needs

_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ^NOTFOUND",
    "--remote-debugging-pipe",  # so it opens no port
    "--disable-dev-shm-usage",  # other tests look there for what a job has left
)
# The usual first page goes on loading and logging while a test runs.
_BLANK_START = {"session": {"restore_on_startup": 4, "startup_urls": ["about:blank"]}}


class Browser:
    def __init__(self, driver):
        self.driver = driver

    def open(self, path, width=1100, scheme="light"):
        screen = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        self.driver.get(path.as_uri())

    def value(self, expression):
        return self.driver.execute_script(f"return {expression}")

    def each(self, selector, expression="e.textContent"):
        """Of every element `e` that matches."""
        script = f"return [...document.querySelectorAll(arguments[0])].map(e => {expression})"
        return self.driver.execute_script(script, selector)

    def boxes(self, selector):
        return self.each(selector, "e.getBoundingClientRect().toJSON()")

    def complaints(self):
        return [entry["message"] for entry in self.driver.get_log("browser")]


@contextlib.contextmanager
def chromium(profile):
    needs.slow_tier("needs a browser")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = needs.program("chromium")
    for flag in (*_FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)):
        options.add_argument(flag)
    options.add_experimental_option("prefs", _BLANK_START)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    # Given the driver's path, Selenium downloads nothing.
    service = webdriver.ChromeService(needs.program("chromedriver"))
    with mock.patch.dict(os.environ, no_proxy="*"), webdriver.Chrome(options, service) as driver:
        yield Browser(driver)
