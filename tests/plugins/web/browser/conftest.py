import contextlib
import shutil
import subprocess
import sys

import pytest

from tests import forks
from tests.model_server import ModelServer

PROGRAMS = ("chromium-headless-shell", "chromium", "chromium-browser")
"""The first is the same engine with no window around each page, and takes a third of the time."""


@pytest.fixture(scope="package")
def browser():
    """Not for the whole session: while Playwright is open, this thread has an asyncio loop running."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := next(filter(None, map(shutil.which, PROGRAMS)), None)):
        pytest.skip(f"needs one of these on the PATH: {', '.join(PROGRAMS)}")
    playwright.expect.set_options(timeout=60_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def model():
    with ModelServer([]) as server:
        yield server


@pytest.fixture
def open_ui(browser, model, tmp_path, home):
    """Run `snaffle web`, and return a page that has opened its URL. Any error in a page fails the test."""
    (home / "patch.yml").write_text("# Mine.\n- {id: local, disabled: true}\n")
    faults = []
    with contextlib.ExitStack() as stack:

        def start(*patches, with_model=True):
            command = [sys.executable, "-m", "snaffle", "web", "--port", "0", "--no-open"]
            command += [word for patch in patches for word in ("--patch", str(patch))]
            command += ["--model", "compatible/x", "--base-url", model.url] if with_model else []
            process = stack.enter_context(forks.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE))
            stack.callback(process.terminate)
            url = process.stdout.readline().decode().strip()
            context = stack.enter_context(browser.new_context(base_url=url.partition("/?")[0]))
            context.set_default_timeout(60_000)
            context.on("weberror", lambda error: faults.append(error.error))
            context.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
            page = context.new_page()
            page.sign_in_url, page.server = url, process
            with page.expect_response(lambda each: each.url.endswith("/pair") and each.status == 204):
                page.goto(url)
            return page

        yield start
    assert faults == []
