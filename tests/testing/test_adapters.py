"""Each HTTP adapter keeps the contract, against a real server that speaks its format."""

import contextlib

import attrs
import pytest

from snaffle.services.content import Text, ToolCall, text_of
from snaffle.services.llm import Completion
from snaffle.testing import AdapterContract
from tests.model_server import Call, Hold, ModelServer, Raw, Reply, failure, sse
from tests.plugins.models.rig import at, open_llm

SOME = Completion((Text("Some"),))


def calls(completion):
    return [block for block in completion.content if isinstance(block, ToolCall)]


class OverHttp(AdapterContract):
    @pytest.fixture(autouse=True)
    def keys(self, monkeypatch):
        for name in ("ANTHROPIC_API_KEY", "OPENAI_API_KEY"):
            monkeypatch.setenv(name, "a-key-for-the-test-server")

    @contextlib.asynccontextmanager
    async def open_adapter(self, replies):
        faults = {"overloaded": failure(503, "Busy.\nTry later."), "refused": failure(400, "No.")}
        with ModelServer([faults.get(reply) or self.encode(reply) for reply in replies]) as server:
            async with open_llm(at(server, self.model.partition("/")[0])) as llm:
                yield llm.provider(self.model).adapter

    def encode(self, reply):
        if isinstance(reply, Completion):
            return Raw(sse(*self.events(reply), *self.ending(reply)))
        return Raw([sse(*self.events(SOME)), *([Hold()] if reply == "stall" else [])], cut=True)


class TestChatCompletions(OverHttp):
    model = "compatible/x"

    def encode(self, reply):
        if not isinstance(reply, Completion):
            return Reply("Some", cut=True, hold=Hold() if reply == "stall" else None)
        return Reply(
            list(text_of(reply.content)),
            [Call(call.name, call.arguments, call.call_id) for call in calls(reply)],
            finish="length" if reply.finish == "length" else None,
            usage=(reply.usage.input, reply.usage.output),
        )


class TestMessages(OverHttp):
    model = "anthropic/x"

    def events(self, reply):
        yield {"type": "message_start", "message": {"usage": {"input_tokens": reply.usage.input}}}
        for index, block in enumerate(reply.content):
            if isinstance(block, Text):
                start, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": block.text}
            else:
                start = {"type": "tool_use", "id": block.call_id, "name": block.name, "input": {}}
                delta = {"type": "input_json_delta", "partial_json": block.arguments}
            yield {"type": "content_block_start", "index": index, "content_block": start}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}

    def ending(self, reply):
        stop = "max_tokens" if reply.finish == "length" else "tool_use" if calls(reply) else "end_turn"
        usage = {"output_tokens": reply.usage.output}
        return {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage}, {
            "type": "message_stop"
        }


class TestResponses(OverHttp):
    model = "openai/x"

    def events(self, reply):
        for index, block in enumerate(reply.content):
            if isinstance(block, Text):
                item, kind, delta = {"type": "message", "role": "assistant"}, "output_text", block.text
                whole = {**item, "content": [{"type": "output_text", "text": delta}]}
            else:
                item = {"type": "function_call", "call_id": block.call_id, "name": block.name}
                kind, delta = "function_call_arguments", block.arguments
                whole = {**item, "arguments": delta}
            yield {"type": "response.output_item.added", "output_index": index, "item": item}
            yield {"type": f"response.{kind}.delta", "output_index": index, "delta": delta}
            if reply.finish != "length":
                yield {"type": "response.output_item.done", "output_index": index, "item": whole}

    def ending(self, reply):
        response = {"usage": {"input_tokens": reply.usage.input, "output_tokens": reply.usage.output}}
        if reply.finish == "length":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        kind = "incomplete" if reply.finish == "length" else "completed"
        return [{"type": f"response.{kind}", "response": response}]


@attrs.frozen
class Silent:
    inner: object

    async def stream(self, request, on_chunk):
        return await self.inner.stream(request, lambda chunk: None)


def test_the_contract_fails_an_adapter_that_does_not_stream():
    class Broken(TestChatCompletions):
        @contextlib.asynccontextmanager
        async def open_adapter(self, replies):
            async with super().open_adapter(replies) as adapter:
                yield Silent(adapter)

    with pytest.raises(AssertionError):
        Broken().test_the_deltas_add_up_to_the_text()
