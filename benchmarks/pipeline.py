"""A call through the default pipeline, beside a step of the floor: `python -m benchmarks.pipeline`.

A call is what the agent loop does for it: look the tool up, check, run, review, and make both events.
"""

import json
import os
import subprocess
import sys
import tempfile
import time

import trio

from benchmarks.agents import FUNCTIONS
from benchmarks.report import figure, table, verdict
from benchmarks.runs import ROOT, open_server
from benchmarks.workloads import AGENT, TOOL_RESULT
from snaffle import open_harness, open_kernel, tool
from snaffle.services.content import Text, ToolCall
from snaffle.testing import ScriptedModel

CALLS = 2000
RUNS = 7
GOAL = 0.1


async def one_call(registered: int, home: str) -> float:
    """Return the CPU seconds of a call, in the best run."""
    model = ScriptedModel()
    async with open_harness(profile="minimal", plugins=[model], model=model.name, home=home) as harness:
        tools, agent = harness.tools, await harness.agent()
        for index in range(registered):
            tools.register(tool(name=f"lookup_{index}")(FUNCTIONS[index % len(FUNCTIONS)]))
        wanted = [
            ToolCall("call", f"lookup_{n % registered}", '{"key":"k1","limit":5}') for n in range(CALLS)
        ]
        best = float("inf")
        for _ in range(RUNS):
            results, started = [], time.process_time()
            for each in wanted:
                for batch in tools.batches([each], agent):
                    batch[0].record()
                    await tools.run_all(batch)
                    results.append(batch[0].result().content)
            best = min(best, time.process_time() - started)
            if results != [(Text(TOOL_RESULT),)] * CALLS:
                sys.exit("A call did not return the tool's result.")
        return best / CALLS


async def bare_task() -> float:
    """Return the part of a call that is trio's: a task of its own, under a deadline and a cancel scope."""

    async def nothing() -> None:
        pass

    async with open_kernel() as kernel:
        times = []
        for _ in range(RUNS):
            started = time.process_time()
            for _ in range(CALLS):
                with trio.CancelScope(), trio.move_on_after(120):
                    await kernel.submit("nothing", nothing).result()
            times.append(time.process_time() - started)
        return min(times) / CALLS


def floor_step(url: str) -> float:
    command = [sys.executable, "-m", "benchmarks.agents.floor", "steps-20", url]
    runs = (subprocess.run(command, cwd=ROOT, capture_output=True, check=True) for _ in range(RUNS))
    return min(json.loads(run.stdout)["cpu"] for run in runs) / AGENT["steps-20"].per


def main() -> None:
    os.environ["BENCHMARK_TOKEN"] = "not-a-real-token-0123456789"  # So that masking has work to do.
    with open_server() as url:
        floor = floor_step(url)
    costs = {}
    for registered in (20, 1000):
        with tempfile.TemporaryDirectory() as home:
            costs[f"A call, with {registered:,} tools registered"] = trio.run(one_call, registered, home)
    rows = [
        [title, figure(cost * 1e6), f"{cost / floor:.1%}", verdict(f"under {GOAL:.0%}", cost < GOAL * floor)]
        for title, cost in costs.items()
    ]
    scopes = trio.run(bare_task)
    rows.append(["Of that, a task and three scopes", figure(scopes * 1e6), f"{scopes / floor:.1%}", ""])
    rows.append(["A step of the floor", figure(floor * 1e6), "", ""])
    print(table(["Work", "CPU, µs", "Of a floor step", "Goal"], rows))


if __name__ == "__main__":
    main()
