"""Streams a turn from FastAPI. A client that disconnects cancels its turn, and the tool with it.

uvicorn --app-dir examples/embedding fastapi_app:app
curl -N localhost:8000/ask --json '{"prompt": "Where is order 7?"}'
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec
from fastapi import Body, FastAPI
from fastapi.responses import StreamingResponse

from snaffle import Tools, tool
from snaffle.aio import on_host, open_harness


@tool
@on_host
async def order_status(number: int) -> str:
    """Look up an order."""
    await asyncio.sleep(0.01)  # This runs on FastAPI's loop: await your database pool here.
    return f"Order {number} has shipped."


def apply(tools: Tools) -> None:
    tools.register(order_status)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with open_harness(profile="minimal", plugins=[apply]) as app.state.harness:
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/ask")
async def ask(prompt: str = Body(embed=True)) -> StreamingResponse:
    async def lines() -> AsyncIterator[bytes]:
        agent = await app.state.harness.agent()
        try:
            async with agent.stream(prompt) as events:
                async for event in events:
                    yield b"data: " + msgspec.json.encode(event) + b"\n\n"
        finally:
            await agent.aclose()

    return StreamingResponse(lines(), media_type="text/event-stream")
