"""Feeds a turn to a front end that speaks AG-UI. It needs the extra `ag-ui`.

@app.post("/agent")
async def agent(input: RunAgentInput, user: User) -> Response:
    return respond(harness.agent(session=f"{user.id}-{input.thread_id}", create=True), input)
"""

import base64
import logging
import uuid
from collections.abc import AsyncGenerator, Collection, Iterator
from contextlib import AbstractAsyncContextManager, aclosing
from typing import Any, Literal, Unpack, get_args

import msgspec
from starlette.responses import StreamingResponse
from starlette.types import Send

from snaffle.aio.harness import OpeningAgent
from snaffle.kernel import ConfigError, SnaffleError, suggest
from snaffle.services.agents import Input, Reply, RunOptions
from snaffle.services.approval import Answer, Answers, NotPending
from snaffle.services.content import Text
from snaffle.services.llm import ReasoningDelta, Retrying, TextDelta
from snaffle.services.log import AssistantMessage, Pending, ToolCalled, ToolResult
from snaffle.services.roles import check_type
from snaffle.services.streams import StreamEvent, ToolProgress
from snaffle.support.extras import require

require("ag-ui", "ag_ui")

from ag_ui import core as ui  # noqa: E402
from ag_ui.encoder import EventEncoder  # noqa: E402

Detail = Literal["tools", "reasoning", "errors"]
"""What a front end is sent only if you ask: tools' calls and results, the reasoning, and errors' texts."""


class BadInput(SnaffleError):
    """A front end sent what cannot be run. The message is safe to show it."""


class Encoder:
    """Turns one run's events into AG-UI's. Use it where `respond` does not fit, as under trio.

    Send what `start` yields, then what `encode` yields for each event, and then `finish` or `fail`.
    """

    def __init__(self, thread_id: str, run_id: str, *, show: Collection[Detail] = ()) -> None:
        for unknown in set([show] if isinstance(show, str) else show) - set(get_args(Detail)):
            raise ConfigError(f'show cannot take "{unknown}".{suggest(unknown, get_args(Detail))}')
        self._ids: dict[str, Any] = {"thread_id": thread_id, "run_id": run_id}
        self._show = show
        self._message = _new_id()
        """The id of the reply that is being written."""
        self._in_text = False
        self._reasoning: str | None = None
        self._last_text = ""

    def start(self) -> Iterator[ui.BaseEvent]:
        """Open the run."""
        yield ui.RunStartedEvent(**self._ids)

    def encode(self, event: StreamEvent) -> Iterator[ui.BaseEvent]:
        """Yield what the front end may see of an event, which is often nothing."""
        match event:
            case TextDelta():
                yield from self._text(event.text)
            case ReasoningDelta() if event.text and "reasoning" in self._show:
                if not self._reasoning:
                    self._reasoning = id = _new_id()
                    yield ui.ReasoningStartEvent(message_id=id)
                    yield ui.ReasoningMessageStartEvent(message_id=id, role="reasoning")
                yield ui.ReasoningMessageContentEvent(message_id=self._reasoning, delta=event.text)
            case Retrying():  # AG-UI cannot take text back, so the page is told which message is void.
                void = self._message if self._in_text else None
                yield from self._close()
                if void:
                    yield ui.CustomEvent(name="snaffle.discard", value={"messageId": void})
            case AssistantMessage():
                self._last_text = _text_of(event)
                if not self._in_text:  # Its provider does not stream.
                    yield from self._text(self._last_text)
                yield from self._close()
            case ToolCalled() if "tools" in self._show and not event.parent:
                arguments = msgspec.json.encode(event.arguments).decode()
                yield ui.ToolCallStartEvent(tool_call_id=event.call_id, tool_call_name=event.name)
                yield ui.ToolCallArgsEvent(tool_call_id=event.call_id, delta=arguments)
                yield ui.ToolCallEndEvent(tool_call_id=event.call_id)
            case ToolProgress() if "tools" in self._show:
                value = {"toolCallId": event.call_id, "delta": event.text}
                yield ui.CustomEvent(name="snaffle.progress", value=value)
            case ToolResult() if "tools" in self._show and not event.parent:
                yield ui.ToolCallResultEvent(
                    message_id=_new_id(), tool_call_id=event.call_id, content=_text_of(event), role="tool"
                )

    def finish(self, reply: Reply[Any], *, typed: bool = False) -> Iterator[ui.BaseEvent]:
        """End the run. If it was `typed`, by `output=`, the answer is its result."""
        if reply.reason == "completed" and not typed and reply.text != self._last_text:
            yield from self._text(reply.text)  # A tool gave the answer.
        yield from self._close()
        if reply.reason == "completed":
            yield ui.RunFinishedEvent(**self._ids, result=msgspec.json.decode(reply.text) if typed else None)
        elif reply.reason == "paused":
            waits = ui.RunFinishedInterruptOutcome(interrupts=[*map(self._interrupt, reply.pending)])
            yield ui.RunFinishedEvent(**self._ids, outcome=waits)
        elif reply.reason == "stopped":
            yield ui.RunFinishedEvent(**self._ids, outcome=ui.RunFinishedCancelledOutcome())
        else:
            detail = reply.detail if "errors" in self._show else ""
            yield ui.RunErrorEvent(message=detail or "The reply was cut short.", code=reply.reason)

    def fail(self, error: Exception) -> Iterator[ui.BaseEvent]:
        """End a run that raised."""
        yield from self._close()
        shown = "errors" in self._show or isinstance(error, BadInput)
        yield ui.RunErrorEvent(message=str(error) if shown else "The agent could not answer.", code="error")

    def _text(self, text: str) -> Iterator[ui.BaseEvent]:
        if text:
            yield from self._end_reasoning()
            if not self._in_text:
                self._in_text = True
                yield ui.TextMessageStartEvent(message_id=self._message, role="assistant")
            yield ui.TextMessageContentEvent(message_id=self._message, delta=text)

    def _end_reasoning(self) -> Iterator[ui.BaseEvent]:
        if id := self._reasoning:
            self._reasoning = None
            yield ui.ReasoningMessageEndEvent(message_id=id)
            yield ui.ReasoningEndEvent(message_id=id)

    def _close(self) -> Iterator[ui.BaseEvent]:
        yield from self._end_reasoning()
        if self._in_text:
            yield ui.TextMessageEndEvent(message_id=self._message)
        self._message, self._in_text = _new_id(), False

    def _interrupt(self, pending: Pending) -> ui.Interrupt:
        if pending.question is not None:
            return ui.Interrupt(id=pending.call_id, reason="input_required", message=pending.question)
        if "tools" not in self._show:
            return ui.Interrupt(id=pending.call_id, reason="confirmation")
        id = pending.call_id
        return ui.Interrupt(id=id, reason="tool_call", tool_call_id=id, message=pending.reason)


