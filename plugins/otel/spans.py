"""Turns the harness's events into spans, under the GenAI semantic conventions."""

from collections.abc import Iterable

import msgspec
from opentelemetry import trace
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer

from snaffle.kernel import Context, Next
from snaffle.services.agents import TurnEnded, TurnStarted
from snaffle.services.content import Content, Reasoning, ReplyBlock, Text, ToolCall, text_of
from snaffle.services.credentials import Credentials
from snaffle.services.llm import Completion, Stream
from snaffle.services.log import AssistantMessage, Message, ToolResult, Usage
from snaffle.services.tools import Call, Execute, Finished, Outcome

_SETTINGS = ("temperature", "top_p", "max_tokens", "seed")


class Spans:
    """Listens to turns, requests and calls, and keeps a span open for each."""

    def __init__(self, ctx: Context, tracer: Tracer, content: bool) -> None:
        self._ctx = ctx
        self._tracer = tracer
        self._content = content
        self._turns: dict[str | None, Span] = {}
        self._calls: dict[Call, Span] = {}
        ctx.on(TurnStarted, self._turn_started)
        ctx.on(TurnEnded, self._turn_ended)
        ctx.on(Stream, self._request)
        ctx.on(Execute, self._execute)
        ctx.on(Finished, self._finished)
        ctx.defer(self._end_all)

    def _start(
        self, operation: str, subject: str, session: str | None, kind: SpanKind = SpanKind.INTERNAL
    ) -> Span:
        """A span is a child of its turn. A turn is a child of whatever span the caller is in."""
        turn = self._turns.get(session)
        attributes = {"gen_ai.operation.name": operation} | (
            {"gen_ai.conversation.id": session} if session else {}
        )
        parent = trace.set_span_in_context(turn) if turn else None
        return self._tracer.start_span(f"{operation} {subject}".strip(), parent, kind, attributes)

    def _quote(self, span: Span, attribute: str, text: str) -> None:
        """Put part of the conversation in a span, without the secrets in it."""
        credentials = self._ctx.find(Credentials)
        span.set_attribute(attribute, credentials.mask(text) if credentials else text)

    def _turn_started(self, event: TurnStarted) -> None:
        self._turns[event.agent.id] = span = self._start("invoke_agent", "", event.agent.id)
        _set_model(span, event.agent.model)

    def _turn_ended(self, event: TurnEnded) -> None:
        for call in [call for call in self._calls if call.trace.pause]:
            self._calls.pop(call).end()  # Its result may come in another process.
        if span := self._turns.pop(event.agent.id, None):
            _set_ending(span, event.reply.reason, event.reply.usage)
            if event.reply.reason not in ("completed", "paused", "stopped"):
                _fail(span, event.reply.reason)
            span.end()

    async def _request(self, event: Stream, next: Next[Stream, Completion]) -> Completion:
        request = event.request
        span = self._start("chat", request.model_name, event.session, SpanKind.CLIENT)
        _set_model(span, request.model)
        span.set_attribute("gen_ai.request.stream", True)
        for name, value in request.settings.given().items():
            if name in _SETTINGS:
                span.set_attribute(f"gen_ai.request.{name}", value)
        if self._content:
            self._quote(
                span, "gen_ai.system_instructions", _json([{"type": "text", "content": request.system}])
            )
            self._quote(span, "gen_ai.input.messages", _json([*map(_message, request.messages)]))
        # An exception's text may quote the conversation, so only its type is recorded.
        with trace.use_span(span, end_on_exit=True, record_exception=False, set_status_on_exception=False):
            try:
                reply = await next(event)
            except Exception as error:
                _fail(span, type(error).__name__)
                raise
            _set_ending(span, reason := _finish_reason(reply), reply.usage)
            if self._content:
                said = {"role": "assistant", "parts": _parts(reply.content), "finish_reason": reason}
                self._quote(span, "gen_ai.output.messages", _json([said]))
            return reply

    def _call_span(self, call: Call) -> Span:
        span = self._start(
            "execute_tool", call.name if call.tool else "", call.agent.id if call.agent else None
        )
        span.set_attributes({"gen_ai.tool.call.id": call.call_id, "gen_ai.tool.type": "function"})
        if call.tool:
            span.set_attribute("gen_ai.tool.name", call.name)
        if self._content:
            self._quote(span, "gen_ai.tool.call.arguments", call.json)
        return span

    async def _execute(self, event: Execute, next: Next[Execute, Outcome]) -> Outcome:
        """The span is current while the tool runs. It ends with the result, which policies have then seen."""
        call = event.call
        span = self._calls.get(call) or self._call_span(call)
        if not call.background:  # A job's result is only that it has started.
            self._calls[call] = span
        with trace.use_span(span, call.background, record_exception=False, set_status_on_exception=False):
            return await next(event)

    def _finished(self, event: Finished) -> None:
        span = self._calls.pop(event.call, None) or self._call_span(event.call)
        if event.result.is_error:
            denied = any(decision.verdict == "deny" for decision in event.result.decisions)
            _fail(span, "denied" if denied else "tool_error")
        if self._content:
            self._quote(span, "gen_ai.tool.call.result", text_of(event.result.content))
        span.end()

    def _end_all(self) -> None:
        for span in [*self._calls.values(), *self._turns.values()]:
            span.end()


def _set_model(span: Span, model: str) -> None:
    provider, _, name = model.partition("/")
    span.set_attributes({"gen_ai.provider.name": provider, "gen_ai.request.model": name})


def _finish_reason(reply: Completion) -> str:
    """Return the conventions' word for why a reply ended."""
    if reply.finish == "stop" and any(type(block) is ToolCall for block in reply.content):
        return "tool_call"
    return "content_filter" if reply.finish == "refusal" else reply.finish


def _set_ending(span: Span, reason: str, usage: Usage) -> None:
    span.set_attributes(
        {
            "gen_ai.response.finish_reasons": [reason],
            "gen_ai.usage.input_tokens": usage.input,
            "gen_ai.usage.output_tokens": usage.output,
            "gen_ai.usage.cache_read.input_tokens": usage.cache_read,
            "gen_ai.usage.cache_creation.input_tokens": usage.cache_write,
        }
    )


def _fail(span: Span, kind: str) -> None:
    span.set_status(StatusCode.ERROR)
    span.set_attribute("error.type", kind)


def _message(message: Message) -> dict[str, object]:
    if isinstance(message, ToolResult):
        part = {"type": "tool_call_response", "id": message.call_id, "response": text_of(message.content)}
        return {"role": "tool", "parts": [part]}
    return {
        "role": "assistant" if isinstance(message, AssistantMessage) else "user",
        "parts": _parts(message.content),
    }


def _parts(blocks: Iterable[Content | ReplyBlock]) -> list[dict[str, object]]:
    return [
        {
            "type": "tool_call",
            "id": block.call_id,
            "name": block.name,
            "arguments": msgspec.Raw(block.arguments),
        }
        if isinstance(block, ToolCall)
        else {"type": block.__struct_config__.tag, "content": block.text}
        for block in blocks
        if isinstance(block, Text | Reasoning | ToolCall)
    ]


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
