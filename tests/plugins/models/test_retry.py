import itertools

import pytest
import trio

from snaffle.kernel import open_kernel
from snaffle.plugins.core import llm as llm_row
from snaffle.plugins.models import retry
from snaffle.services.content import Image, Reasoning, Text, ToolCall
from snaffle.services.llm import Completion, Llm, ModelError, Provider, Retrying, TextDelta
from tests.model_server import Reply, call, failure
from tests.plugins.models.rig import at, open_llm, request, result, said, user

AT_ONCE = {"first_delay": 0}


async def test_a_cut_reply_is_void_and_the_same_request_goes_again(server):
    server.script += [Reply("Half", [call("weather")], cut=True), failure(503), "Whole"]
    chunks = []
    async with open_llm(at(server), retries=AT_ONCE) as llm:
        assert (await llm.stream(request(), chunks.append)).content == (Text("Whole"),)
    assert [type(chunk) for chunk in chunks] == [TextDelta, Retrying, Retrying, TextDelta]
    assert chunks[2] == Retrying(2, 0, "compatible: HTTP 503: scripted failure")
    assert len({received.raw for received in server.requests}) == 1


@pytest.mark.parametrize(
    "reply, requests, says",
    [
        (failure(401), 1, "key"),
        (failure(400, "No image here"), 1, "image"),
        (failure(500), 6, "HTTP 500"),
        (failure(429, headers={"retry-after": "3600"}), 1, "asks to wait 3600 s"),
    ],
)
async def test_retries_end(server, reply, requests, says):
    server.script = lambda received: reply
    async with open_llm(at(server), retries=AT_ONCE) as llm:
        with pytest.raises(ModelError, match=says):
            await llm.stream(request())
    assert len(server.requests) == requests


async def test_delays_double_unless_the_server_names_one(autojump_clock):
    times, waits = [], [None, None, 30, None]

    class Busy:
        async def stream(self, request, on_chunk):
            times.append(trio.current_time())
            if waits:
                raise ModelError("busy", retryable=True, retry_after=waits.pop(0))
            return Completion(())

    chunks = []
    async with open_kernel() as kernel:
        await kernel.load(llm_row)
        await kernel.load(retry)
        kernel.get(Llm).register(Provider("busy", Busy()))
        await kernel.get(Llm).stream(request("busy/x"), chunks.append)
    delays = [chunk.delay for chunk in chunks]
    assert [b - a for a, b in itertools.pairwise(times)] == pytest.approx(delays)
    assert all(0.75 * top <= delay <= top for delay, top in zip(delays, [0.5, 1, 30, 4], strict=True))
    assert delays[2] == 30


@pytest.mark.parametrize(
    "mark, refusal",
    [
        (b"image_url", failure(400, "unknown variant `image_url`, expected `text`")),
        (b"image_url", failure(500, "image input is not supported")),
        (b"stale", failure(400, "messages.1.content.0: Invalid `signature` in `thinking` block")),
    ],
)
async def test_a_session_goes_on_without_the_blocks_that_the_server_refuses(server, mark, refusal):
    server.script = lambda received: refusal if mark in received.raw else "Fine"
    made = said("compatible/x", Reasoning("stale", {"text_in": "reasoning"}), ToolCall("1", "weather"))
    history, memo, chunks, sent = [user("Hi"), made, result("1", Image("image/png", b"x"))], {}, [], []

    async def note(outgoing):
        sent.append(outgoing)

    async with open_llm(at(server), retries=AT_ONCE) as llm:
        for _ in range(2):
            await llm.stream(request("compatible/x", *history, memo=memo), chunks.append, on_send=note)
            history += [said("compatible/x", "Fine"), user("Go on")]
        adapter = llm.provider("compatible").adapter
        assert [adapter.body(each) for each in sent] == [received.raw for received in server.requests]
    assert [mark in received.raw for received in server.requests] == [True, False, False]
    assert "Leaving out the" in chunks[0].reason
