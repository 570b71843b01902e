"""Serves an agent to any AG-UI front end. It needs the extra `ag-ui`.

uvicorn --app-dir examples/embedding ag_ui_app:app
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ag_ui.core import RunAgentInput
from fastapi import FastAPI, Response

from snaffle.aio import ag_ui, open_harness


async def order_status(number: int) -> str:
    """Look up an order."""
    return f"Order {number} has shipped."


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with open_harness(profile="minimal") as app.state.harness:
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/agent")
async def agent(input: RunAgentInput) -> Response:
    # The client chooses the thread's id. With several users, put the signed-in user's id in front of it.
    opening = app.state.harness.agent(session=f"ui-{input.thread_id}", create=True, tools=[order_status])
    return ag_ui.respond(opening, input)
