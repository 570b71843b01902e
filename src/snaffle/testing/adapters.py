"""What the agent loop relies on in a model adapter, as tests to run on your own."""

import functools
import json
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Literal

import attrs
import pytest
import trio

from snaffle.services.content import Text, ToolCall, text_of
from snaffle.services.llm import Adapter, Chunk, Completion, ModelError, Request, TextDelta
from snaffle.services.log import AssistantMessage, Message, ToolResult, ToolSchema, Usage, UserMessage

Fault = Literal["overloaded", "refused", "cut", "stall"]
"""The server is busy; rejects the request; drops the connection after some text; or goes quiet after some."""

_WEATHER = ToolSchema("weather", "Get the forecast.", {"type": "object", "properties": {"city": {}}})
_HELLO = Completion((Text("Hello."),))


def _in_trio(test: Callable[[Any], Awaitable[None]]) -> Callable[[Any], None]:
    """So that the tests run whichever async plugin pytest has, or none."""

    @functools.wraps(test)
    def run(self: Any) -> None:
        trio.run(test, self)

    return run


class AdapterContract:
    """Subclass it as `TestSomething`, set `model`, and write `open_adapter`."""

    model = "provider/model"

    def open_adapter(self, replies: Sequence[Completion | Fault]) -> AbstractAsyncContextManager[Adapter]:
        """Return your adapter, talking to a stand-in server that gives these replies in its own format.

        The server must send each call's `arguments` as they stand, even where they are not JSON.
        """
        raise NotImplementedError(f"{type(self).__name__} needs an open_adapter method.")

    @_in_trio
    async def test_the_deltas_add_up_to_the_text(self) -> None:
        text, chunks = 'Hi, 北京 "🙂"\n\ndata: [DONE] \u2028 end', list[Chunk]()
        async with self.open_adapter([Completion((Text(text),))]) as adapter:
            completion = await adapter.stream(self._request(), chunks.append)
        assert (text_of(completion.content), completion.finish) == (text, "stop")
        assert "".join(chunk.text for chunk in chunks if isinstance(chunk, TextDelta)) == text

    @_in_trio
    async def test_tool_calls_come_whole_and_in_order(self) -> None:
        sent = [ToolCall("a", "weather", '{"city": "北京"}'), ToolCall("b", "weather", '{"city": "Oslo"}')]
        got = _calls(await self._answer(Completion((Text("Looking."), *sent))))
        assert [(call.call_id, call.name, json.loads(call.arguments), call.fault) for call in got] == [
            (call.call_id, call.name, json.loads(call.arguments), None) for call in sent
        ]

    @_in_trio
    async def test_arguments_that_are_not_an_object_become_a_fault(self) -> None:
        for arguments in ("{city: ]", "[1]"):
            [call] = _calls(await self._answer(Completion((ToolCall("a", "weather", arguments),))))
            assert call.fault, "the model must be told why the call did not run"
            assert json.loads(call.arguments) == {}, "later requests must stay valid"

    @_in_trio
    async def test_a_call_cut_by_the_token_limit_cannot_run(self) -> None:
        completion = await self._answer(Completion((ToolCall("a", "weather", '{"city": "Os'),), "length"))
        assert completion.finish == "length"
        assert all(call.fault for call in _calls(completion))

    @_in_trio
    async def test_usage_is_reported(self) -> None:
        assert (await self._answer(attrs.evolve(_HELLO, usage=Usage(12, 34)))).usage == Usage(12, 34)

    @_in_trio
    async def test_a_failure_is_one_line_and_says_whether_to_retry(self) -> None:
        retryable: dict[Fault, bool] = {"overloaded": True, "cut": True, "refused": False}
        for fault, expected in retryable.items():
            with pytest.raises(ModelError) as caught:
                await self._answer(fault)
            assert caught.value.retryable is expected, fault
            assert len(str(caught.value).splitlines()) == 1, fault

    @_in_trio
    async def test_text_comes_as_it_is_sent_and_a_cancelled_reply_leaves_the_adapter_usable(self) -> None:
        async with self.open_adapter(["stall", _HELLO]) as adapter:
            with trio.fail_after(60), trio.CancelScope() as scope:
                await adapter.stream(self._request(), lambda chunk: scope.cancel())
            assert scope.cancelled_caught
            completion = await adapter.stream(self._request(), lambda chunk: None)
        assert text_of(completion.content) == "Hello."

    @_in_trio
    async def test_the_body_is_json_with_all_that_the_request_holds(self) -> None:
        async with self.open_adapter([]) as adapter:
            body = json.dumps(json.loads(adapter.body(self._request(self._history()))))
        for text in ("Be brief.", "Get the forecast.", "In Oslo?", "Looking.", "Sunny.", "Thanks."):
            assert text in body

    @_in_trio
    async def test_the_body_does_not_depend_on_earlier_requests(self) -> None:
        history, memo = self._history(), dict[object, Any]()
        compacted = [UserMessage((Text("A summary."),)), *history[3:]]
        async with self.open_adapter([]) as adapter:
            for messages in (history[:1], history[:3], history, compacted, history[:3]):
                fresh = self._request(messages)
                assert adapter.body(attrs.evolve(fresh, memo=memo)) == adapter.body(fresh)

    async def _answer(self, reply: Completion | Fault) -> Completion:
        async with self.open_adapter([reply]) as adapter:
            try:
                return await adapter.stream(self._request(), lambda chunk: None)
            except ModelError as error:
                failure = error  # Raised outside, where no nursery wraps it in a group.
        raise failure

    def _request(self, messages: Sequence[Message] = ()) -> Request:
        return Request(self.model, "Be brief.", (_WEATHER,), messages or self._history()[:1])

    def _history(self) -> list[Message]:
        return [
            UserMessage((Text("In Oslo?"),)),
            AssistantMessage((Text("Looking."), ToolCall("a", "weather", '{"city":"Oslo"}')), self.model),
            ToolResult("a", "weather", False, (Text("Sunny."),)),
            AssistantMessage((Text("It is fine."),), self.model),
            UserMessage((Text("Thanks."),)),
        ]


def _calls(completion: Completion) -> list[ToolCall]:
    return [block for block in completion.content if isinstance(block, ToolCall)]
