"""`snaffle web`: start-up, long sessions in Chromium, and turns over HTTP. `python -m benchmarks.web [PART]`.

The parts are `browser` and `turns`. The model is scripted, so the times are the harness's own.
"""

import contextlib
import functools
import http.client
import json
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil
import trio
from playwright.sync_api import Page, sync_playwright

from snaffle import Tools, define_tool, open_harness
from snaffle.plugins import web
from snaffle.services.content import Text
from snaffle.services.llm import Completion, OnChunk, Request, TextDelta
from snaffle.services.log import ToolResult
from snaffle.services.web import Web
from snaffle.testing import ScriptedModel, call

RUNS, TURN_RUNS = 5, 3
EVENTS = SESSIONS = 10_000
STEPS = [{"id": "agent-loop", "config": {"max_steps": 10_000}}]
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
    """Return the median milliseconds from asking for a page until it has `selector`."""
    times = []
    for _ in range(RUNS):
        page.goto("about:blank")
        page.wait_for_timeout(500)  # The server lets go of the log, so each run reads it anew.
        page.goto(url, wait_until="commit")
        found = page.wait_for_function(f"() => document.querySelector('{selector}') && performance.now()")
        times.append(float(found.json_value()))
    return statistics.median(times)


def copy_session(home: str, id: str, count: int) -> None:
    log = Path(home, "sessions", f"{id}.jsonl").read_bytes()
    for other in map("{:016x}".format, range(count - 1)):
        Path(home, "sessions", f"{other}.jsonl").write_bytes(log.replace(id.encode(), other.encode()))


def in_browser() -> None:
    print("| In Chromium | Measured | Goal |\n|---|--:|---|")
    with tempfile.TemporaryDirectory() as home, sync_playwright() as driver:
        wall, cpu, memory = map(statistics.median, zip(*(start_up(home) for _ in range(RUNS)), strict=True))
        print(f"| From the command to its first page | {wall:.2f} s ({cpu:.2f} s of CPU) | under 1 s |")
        print(f"| Memory then | {memory:.0f} MB | under 80 MB |", flush=True)
        session = trio.run(record, home, EVENTS)
        with serving(home) as (url, _):
            browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
            page = browser.new_page()
            page.goto(url)
            origin = url.partition("/?")[0]
            for name, path, selector, scroller, pixels in [
                ("Chat", "", "[data-ready] .reply", "#scroller", -60),
                ("Trajectory", "/trajectory", "[data-ready] .row", "#rows-scroller", 60),
            ]:
                took = shown(page, f"{origin}/sessions/{session}{path}", selector)
                print(f"| {name} of {EVENTS:,} events, shown | {took:.0f} ms | under 1 s |")
                frames = sorted(page.evaluate(SCROLL, [scroller, pixels]))
                times = f"{frames[150]:.0f} ms, {frames[285]:.0f} ms"
                print(f"| A frame of scrolling it: median, 95th percentile | {times} | 17 ms |", flush=True)
            copy_session(home, trio.run(record, home, 2), SESSIONS)
            took = shown(page, origin, "[data-ready] #sessions a:nth-of-type(100)")
            print(f"| The first page, with {SESSIONS:,} sessions | {took:.0f} ms | under 1 s |\n", flush=True)


class Turn(NamedTuple):
    steps: int = 2
    result: int = 20
    tools: int = 1
    paragraphs: int = 1
    sessions: int = 1


TURNS = {
    "One call and a short answer": Turn(),
    "200 steps": Turn(steps=200),
    "2,000 steps": Turn(steps=2_000),
    "A 5 MB result": Turn(result=5_000_000),
    "A 50 MB result": Turn(result=50_000_000),
    "100 tools": Turn(tools=100),
    "1,000 tools": Turn(tools=1_000),
    "9 kB of Markdown, paced": Turn(paragraphs=100),
    "90 kB of Markdown, paced": Turn(paragraphs=1_000),
    "1,000 other sessions": Turn(sessions=1_000),
    "10,000 other sessions": Turn(sessions=SESSIONS),
}


