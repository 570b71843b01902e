"""MCP over stdio in both directions, beside the bare SDK: `python -m benchmarks.mcp`.

Every row has the same tools. The first is the SDK's client on the SDK's server, and each of the others
puts Snaffle, with its default policies, in the place of one of the two. All run on trio.
"""

import contextlib
import inspect
import statistics
import sys
import tempfile
import time
from pathlib import Path

import trio

ROOT = Path(__file__).parents[1]
CALLS = 500
RUNS = 3
MANY = 1000
LARGE = 10_000_000


async def repeat(size: int) -> str:
    """Return that many characters."""
    return ("lorem ipsum\n" * (size // 12 + 1))[:size]


def sdk_server(count: int) -> None:
    from mcp.server import MCPServer

    server = MCPServer("benchmark", log_level="ERROR")
    for index in range(count):
        server.add_tool(repeat, f"repeat_{index}", structured_output=False)
    trio.run(server.run_stdio_async)


def sdk_command(count: int, _: str) -> list[str]:
    return ["-m", "benchmarks.mcp", str(count)]


def snaffle_command(count: int, home: str) -> list[str]:
    Path(home, "kit.py").write_text(
        f"from snaffle import Tools, tool\n\n{inspect.getsource(repeat)}\ndef apply(tools: Tools):\n"
        f"    for index in range({count}):\n        tools.register(tool(name=f'repeat_{{index}}')(repeat))\n"
    )
    (patch := Path(home, "kit.yml")).write_text("- insert: [{id: kit, name: ./kit.py}]")
    return ["-m", "snaffle", "mcp", "serve", "--profile", "minimal", "--patch", str(patch)]


@contextlib.asynccontextmanager
async def sdk_client(args: list[str], home: str):
    from mcp import Client, StdioServerParameters

    server = StdioServerParameters(command=sys.executable, args=args, cwd=ROOT, env={"SNAFFLE_HOME": home})
    async with Client(server, mode="legacy") as client:
        listed = await client.list_tools()
        yield len(listed.tools), lambda size: client.call_tool("repeat_0", {"size": size})


@contextlib.asynccontextmanager
async def snaffle_client(args: list[str], home: str):
    from snaffle import open_harness

    row = {"id": "s", "name": "snaffle.plugins.mcp"}
    row["config"] = {"command": sys.executable, "args": args, "cwd": ROOT}
    overrides = [{"insert": [row]}, {"id": "permissions", "config": {"allow": ["mcp__s__*"]}}]
    async with open_harness(profile="minimal", home=home, overrides=overrides) as harness:
        tools = harness.tools
        yield len(tools.schemas()), lambda size: tools.call("mcp__s__repeat_0", {"size": size})


async def measure(client, command, count: int) -> tuple[float, float, float]:
    """Return the seconds to start and list, and the medians of a small call and a large one."""

    async def median(size: int, times: int) -> float:
        taken, expected = [], await repeat(size)
        for _ in range(times):
            started = time.perf_counter()
            result = await call(size)
            taken.append(time.perf_counter() - started)
            if result.content[0].text != expected:
                sys.exit("A call did not return the tool's result.")
        return statistics.median(taken)

    with tempfile.TemporaryDirectory() as home:
        started = time.perf_counter()
        async with client(command(count, home), home) as (listed, call):
            ready = time.perf_counter() - started
            if listed != count:
                sys.exit(f"{listed} tools were listed, not {count}.")
            return ready, await median(100, CALLS), await median(LARGE, 3)


async def main() -> None:
    pairs = {
        "SDK client, SDK server": (sdk_client, sdk_command),
        "Snaffle as the client": (snaffle_client, sdk_command),
        "`snaffle mcp serve`": (sdk_client, snaffle_command),
    }
    runs = {(name, count): [] for name in pairs for count in (1, MANY)}
    for _ in range(RUNS):
        for (name, count), results in runs.items():
            results.append(await measure(*pairs[name], count))
    print("| Ends | Tools | Start and list, ms | Small call, ms | 10 MB result, ms |\n|---|--:|--:|--:|--:|")
    for (name, count), results in runs.items():
        ready, small, large = (1000 * min(each) for each in zip(*results, strict=True))
        print(f"| {name} | {count:,} | {ready:,.0f} | {small:.2f} | {large:,.0f} |")
    print(f"\nThe best of {RUNS} runs, which leaves out the client's import of the SDK.")


if __name__ == "__main__":
    sdk_server(int(sys.argv[1])) if sys.argv[1:] else trio.run(main)
