"""How soon `snaffle web` is ready, its memory, and how a long session shows in Chromium.

python -m benchmarks.web [EVENTS]
"""

import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import psutil
import trio
from playwright.sync_api import Page, sync_playwright

from snaffle import open_harness
from snaffle.services.llm import Request
from snaffle.services.log import ToolResult
from snaffle.testing import ScriptedModel, call

RUNS = 5
GREET = Path(__file__).parents[1] / "examples/greet/patch.yml"
ANSWER = "That is **done**.\n\n- one\n- two\n\n```python\ndef greet(name):\n    return f'Hello, {name}!'\n```"

SCROLL = """async ([selector, pixels]) => {
  const [scroller, frames] = [document.querySelector(selector), []];
  for (let last = await new Promise(requestAnimationFrame); frames.length < 300; ) {
    scroller.scrollTop += pixels;
    const now = await new Promise(requestAnimationFrame);
    frames.push(now - last);
    last = now;
  }
  return frames;
}"""


async def record(home: str, events: int) -> str:
    def reply(request: Request) -> object:
        return ANSWER if isinstance(request.messages[-1], ToolResult) else call("greet", name="Ada")

    model = ScriptedModel(reply)
    async with open_harness(
        profile="minimal", patches=[GREET], plugins=[model], model=model.name, home=home
    ) as harness:
        agent = await harness.agent()
        while len(agent.session.events) < events:
            await agent.run("Greet Ada.")
            model.requests.clear()
        return agent.id


@contextlib.contextmanager
def serving(home: str) -> Iterator[tuple[str, psutil.Process]]:
    command = [sys.executable, "-m", "snaffle", "web", "--port", "0", "--no-open", "--patch", str(GREET)]
    command += ["--model", "compatible/x", "--base-url", "http://127.0.0.1:1"]  # It is never asked.
    environment = os.environ | {"SNAFFLE_HOME": home}
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as server:
        try:
            assert server.stdout
            yield server.stdout.readline().strip(), psutil.Process(server.pid)
        finally:
            server.terminate()


def start_up(home: str) -> tuple[float, float, float]:
    """Return the seconds and CPU seconds until the first page has been served, and the memory then."""
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor()
    )
    started = time.perf_counter()
    with serving(home) as (url, process), opener.open(url) as page:
        assert b'id="composer"' in page.read()
        return time.perf_counter() - started, sum(process.cpu_times()[:2]), process.memory_info().rss / 1e6


def shown(page: Page, url: str, selector: str) -> float:
    page.goto("about:blank")
    page.wait_for_timeout(500)  # The server lets go of the log, so each run reads it anew.
    page.goto(url, wait_until="commit")
    return float(
        page.wait_for_function(f"document.querySelector('{selector}') && performance.now()").json_value()
    )


def main(events: int) -> None:
    with tempfile.TemporaryDirectory() as home, sync_playwright() as driver:
        wall, cpu, memory = map(statistics.median, zip(*(start_up(home) for _ in range(RUNS)), strict=True))
        print(f"first page served after {wall:.2f} s ({cpu:.2f} s of CPU), in {memory:.0f} MB")
        session = trio.run(record, home, events)
        with serving(home) as (url, process):
            page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.goto(url)
            chat = f"{url.partition('/?')[0]}/sessions/{session}"
            for name, address, selector, scroller, pixels in [
                ("chat", chat, "[data-ready] .reply", "#scroller", -60),
                ("trajectory", f"{chat}/trajectory", "[data-ready] .row", "#rows-scroller", 60),
            ]:
                times = [shown(page, address, selector) for _ in range(RUNS)]
                frames = sorted(page.evaluate(SCROLL, [scroller, pixels]))
                print(
                    f"{name}, {events:,} events: shown in {statistics.median(times):.0f} ms"
                    f" (first {times[0]:.0f});"
                    f" scrolling, median frame {frames[150]:.0f} ms, 95th percentile {frames[285]:.0f} ms"
                )
            print(f"with that session on screen: {process.memory_info().rss / 1e6:.0f} MB")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10_000)
