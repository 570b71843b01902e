"""A plugin in a process of its own, beside the MCP SDK over stdio: `python -m benchmarks.process`.

Snaffle's call passes the default policies, and its start includes opening the harness.
"""

import contextlib
from pathlib import Path

import trio

from benchmarks.mcp import RUNS, measure, sdk_client, sdk_command, snaffle_command
from snaffle import open_harness


@contextlib.asynccontextmanager
async def process_client(_: list[str], home: str):
    options = {"patches": [Path(home, "kit.yml")], "overrides": [{"id": "kit", "process": True}]}
    async with open_harness(profile="minimal", home=home, **options) as harness:
        tools = harness.tools
        yield len(tools.schemas()), lambda size: tools.call("repeat_0", {"size": size})


async def main() -> None:
    pairs = {"MCP SDK": (sdk_client, sdk_command), "`process: true`": (process_client, snaffle_command)}
    rounds = [[await measure(*pair, 1) for pair in pairs.values()] for _ in range(RUNS)]
    print("| | Start, ms | Small call, ms | 10 MB result, ms |\n|---|--:|--:|--:|")
    for name, results in zip(pairs, zip(*rounds, strict=True), strict=True):
        ready, small, large = (1000 * min(each) for each in zip(*results, strict=True))
        print(f"| {name} | {ready:,.0f} | {small:.2f} | {large:,.0f} |")
    print(f"\nThe best of {RUNS} runs.")


if __name__ == "__main__":
    trio.run(main)
