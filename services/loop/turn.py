"""One turn: ask the model, run the tools that it calls, and repeat until it answers."""

import time
from collections.abc import Sequence

import attrs
import msgspec
import trio

from snaffle.kernel import ungroup
from snaffle.services.agents import (
    Agent,
    OnEvent,
    PreStep,
    Reply,
    StepFailed,
    Streamed,
    TurnEnded,
    TurnStarted,
)
from snaffle.services.content import Block, Content, Text, ToolCall, text_of, well_formed
from snaffle.services.llm import Chunk, Llm, ModelError, Request, Retrying, TextDelta
from snaffle.services.log import (
    AssistantMessage,
    EndReason,
    FinishReason,
    PromptSnapshot,
    RequestRetry,
    SessionEvent,
    StepStart,
    TurnEnd,
    TurnStart,
    Usage,
    UserMessage,
)
from snaffle.services.prompt import Prompt
from snaffle.services.tools import Call, Tools

Inbox = list[tuple[tuple[Content, ...], str]]
"""Messages for the next step, each with its source."""

_ENDINGS: dict[FinishReason, TurnEnd] = {
    "stop": TurnEnd("completed"),
    "length": TurnEnd("token-limit", "The reply was cut at the model's token limit."),
    "refusal": TurnEnd("refusal", "The model refused."),
    "stopped": TurnEnd("stopped"),
}
_UNFINISHED: set[EndReason] = {"interrupted", "error", "stopped"}


@attrs.frozen
class Spine:
    llm: Llm
    tools: Tools
    prompt: Prompt


