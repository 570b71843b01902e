"""Whether a busy harness stays level and fair: `python -m benchmarks.soak [level [MINUTES] | fair]`."""

import collections
import contextlib
import gc
import itertools
import random
import statistics
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable

import psutil
import trio

from benchmarks.agents import calls, make_tool
from benchmarks.peers import CACHE
from benchmarks.report import figure, table
from benchmarks.runs import open_server
from benchmarks.workloads import MAX_STEPS, SCRIPTS, TOOL_RESULT, TOOLS, prompt
from snaffle import Harness, NotReady, Tools, Unloaded, open_harness, tool
from snaffle.services.llm import ModelError, NoModel, TextDelta

MINUTES, SAMPLES = 10, 5
SESSIONS, PAUSE, RELOAD_EVERY = 20, 1.0, 0.2
NEIGHBOURS = {
    "Nothing": None,
    "Answers of 20,000 chunks at once": "burst",
    "Turns of 200 steps": "steps-200",
    "Calls with 1 MB of arguments": "arguments-large",
    "Results of 50 MB": "result-small",
}


@contextlib.asynccontextmanager
async def open_busy(url: str, result: str = TOOL_RESULT) -> AsyncIterator[Harness]:
    def lookups(tools: Tools) -> None:
        for index in range(TOOLS):
            tools.register(tool(make_tool(index, result)))

    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as home:
        async with open_harness(plugins=[lookups], model="compatible/x", base_url=url, home=home) as harness:
            yield harness


async def turn(harness: Harness, script: str, on_event: Callable[[object], None] | None = None) -> None:
    """Open a session, run a turn in it, and close it."""
    async with contextlib.aclosing(await harness.agent(max_steps=MAX_STEPS)) as agent:
        reply = await agent.run(prompt(script), on_event=on_event)
    calls.clear()
    if not reply.text.endswith("done."):
        sys.exit(f"A turn of {script} ended with {reply}.")


async def level(url: str, minutes: float) -> str:
    """Keep sessions coming and going while every plugin in turn is reloaded, the spine's too."""
    counts, process, rows = collections.Counter[str](), psutil.Process(), []

    async def converse() -> None:
        while True:
            await trio.sleep(random.uniform(0, 2 * PAUSE))
            try:
                await turn(harness, "soak")
                counts["done"] += 1
            except (Unloaded, NotReady, NoModel):
                counts["cut"] += 1
            except ModelError as error:
                if f"offer {TOOLS} tools" not in str(
                    error
                ):  # The step came while the tools' plugin was away.
                    raise
                counts["cut"] += 1

    async def reload() -> None:
        for plugin in itertools.cycle(
            [p for p in harness.kernel.plugins() if p.parent and not p.parent.parent]
        ):
            await trio.sleep(RELOAD_EVERY)
            await plugin.reload()
            counts["reloads"] += 1

    async with open_busy(url) as harness:
        for sample in range(1, SAMPLES + 1):
            with trio.move_on_after(minutes * 60 / SAMPLES):
                async with trio.open_nursery() as nursery:
                    for job in [reload, *[converse] * SESSIONS]:
                        nursery.start_soon(job)
            await harness.kernel.settle()
            gc.collect()
            held = (
                process.memory_info().rss // 10**6,
                len(gc.get_objects()),
                trio.lowlevel.current_statistics().tasks_living,
                process.num_threads(),
                process.num_fds(),
            )
            done = (counts["done"], counts["cut"], counts["reloads"])
            rows.append([f"{minutes * sample / SAMPLES:g}", *(f"{count:,}" for count in (*done, *held))])
        if harness.kernel.errors:
            sys.exit(f"A plugin failed: {harness.kernel.errors[0]}")
    columns = "Minute|Turns done|Cut by a reload|Reloads|MB|Objects|Tasks|Threads|Descriptors"
    return table(columns.split("|"), rows)


async def delays(url: str, neighbour: str | None) -> list[float]:
    """Return the seconds from the server's sending each chunk to its `on_event`, beside one heavy session."""
    found = []

    def note(event: object) -> None:
        if isinstance(event, TextDelta) and event.text != "done.":
            found.append(time.monotonic() - float(event.text[:20]))

    async def work_hard(script: str) -> None:
        while True:
            await turn(harness, script)

    filler = "A line of a file that the tool has read.\n"
    result = TOOL_RESULT + filler * (SCRIPTS[neighbour].result // len(filler) if neighbour else 0)
    async with open_busy(url, result) as harness, trio.open_nursery() as nursery:
        if neighbour:
            await turn(harness, neighbour)  # The server builds each reply the first time.
            nursery.start_soon(work_hard, neighbour)
        await turn(harness, "stamped", note)
        nursery.cancel_scope.cancel()
    return found


async def fair(url: str) -> str:
    rows = []
    for title, neighbour in NEIGHBOURS.items():
        found = await delays(url, neighbour)
        points = statistics.quantiles(found, n=100, method="inclusive")
        rows.append([title, *(figure(delay * 1000) for delay in (points[49], points[98], max(found)))])
    return table(["Delay to a chunk, beside", "Median, ms", "99th percentile, ms", "Longest, ms"], rows)


def main(part: str | None = None, minutes: str | float = MINUTES) -> None:
    if part not in (None, "level", "fair"):
        sys.exit(__doc__)
    with open_server() as url:
        if part != "fair":
            print(trio.run(level, url, float(minutes)), flush=True)
        if part != "level":
            print(trio.run(fair, url))


if __name__ == "__main__":
    main(*sys.argv[1:])