def respond(
    agent: OpeningAgent,
    input: ui.RunAgentInput,
    *,
    output: Any = str,
    show: Collection[Detail] = (),
    approvals: bool = False,
    **options: Unpack[RunOptions],
) -> StreamingResponse:
    """Return a Starlette or FastAPI response that opens `agent`, streams one turn and closes it.

    The turn answers the input's last message. The rest of what the front end sends, such as earlier messages
    and tools, is ignored, as the session has the true history. An input may answer the questions of a paused
    turn and, only with `approvals`, approve its calls. A client that goes away stops the turn.
    """
    check_type("respond()", agent, AbstractAsyncContextManager, "harness.agent(...) with no await")
    check_type("respond()", input, ui.RunAgentInput, "a RunAgentInput, such as RunAgentInput(**body)")
    encoder = Encoder(input.thread_id, input.run_id, show=show)

    async def batches() -> AsyncGenerator[Iterator[ui.BaseEvent]]:
        yield encoder.start()
        try:
            prompt = _answers(input, approvals) if input.resume else _prompt(input)
            async with agent as opened, opened.stream(prompt, output=output, **options) as events:
                while batch := await events.receive_all():
                    yield (each for event in batch for each in encoder.encode(event))
            assert events.reply, "a turn that does not raise has a reply"
            # Only now, as the front end may send its next run at once, and that needs the session.
            yield encoder.finish(events.reply, typed=output is not str)
        except Exception as error:
            if not isinstance(error, BadInput | NotPending):
                logging.getLogger("snaffle").error("The run %r failed.", input.run_id, exc_info=error)
            yield encoder.fail(error)

    async def body() -> AsyncGenerator[str]:
        async with aclosing(batches()) as source:
            async for batch in source:
                if text := "".join(map(EventEncoder().encode, batch)):
                    yield text

    return _ClosingResponse(body(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})


class _ClosingResponse(StreamingResponse):
    """Starlette leaves a generator to the collector if its client goes, which would keep the session open."""

    async def stream_response(self, send: Send) -> None:
        async with aclosing(self.body_iterator):  # type: ignore[type-var]
            await super().stream_response(send)


def _prompt(input: ui.RunAgentInput) -> Input:
    if not (input.messages and isinstance(last := input.messages[-1], ui.UserMessage)):
        raise BadInput("The last message must be the user's.")
    return last.content if isinstance(last.content, str) else [*map(_part, last.content)]


def _part(part: Any) -> str | bytes:
    if isinstance(part, ui.TextPart):
        return part.text
    if not (isinstance(part, ui.ImagePart | ui.DocumentPart) and isinstance(part.source, ui.DataSource)):
        raise BadInput("A message may hold text, and images or PDFs as inline data.")
    try:
        return base64.b64decode(part.source.value)
    except ValueError:
        raise BadInput("An attachment is not valid base64.") from None


def _answers(input: ui.RunAgentInput, approvals: bool) -> Answers:
    answers: dict[str, Answer | bool | str] = {}
    for entry in input.resume or ():
        payload: Any = entry.payload.get("approved") if isinstance(entry.payload, dict) else entry.payload
        if entry.status == "cancelled":
            answers[entry.interrupt_id] = False
        elif isinstance(entry.payload, str) or payload is False or (payload is True and approvals):
            answers[entry.interrupt_id] = payload
        elif payload is True:
            raise BadInput("Calls cannot be approved from here.")
        else:
            raise BadInput(
                'Answer a question with a string, and an approval with {"approved": true} or false.'
            )
    return answers


def _text_of(message: AssistantMessage | ToolResult) -> str:
    return "".join(block.text for block in message.content if type(block) is Text)


def _new_id() -> str:
    return str(uuid.uuid4())
