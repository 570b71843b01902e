"""What the agent drivers share. Run one as `python -m benchmarks.agents.PEER WORKLOAD URL`."""

import json
import os
import sys
import time
from collections.abc import Awaitable, Callable

from benchmarks.workloads import (
    COLD_START,
    DURABLE,
    SCRIPTS,
    TOOL_RESULT,
    TOOL_SUMMARY,
    TOOLS,
    WARM_UP,
    prompt,
)

OnText = Callable[[str], None]
Turn = Callable[[str, OnText], Awaitable[str]]
"""Runs a prompt in a new session, passes on the text as it streams, and returns the answer."""
Job = Callable[[], Awaitable[None]]

calls: list[tuple[int, str, int]] = []


def make_tool(table: int, result: str = TOOL_RESULT) -> Callable[..., Awaitable[str]]:
    async def lookup(key: str, limit: int = 10) -> str:
        calls.append((table, key, limit))
        return result

    lookup.__name__ = lookup.__qualname__ = f"lookup_{table}"
    lookup.__doc__ = f"""{TOOL_SUMMARY}

    Args:
        key: The key of the record.
        limit: The most fields to return.
    """
    return lookup


FUNCTIONS = [make_tool(table) for table in range(TOOLS)]


def base_url() -> str:
    return sys.argv[2]


def log_file() -> str | None:
    """Return the SQLite file that a peer is to keep its sessions in, if the workload asks for that."""
    return os.path.expanduser("~/sessions.db") if sys.argv[1] == DURABLE else None


async def on_asyncio(job: Job, count: int) -> None:
    import asyncio  # here, so that a peer's cold start pays only for its own event loop

    await asyncio.gather(*(job() for _ in range(count)))


async def on_trio(job: Job, count: int) -> None:
    import trio

    async with trio.open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(job)


async def measure(turn: Turn, together: Callable[[Job, int], Awaitable[None]] = on_asyncio) -> None:
    """Run the workload that the command line names, check the work and print its cost as JSON."""

    async def play(name: str) -> dict[str, float]:
        script = SCRIPTS[name]
        answers: list[tuple[str, list[str]]] = []

        async def session() -> None:
            streamed: list[str] = []
            answers.append((await turn(prompt(name), streamed.append), streamed))

        calls.clear()
        cpu, wall = time.process_time(), time.perf_counter()
        for _ in range(script.turns):
            await together(session, script.sessions)
        cost = {"cpu": time.process_time() - cpu, "wall": time.perf_counter() - wall}

        turns = script.turns * script.sessions
        if sorted(calls) != sorted([(step % TOOLS, f"k{step}", 5) for step in range(script.calls)] * turns):
            sys.exit(f"{name}: the {len(calls)} tool calls are not the script's {script.calls * turns}.")
        expected = "".join(script.pieces())
        if [(answer, "".join(streamed)) for answer, streamed in answers] != [(expected, expected)] * turns:
            sys.exit(f"{name}: the answer or the streamed text is not the script's.")
        return cost

    if sys.argv[1] == COLD_START:
        print(await turn(prompt(COLD_START), lambda text: None))
    else:
        await play(WARM_UP)
        print(json.dumps(await play(sys.argv[1])))
