"""What code mode saves on a task of 20 calls: `python -m benchmarks.code_mode`.

The task is to add up what 20 orders came to. A scripted model answers over HTTP on loopback.
"""

import json
import tempfile
import time
from collections.abc import Callable
from typing import Any, TypedDict

import trio

from benchmarks.report import machine, table
from snaffle import Tools, open_harness, tool
from tests.model_server import Call, ModelServer, Received, Reply

CALLS, HOLD, BYTES_A_TOKEN = 20, 0.5, 4
CODE = f"""\
orders = await asyncio.gather(*[get_order(id=n) for n in range({CALLS})])
sum(order["cents"] for order in orders)"""


class Order(TypedDict):
    """A record of about 250 bytes."""

    id: int
    customer: str
    address: str
    status: str
    items: list[str]
    cents: int


@tool(parallel=True)
async def get_order(id: int) -> Order:
    """Look an order up by its number."""
    items = [f"Part {id}-{n}, zinc-plated, box of 100" for n in range(3)]
    address = f"Unit {id}, Canal Road, Leeds"
    return Order(
        id=id, customer=f"Customer {id}", address=address, status="sent", items=items, cents=id * 150
    )


def shop(tools: Tools) -> None:
    """Offer the task's tool."""
    tools.register(get_order)


def one_by_one(results: list[str]) -> list[Call] | int:
    """Make the next call, or give the sum."""
    if len(results) < CALLS:
        return [Call("get_order", {"id": len(results)})]
    return sum(json.loads(each)["cents"] for each in results)


def all_at_once(results: list[str]) -> list[Call] | int:
    """Make every call in one reply, as a model can when it knows all the arguments beforehand."""
    return one_by_one(results) if results else [Call("get_order", {"id": n}) for n in range(CALLS)]


def in_code(results: list[str]) -> list[Call] | int:
    """Write the code, and then repeat its result."""
    return int(results[0]) if results else [Call("run_code", {"code": CODE})]


async def measure(
    profile: str, model: Callable[[list[str]], list[Call] | int], config: dict[str, Any] | None
) -> tuple[int, float, float]:
    """Return the requests, input tokens and seconds of the task. Without `config` there is no code mode."""

    def answer(request: Received) -> Reply:
        step = model(request.tool_results)
        return Reply(str(step), delay=HOLD) if isinstance(step, int) else Reply(calls=step, delay=HOLD)

    with (
        tempfile.TemporaryDirectory() as home,
        tempfile.TemporaryDirectory() as workspace,
        ModelServer(answer) as server,
    ):
        rows = [{"id": "providers", "config": {"mock": {"api": "chat", "base_url": server.url}}}]
        if config is not None:
            rows.append(
                {"insert": [{"id": "code-mode", "name": "snaffle.plugins.code_mode", "config": config}]}
            )
        async with open_harness(
            profile=profile, plugins=[shop], model="mock/x", overrides=rows, home=home, workspace=workspace
        ) as harness:
            agent, started = await harness.agent(), time.perf_counter()
            reply = await agent.run(f"What did orders 0 to {CALLS - 1} come to, in cents?")
            seconds = time.perf_counter() - started
    assert reply.text == str(150 * sum(range(CALLS))), reply
    size = sum(len(json.dumps(each.body, separators=(",", ":"))) for each in server.requests)
    return len(server.requests), size / BYTES_A_TOKEN, seconds


def main() -> None:
    """Print the table as Markdown."""
    ways = {
        "One call a reply": (one_by_one, None),
        "All calls in one reply": (all_at_once, None),
        "Code mode": (in_code, {}),
        "Code mode, `direct: false`": (in_code, {"direct": False}),
    }
    rows = []
    for profile in ("default", "minimal"):
        figures = {title: trio.run(measure, profile, *way) for title, way in ways.items()}
        most = figures["One call a reply"][1]
        rows += [
            [profile, title, str(requests), f"{tokens:,.0f}", f"{tokens / most:.1%}", f"{seconds:.2f} s"]
            for title, (requests, tokens, seconds) in figures.items()
        ]
    print(machine(), end="\n\n")
    print(table(["Profile", "Way", "Requests", "Input tokens", "Share", "Wall time"], rows))


if __name__ == "__main__":
    main()
