"""A support backend for several shops: two roles, a typed ticket, and refunds that wait for a manager."""

import json
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import aiosqlite
from fastapi import Body, FastAPI, Header, Request
from fastapi.responses import JSONResponse, StreamingResponse

from snaffle import Answer, Budget, Call, Role, SnaffleError, ToolError
from snaffle.aio import OpeningAgent, open_harness
from snaffle.services.history import History

Tenant = Annotated[Literal["acme", "globex"], Header()]
ROWS = [
    {"id": "session-store", "name": "snaffle.plugins.sqlite_store"},
    {"id": "permissions", "config": {"ask": ["refund"], "later": ["refund"]}},
]
TABLES = """
    CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, tenant, item, refunds DEFAULT 0);
    INSERT OR IGNORE INTO orders (id, tenant, item) VALUES (7, 'acme', 'anvil'), (8, 'globex', 'laser');
"""


@dataclass
class Shop:
    """What the tools get as `call.deps`. The model never sees it, and so cannot choose the tenant."""

    tenant: str
    db: aiosqlite.Connection


@dataclass
class Ticket:
    summary: str
    priority: Literal["low", "high"]
    order: int | None = None


async def orders(call: Call[Shop]) -> list[dict[str, Any]]:
    """List the shop's orders."""
    query = "SELECT id, item, refunds FROM orders WHERE tenant = ?"
    return [dict(row) for row in await call.deps.db.execute_fetchall(query, [call.deps.tenant])]


async def refund(call: Call[Shop], order: int) -> str:
    """Pay an order back. A manager is asked first."""
    query = "UPDATE orders SET refunds = 1 WHERE id = ? AND tenant = ? AND NOT refunds"
    if not (await call.deps.db.execute(query, [order, call.deps.tenant])).rowcount:
        raise ToolError(f"There is no order {order} to refund.")
    return f"Order {order} is refunded."


BILLING = Role("billing", "Gives refunds.", instructions="You give refunds.", tools=[orders, refund])
TRIAGE = Role("triage", instructions="You answer questions about orders.", tools=[orders], handoffs=[BILLING])


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with (
        aiosqlite.connect("orders.db", isolation_level=None) as app.state.db,
        open_harness(
            profile="minimal", overrides=ROWS, approve=lambda _: Answer("later")
        ) as app.state.harness,
    ):
        app.state.db.row_factory = aiosqlite.Row
        await app.state.db.executescript(TABLES)
        yield


app = FastAPI(lifespan=lifespan)


def conversation(tenant: str, chat: int) -> OpeningAgent:
    """Start or resume a chat. Nothing is kept in memory between requests."""
    return app.state.harness.agent(
        session=f"{tenant}-{chat}",
        create=True,
        role=TRIAGE,
        deps=Shop(tenant, app.state.db),
        budget=Budget(tokens=50_000),
        metadata={"tenant": tenant, "chat": chat},
    )


@app.exception_handler(SnaffleError)
async def refuse(request: Request, error: SnaffleError) -> JSONResponse:
    logging.getLogger(__name__).warning("%s: %s", request.url.path, error)
    return JSONResponse({"error": type(error).__name__}, 409)


@app.post("/chats/{chat}")
async def say(tenant: Tenant, chat: int, text: Annotated[str, Body(embed=True)]) -> StreamingResponse:
    """Stream the reply's text, and then how the turn ended. Other events are not for a customer."""

    async def lines() -> AsyncIterator[dict[str, object]]:
        try:
            async with conversation(tenant, chat) as agent, agent.stream(text) as events:
                async for event in events:
                    if event.type == "chunk/text":
                        yield {"text": event.text}
                    elif event.type == "chunk/retry":
                        yield {"restart": True}
            assert events.reply
            yield {"reason": events.reply.reason, "role": agent.role}
        except SnaffleError as error:
            logging.getLogger(__name__).warning("Chat %s of %s: %s", chat, tenant, error)
            yield {"reason": "error"}

    return StreamingResponse(
        (f"data: {json.dumps(x)}\n\n" async for x in lines()), media_type="text/event-stream"
    )


@app.post("/staff/tickets/{chat}")
async def ticket(tenant: Tenant, chat: int) -> Ticket:
    async with conversation(tenant, chat) as agent:
        if agent.session.history.pending:  # A new prompt would give them up.
            raise SnaffleError("Answer the chat's approvals first.")
        return (await agent.run("Sum this conversation up as a ticket.", output=Ticket)).output


@app.get("/staff/approvals")
async def approvals(tenant: Tenant) -> list[dict[str, Any]]:
    sessions = app.state.harness.sessions
    return [
        {"chat": info.metadata["chat"], "call_id": call.call_id, "name": call.name, **call.arguments}
        for info in await sessions.list(metadata={"tenant": tenant})
        for call in History(await sessions.read(info.id)).pending
    ]


@app.post("/staff/approvals/{chat}")
async def decide(tenant: Tenant, chat: int, answers: dict[str, bool]) -> dict[str, str]:
    async with conversation(tenant, chat) as agent:
        reply = await agent.resume(answers)
    return {"text": reply.text, "reason": reply.reason}