class Model(ScriptedModel):
    """Keeps no requests, and gives a long answer a paragraph every 2 ms."""

    def __init__(self, turn: Turn) -> None:
        super().__init__()
        self._turn, self._step = turn, 0

    async def stream(self, request: Request, on_chunk: OnChunk) -> Completion:
        self._step += 1
        await trio.lowlevel.checkpoint()
        if self._step % self._turn.steps:
            return Completion((call("tool0", step=self._step),))  # The same call over and over is stopped.
        started = trio.current_time()
        for number in range(self._turn.paragraphs):
            await trio.sleep_until(started + number * 0.002)
            on_chunk(TextDelta(f"{ANSWER}\n\n"))
        return Completion((Text(f"{ANSWER}\n\n" * self._turn.paragraphs),))


def over_http(origin: str, token: str, watched: bool) -> tuple[float, int]:
    """In another process: return the seconds that a turn takes, and the bytes that its page is sent."""
    headers, received = {"authorization": f"Bearer {token}"}, 0
    api, feed = (http.client.HTTPConnection(origin.removeprefix("http://")) for _ in range(2))

    def ask(method: str, path: str, **body: object) -> bytes:
        api.request(method, path, json.dumps(body) if body else None, headers)
        return api.getresponse().read()

    def watch(stream: http.client.HTTPResponse) -> None:
        nonlocal received
        for line in stream:
            received += len(line)
            if b"prose reply" in line:
                return

    id = json.loads(ask("POST", "/api/sessions"))["id"]
    if watched:
        ask("GET", f"/sessions/{id}")
        feed.request("GET", f"/ui/live?view=chat&session={id}", headers=headers)
        stream = feed.getresponse()
        while b'"sessions"' not in stream.readline():
            pass
        (watcher := threading.Thread(target=watch, args=[stream])).start()
    started = time.perf_counter()
    reply = json.loads(ask("POST", f"/api/sessions/{id}/turns", text="Go.", wait=True))
    took = time.perf_counter() - started
    assert reply["reason"] == "completed", reply
    if watched:
        watcher.join()
    feed.close()
    return took, received


async def time_turn(home: str, turn: Turn, client: ProcessPoolExecutor) -> str:
    result = "Hello, Ada, and all\n" * (turn.result // 20)

    async def execute(arguments: object) -> str:
        return result

    def tools(registry: Tools) -> None:
        for name in map("tool{}".format, range(turn.tools)):
            registry.register(
                define_tool(name=name, description="Greet.", parameters={"type": "object"}, execute=execute)
            )

    model, server = Model(turn), functools.partial(web.apply, config=web.Config(0))
    async with open_harness(
        profile="minimal", plugins=[model, tools, server], model=model.name, home=home, overrides=STEPS
    ) as harness:
        service, direct = harness.kernel.get(Web), []
        for _ in range(TURN_RUNS):
            agent, started = await harness.agent(), time.perf_counter()
            assert (await agent.run("Go.")).steps == turn.steps
            direct.append(time.perf_counter() - started)
            await agent.aclose()

        def best(watched: bool) -> tuple[float, int]:
            asked = (client.submit(over_http, service.origin, service.token, watched) for _ in direct)
            return min(answer.result() for answer in asked)

        plain, _ = await trio.to_thread.run_sync(best, False)
        watched, sent = await trio.to_thread.run_sync(best, True)
    return " | ".join(
        [*(f"{took * 1000:,.1f} ms" for took in (min(direct), plain, watched)), f"{sent / 1000:,.0f} kB"]
    )


def turns() -> None:
    print("| A turn | trio API | HTTP API | With its chat open | Sent to that page |\n|---|--:|--:|--:|--:|")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client:
        for name, turn in TURNS.items():
            with tempfile.TemporaryDirectory() as home:
                copy_session(home, trio.run(record, home, 2), turn.sessions)
                print(f"| {name} | {trio.run(time_turn, home, turn, client)} |", flush=True)


if __name__ == "__main__":
    parts = {"browser": in_browser, "turns": turns}
    for part in sys.argv[1:] or parts:
        parts[part]()
