"""Streams a turn from FastAPI. A client that disconnects cancels its turn, and the tool with it.

uvicorn --app-dir examples/embedding fastapi_app:app
curl -N localhost:8000/ask --json '{"prompt": "Where is order 7?"}'
"""

import asyncio
import json
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import Body, FastAPI
from fastapi.responses import StreamingResponse

from snaffle import SnaffleError
from snaffle.aio import open_harness
from snaffle.services.llm import Retrying, TextDelta
from snaffle.services.log import TurnEnd


async def order_status(number: int) -> str:
    """Look up an order."""
    await asyncio.sleep(0.01)  # This runs on FastAPI's loop: await your database pool here.
    return f"Order {number} has shipped."


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with open_harness(profile="minimal") as app.state.harness:
        yield


app = FastAPI(lifespan=lifespan)


def for_the_user(event: object) -> dict[str, str] | None:
    """Pick what a browser may see.

    The other events hold the system prompt, the tools and their results, the model's reasoning and the
    provider's errors.
    """
    match event:
        case TextDelta():
            return {"type": event.type, "text": event.text}
        case Retrying():  # The reply starts again, so the page drops its text so far.
            return {"type": event.type}
        case TurnEnd():
            return {"type": event.type, "reason": event.reason}
    return None


@app.post("/ask")
async def ask(prompt: str = Body(embed=True)) -> StreamingResponse:
    async def lines() -> AsyncIterator[str]:
        agent = await app.state.harness.agent(tools=[order_status])
        try:
            async with agent.stream(prompt) as events:
                async for event in events:
                    if shown := for_the_user(event):
                        yield f"data: {json.dumps(shown)}\n\n"
        except SnaffleError as error:  # The browser has been told that the turn ended in an error.
            logging.getLogger(__name__).error("Session %s failed: %s", agent.id, error)
        finally:
            await agent.aclose()

    return StreamingResponse(lines(), media_type="text/event-stream")
