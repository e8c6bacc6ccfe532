"""Headless Chromium, for the picture and the tests of the report's page."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Browser, sync_playwright

from retain_grpo.util.errors import RetainError

_NAMES = ("chromium", "chromium-browser", "google-chrome")
_NO_NETWORK = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND",
)


@contextmanager
def chromium() -> Iterator[Browser]:
    """The one on PATH. Playwright downloads no browser."""
    program = next(filter(None, map(shutil.which, _NAMES)), None)
    if program is None:
        raise RetainError(f"This needs one of {', '.join(_NAMES)} on PATH. On Debian: apt-get install chromium.")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=[*_NO_NETWORK, "--disable-gpu"])
        try:
            yield browser
        finally:
            browser.close()
