"""The AG-UI encoder, behind a real server."""

import asyncio
import contextlib
import json

import attrs
import httpx2
import pydantic
import pytest
import uvicorn
from ag_ui.core import Event, RunAgentInput
from fastapi import FastAPI

from snaffle import Answer, Call, ConfigError, ModelError
from snaffle.aio import ag_ui
from snaffle.services.agents import AgentClosed
from snaffle.services.content import Reasoning
from snaffle.services.llm import Retrying, TextDelta
from snaffle.services.tools import Ask, PreExecute
from snaffle.testing import call
from tests.e2e.test_aio import harness_with, in_asyncio


async def lookup(order: str, call: Call) -> str:
    """Look an order up."""
    call.progress("secret progress")
    return "secret result"


@contextlib.asynccontextmanager
async def serving(harness, tools=(lookup,), **options):
    app = FastAPI()

    @app.post("/")
    async def run(input: RunAgentInput):
        agent = harness.agent(session=input.thread_id, create=True, tools=tools, instructions="secret prompt")
        return ag_ui.respond(agent, input, **options)

    config = uvicorn.Config(app, port=0, log_config=None, ws="none")
    server = uvicorn.Server(config)
    with config.bind_socket() as socket:
        socket.listen()
        task = asyncio.create_task(server.serve([socket]))
        try:
            async with httpx2.AsyncClient(base_url=f"http://127.0.0.1:{socket.getsockname()[1]}") as client:
                yield client
        finally:
            server.should_exit = True
            await task


def body(content="Hi", **more):
    return {
        "threadId": "t",
        "runId": "r",
        "messages": [{"id": "1", "role": "user", "content": content}],
        **more,
    }


async def post(client, *args, **more):
    response = await client.post("/", json=body(*args, **more), timeout=30)
    events = [json.loads(frame.removeprefix("data: ")) for frame in response.text.split("\n\n") if frame]
    pydantic.TypeAdapter(list[Event]).validate_python(events)
    return events


def types(events):
    return [event["type"] for event in events]


SCRIPT = [[Reasoning("secret"), call("lookup", order="secret")], "It shipped.", ModelError("secret error")]


@in_asyncio
async def test_by_default_only_the_answer_is_sent():
    async with harness_with(SCRIPT) as harness, serving(harness) as client:
        answered, failed = await post(client), await post(client)
    text = ["TEXT_MESSAGE_START", *["TEXT_MESSAGE_CONTENT"] * 2, "TEXT_MESSAGE_END"]
    assert types(answered) == ["RUN_STARTED", *text, "RUN_FINISHED"]
    assert "".join(event.get("delta", "") for event in answered) == "It shipped."
    assert types(failed) == ["RUN_STARTED", "RUN_ERROR"] and "secret" not in str([answered, failed])


@in_asyncio
async def test_show_adds_tools_reasoning_and_errors():
    async with (
        harness_with(SCRIPT) as harness,
        serving(harness, show=["tools", "reasoning", "errors"]) as client,
    ):
        answered, failed = await post(client), await post(client)
    assert types(answered)[1:11] == [
        *(
            f"REASONING_{part}"
            for part in ["START", "MESSAGE_START", "MESSAGE_CONTENT", "MESSAGE_END", "END"]
        ),
        *("TOOL_CALL_START", "TOOL_CALL_ARGS", "TOOL_CALL_END", "CUSTOM", "TOOL_CALL_RESULT"),
    ]
    assert (answered[10]["content"], failed[-1]["message"]) == ("secret result", "secret error")
    with pytest.raises(ConfigError, match='Did you mean "tools"'):
        ag_ui.Encoder("t", "r", show=["tool"])


@in_asyncio
async def test_a_typed_answer_is_the_result_and_bad_input_is_explained():
    @attrs.frozen
    class Ticket:
        title: str

    script = [lambda request: call(request.tools[-1].name, title="Late")]
    async with harness_with(script) as harness, serving(harness, tools=[], output=Ticket) as client:
        assert "must be the user's" in (await post(client, messages=[]))[-1]["message"]
        linked = {"type": "image", "source": {"type": "url", "value": "http://127.0.0.1/a.png"}}
        assert "inline data" in (await post(client, [linked]))[-1]["message"]
        assert (await post(client, [{"type": "text", "text": "Hi"}]))[-1]["result"] == {"title": "Late"}


@pytest.mark.parametrize("approvals", [False, True])
@in_asyncio
async def test_a_pause_is_an_interrupt_that_the_page_approves_only_if_it_may(approvals):
    ran = []

    async def refund(amount: str) -> None:
        """Refund."""
        ran.append(amount)

    async with (
        harness_with(
            [call("refund", amount="secret"), "Done."], approve=lambda _: Answer("later")
        ) as harness,
        serving(harness, [refund], approvals=approvals) as client,
    ):
        harness.kernel.on(PreExecute, lambda event: Ask("secret reason"))
        [interrupt] = (paused := await post(client))[-1]["outcome"]["interrupts"]
        assert "secret" not in str(paused)
        for payload, works in [("yes", False), ({"approved": True}, approvals)]:
            entry = {"interruptId": interrupt["id"], "status": "resolved", "payload": payload}
            ended = (await post(client, resume=[entry]))[-1]["type"]
            assert (ended, ran) == (("RUN_FINISHED", ["secret"]) if works else ("RUN_ERROR", []))


@in_asyncio
async def test_a_client_that_goes_away_stops_the_turn_and_frees_the_session():
    started, closed = asyncio.Event(), asyncio.Event()

    async def wait() -> None:
        """Wait."""
        started.set()
        await asyncio.Event().wait()

    async with harness_with([call("wait"), "Again."]) as harness, serving(harness, [wait]) as client:
        harness.kernel.on(AgentClosed, lambda event: closed.set())
        async with client.stream("POST", "/", json=body()):
            await started.wait()
        await closed.wait()
        assert types(await post(client))[-1] == "RUN_FINISHED"


def test_a_retry_voids_the_message_so_far():
    encoder = ag_ui.Encoder("t", "r")
    chunks = [TextDelta("Wro"), Retrying(1, 0, "secret"), TextDelta("Right")]
    first, _, _, void, second, _ = [each for chunk in chunks for each in encoder.encode(chunk)]
    assert void.value == {"messageId": first.message_id} and second.message_id != first.message_id


@in_asyncio
async def test_an_agent_that_is_open_already_or_a_plain_dict_is_refused_with_the_fix():
    async with harness_with([]) as harness, harness.agent() as opened:
        with pytest.raises(ConfigError, match="with no await"):
            ag_ui.respond(opened, {})
        with pytest.raises(ConfigError, match=r"RunAgentInput\(\*\*body\)"):
            ag_ui.respond(harness.agent(), {})