class Turn:
    def __init__(
        self, agent: Agent, spine: Spine, inbox: Inbox, max_steps: int, on_event: OnEvent | None
    ) -> None:
        self._agent = agent
        self._ctx = agent.ctx
        self._session = agent.session
        self._spine = spine
        self._inbox = inbox
        self._max_steps = max_steps
        self._on_event = on_event
        self._scope = trio.CancelScope()
        self._observer_error: Exception | None = None
        self._partial: list[str] = []

    def stop(self) -> None:
        self._scope.cancel()

    async def _steps(self) -> TurnEnd:
        for _ in range(self._max_steps):
            if reason := await self._ctx.serial(PreStep(self._agent)):
                return TurnEnd("stopped", reason)
            self._read_inbox()
            try:
                message = await self._ask_model()
            except ModelError as error:
                if await self._ctx.serial(StepFailed(self._agent, error)):
                    continue
                raise
            if calls := [block for block in message.content if type(block) is ToolCall]:
                for batch in self._spine.tools.batches(calls, self._agent):
                    await self._run_tools(batch)
            elif not any(source == "user" for _, source in self._inbox):
                return _ENDINGS[message.finish]
        return TurnEnd("step-limit", f"The turn reached its limit of {self._max_steps} steps.")

    async def run(self, prompt: tuple[Content, ...], key: str | None) -> Reply:
        """However the steps end, every call gets its result and the turn gets its end, on disk."""
        session = self._session
        earlier = _turns_under(key, session.events)
        if earlier and isinstance(end := earlier[-1], TurnEnd) and end.reason not in _UNFINISHED:
            return _reply(earlier, end)
        first = len(session.events)
        session.on_stored = self._observe
        session.append(TurnStart(session.history.turn + 1, key), "agent")
        if not any(isinstance(event, UserMessage) and event.source == "user" for event in earlier):
            self._inbox.append((prompt, "user"))
        self._ctx.emit(TurnStarted(self._agent))
        end = TurnEnd("stopped")
        try:
            self._read_inbox()
            with self._scope:
                end = self._answered(earlier) or await self._steps()
        except Exception as error:
            end = TurnEnd("error", well_formed(str(error) or repr(error)))
            raise
        finally:
            session.answer_open_calls("The turn ended")
            self._read_inbox()
            session.append(end, "agent")
            reply = _reply([*earlier, *session.events[first:]], end)
            try:
                await session.flush(sync=True)
            finally:
                session.on_stored = None
                self._ctx.emit(TurnEnded(self._agent, reply))
        if self._observer_error:
            raise self._observer_error
        return reply

    def _answered(self, earlier: Sequence[SessionEvent]) -> TurnEnd | None:
        """Return the ending of a resumed turn that had all of its answer, and lacked only that."""
        last = self._session.history.messages[-1]
        done = earlier and isinstance(last, AssistantMessage) and last.finish != "stopped"
        return _ENDINGS[last.finish] if done and isinstance(last, AssistantMessage) else None

    def _read_inbox(self) -> None:
        for content, source in self._inbox:
            self._session.append(UserMessage(content), source)
        self._inbox.clear()

    async def _ask_model(self) -> AssistantMessage:
        session, agent, history = self._session, self._agent, self._session.history
        snapshot = agent.model, self._spine.prompt.sections(agent), self._spine.prompt.tools(agent)
        if not (last := history.snapshot) or (last.model, last.sections, last.tools) != snapshot:
            session.append(PromptSnapshot(*snapshot), "agent")
        session.append(StepStart(history.step + 1), "agent")
        request = sent = history.request()
        await session.flush()

        def on_send(outgoing: Request) -> None:
            nonlocal sent
            if outgoing is not sent:
                session.append(history.describe(sent := outgoing), "agent")

        started = time.perf_counter()
        self._partial.clear()
        try:
            reply = await self._spine.llm.stream(request, self._on_chunk, session=session.id, on_send=on_send)
        except BaseException as error:
            if not isinstance(error, Exception) and (text := well_formed("".join(self._partial))):
                session.append(AssistantMessage((Text(text),), sent.model, "stopped"), "model")
            raise
        seconds = round(time.perf_counter() - started, 6)
        content = self._with_unique_ids(reply.content)
        return session.append(
            AssistantMessage(content, sent.model, reply.finish, reply.usage, seconds), "model"
        )

    def _with_unique_ids(self, content: Sequence[Block]) -> tuple[Block, ...]:
        history, blocks = self._session.history, list(content)
        for index, block in enumerate(blocks):
            if type(block) is ToolCall:
                call_id, attempt = block.call_id, 0
                while not call_id or call_id in history.call_ids:
                    call_id = f"call_{history.step}_{index}" + "_" * attempt
                    attempt += 1
                history.call_ids.add(call_id)
                if attempt:
                    blocks[index] = msgspec.structs.replace(block, call_id=call_id)
        return tuple(blocks)

    async def _run_tools(self, batch: Sequence[Call]) -> None:
        session, tools = self._session, self._spine.tools
        for call in batch:
            session.append(call.record(), "model")
        try:
            await session.flush(sync=True)
            await tools.run_all(batch)
        except BaseExceptionGroup as group:
            raise ungroup(group) from None
        finally:
            for call in batch:
                session.append(call.result(), "tool")

    def _on_chunk(self, chunk: Chunk) -> None:
        if type(chunk) is TextDelta:
            self._partial.append(chunk.text)
        elif type(chunk) is Retrying:
            self._partial.clear()
            self._session.append(RequestRetry(chunk.attempt, chunk.delay, chunk.reason), "agent")
        if self._ctx.listening(Streamed):
            self._ctx.emit(Streamed(self._agent, chunk))
        self._observe(chunk)

    def _observe(self, event: SessionEvent | Chunk) -> None:
        """An `on_event` that raises stops the turn in good order, and `run` then raises its error."""
        if self._on_event:
            try:
                self._on_event(event)
            except Exception as error:
                self._on_event, self._observer_error = None, error
                self.stop()


def _turns_under(key: str | None, events: Sequence[SessionEvent]) -> list[SessionEvent]:
    found: list[SessionEvent] = []
    inside = False
    for event in events if key else ():
        inside = event.key == key if isinstance(event, TurnStart) else inside
        if inside:
            found.append(event)
            inside = not isinstance(event, TurnEnd)
    return found


def _reply(events: Sequence[SessionEvent], end: TurnEnd) -> Reply:
    messages = [event for event in events if type(event) is AssistantMessage]
    text = text_of(messages[-1].content) if messages else ""
    return Reply(
        text, end.reason, end.detail, sum((message.usage for message in messages), Usage()), len(messages)
    )
