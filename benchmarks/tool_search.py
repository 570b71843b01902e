"""How well `tool_search` finds tools, and what it saves: `python -m benchmarks.tool_search WHEEL`.

WHEEL is the file that `pip download --no-deps bfcl-eval` saves. The tools, the queries and the right answers
are those of the Berkeley Function Calling Leaderboard, and are read from it.
"""

import json
import re
import statistics
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import trio

from benchmarks.report import machine, table
from snaffle import Tools, define_tool, open_harness
from snaffle.plugins.context.tool_search.index import Index
from snaffle.services.log import ToolSchema
from tests.model_server import Call, ModelServer, Received, Reply

SETS = {
    "Written for the benchmark": ("simple_python", "multiple"),
    "From users": ("live_simple", "live_multiple"),
}
TOOLS, TASKS, HOLD, SEARCHES = 1000, 20, 0.5, 2
BYTES_A_TOKEN = 4
_TYPES = {"dict": "object", "float": "number", "tuple": "array"}


class Task(NamedTuple):
    """A user's words, and the name of the tool that serves them."""

    query: str
    tool: str


def read(wheel: zipfile.ZipFile, parts: Sequence[str]) -> tuple[list[ToolSchema], list[Task]]:
    """Pool the tools of these parts. Of several with one name, the first is kept."""

    def rows(path: str) -> Iterator[Any]:
        return map(json.loads, wheel.read(f"bfcl_eval/data/{path}.json").splitlines())

    tools: dict[str, ToolSchema] = {}
    tasks = []
    for part in parts:
        for row, answer in zip(rows(f"BFCL_v4_{part}"), rows(f"possible_answer/BFCL_v4_{part}"), strict=True):
            for each in row["function"]:
                name = _legal(each["name"])
                tools.setdefault(
                    name, ToolSchema(name, each["description"], _as_json_schema(each["parameters"]))
                )
            query = " ".join(each["content"] for each in row["question"][0] if each["role"] == "user")
            tasks.append(Task(query, _legal(next(iter(answer["ground_truth"][0])))))
    return list(tools.values()), tasks


def _legal(name: str) -> str:
    return re.sub(r"[^a-zA-Z0-9_-]", "_", name)[:64]


def _as_json_schema(node: Any) -> Any:
    """The data has Python's names for types."""
    if not isinstance(node, dict):
        return node
    schema = {key: _as_json_schema(value) for key, value in node.items() if (key, value) != ("type", "any")}
    return (
        schema | {"type": _TYPES.get(kind, kind)} if isinstance(kind := schema.get("type"), str) else schema
    )


def recall(title: str, tools: list[ToolSchema], tasks: list[Task]) -> list[str]:
    """Search for each task's own words among all the tools."""
    index, started = Index(tools), time.perf_counter()
    index.search("build", 1)
    built = time.perf_counter()
    found = [[each.name for each in index.search(task.query, 5)] for task in tasks]
    each = (time.perf_counter() - built) / len(tasks)
    hits = [
        statistics.mean(task.tool in names[:top] for task, names in zip(tasks, found, strict=True))
        for top in (1, 5)
    ]
    times = [f"{(built - started) * 1000:.0f} ms", f"{each * 1000:.1f} ms"]
    return [title, f"{len(tools):,}", f"{len(tasks):,}", *(f"{share:.1%}" for share in hits), *times]


def model(tasks: dict[str, Task], request: Received) -> Reply:
    """Call the right tool once it is offered. Search by the user's words, and after a miss by its name."""
    task, results = tasks[request.user_texts[0]], request.tool_results
    if results[-1:] == ["Served."]:
        return Reply("Done.", delay=HOLD)
    if any(each["function"]["name"] == task.tool for each in request.body["tools"]):
        return Reply(calls=[Call(task.tool)], delay=HOLD)
    assert len(results) < SEARCHES, f"{task.tool} was not found by its name"
    return Reply(calls=[Call("tool_search", {"query": task.tool if results else task.query})], delay=HOLD)


async def cost(title: str, searching: bool, tools: list[ToolSchema], tasks: list[Task]) -> list[str]:
    """Run each task in a session of its own, on the default profile and over HTTP."""

    def catalogue(registry: Tools) -> None:
        for each in tools:
            parameters = each.parameters | {"required": []}
            registry.register(
                define_tool(
                    name=each.name,
                    description=each.description,
                    parameters=parameters,
                    execute=lambda _: "Served.",
                )
            )

    by_query = {task.query: task for task in tasks}
    with (
        tempfile.TemporaryDirectory() as home,
        tempfile.TemporaryDirectory() as workspace,
        ModelServer(lambda request: model(by_query, request)) as server,
    ):
        rows = [
            {"id": "providers", "config": {"mock": {"api": "chat", "base_url": server.url}}},
            {"id": "tool-search", "disabled": not searching},
            {"id": "compaction", "disabled": True},
        ]
        async with open_harness(
            plugins=[catalogue], model="mock/x", overrides=rows, home=home, workspace=workspace
        ) as harness:
            started = time.perf_counter()
            for task in tasks:
                reply = await (await harness.agent()).run(task.query)
                assert reply.text == "Done.", reply
            seconds = (time.perf_counter() - started) / len(tasks)
    bodies = [request.body for request in server.requests]
    tokens = sum(map(_size, bodies)) / BYTES_A_TOKEN / len(tasks)
    first, most = _size(bodies[0]["tools"]), max(_size(body["tools"]) for body in bodies)
    sizes = [f"{first / 1000:,.1f} KB", f"{most / 1000:,.1f} KB"]
    return [title, *sizes, f"{len(bodies) / len(tasks):.2f}", f"{tokens:,.0f}", f"{seconds:.2f} s"]


def _size(value: object) -> int:
    return len(json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode())


def main(path: str) -> None:
    """Print both tables as Markdown."""
    with zipfile.ZipFile(path) as wheel:
        sets = {title: read(wheel, parts) for title, parts in SETS.items()}
        sets["Both, pooled"] = tools, tasks = read(wheel, [part for parts in SETS.values() for part in parts])
    print(machine(), end="\n\n")
    heads = ["Set", "Tools", "Queries", "First", "In the first five", "Indexing", "A search"]
    print(table(heads, [recall(title, *each) for title, each in sets.items()]), end="\n\n")
    tools = [each for each in tools if each.name != "tool_search"]  # The script calls ours by that name.
    names = {each.name for each in tools[:TOOLS]}
    tasks = list({task.query: task for task in tasks if task.tool in names}.values())
    tasks = tasks[:: len(tasks) // TASKS][:TASKS]
    heads = [f"{TOOLS:,} tools", "Schemas at first", "At most", "Requests", "Input tokens", "Wall time"]
    ways = {"Without search": False, "With search": True}
    print(table(heads, [trio.run(cost, *way, tools[:TOOLS], tasks) for way in ways.items()]))


if __name__ == "__main__":
    main(*sys.argv[1:])
