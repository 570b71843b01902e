"""One turn: ask the model, run the tools that it calls, and repeat until it answers."""

import io
import time
from collections.abc import Awaitable, Callable, Sequence

import attrs
import msgspec
import trio

from snaffle.kernel import ungroup
from snaffle.plugins.core.loop.inbox import Inbox
from snaffle.plugins.core.loop.progress import ENDINGS, Progress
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
from snaffle.services.content import Content, ReplyBlock, Text, ToolCall, well_formed
from snaffle.services.lines import BadEvent
from snaffle.services.llm import Chunk, Llm, ModelError, Retrying, TextDelta
from snaffle.services.log import (
    AssistantMessage,
    PromptSnapshot,
    RequestRetry,
    SessionEvent,
    StepStart,
    ToolResult,
    TurnEnd,
    TurnStart,
    UserMessage,
)
from snaffle.services.prompt import Prompt
from snaffle.services.sessions import Sending
from snaffle.services.tools import Call, Tools


@attrs.frozen
class Spine:
    llm: Llm
    tools: Tools
    prompt: Prompt


@attrs.define(eq=False)
class Turn:
    _agent: Agent
    _spine: Spine
    _inbox: Inbox
    _max_steps: int
    _on_event: OnEvent | None
    _pace: Callable[[], Awaitable[None]] | None = None
    """Waits until whoever reads the events is ready for another step's."""
    _scope: trio.CancelScope = attrs.field(init=False, factory=trio.CancelScope)
    _stopped: bool = attrs.field(init=False, default=False)
    _observer_error: Exception | None = attrs.field(init=False, default=None)
    _partial: io.StringIO = attrs.field(init=False, factory=io.StringIO)

    def stop(self) -> None:
        self._stopped = True
        self._scope.cancel()

    async def _steps(self) -> TurnEnd:
        agent = self._agent
        for _ in range(self._max_steps):
            self._inbox.read()
            if reason := await agent.ctx.serial(PreStep(agent)):
                return TurnEnd("stopped", well_formed(str(reason)))
            self._inbox.read()
            try:
                message = await self._ask_model()
            except ModelError as error:
                if await agent.ctx.serial(StepFailed(agent, error)):
                    continue
                raise
            if calls := [block for block in message.content if type(block) is ToolCall]:
                for batch in self._spine.tools.batches(calls, agent):
                    await self._run_tools(batch)
            elif not self._inbox.steered:
                return ENDINGS[message.finish]
        return TurnEnd("step-limit", f"The turn reached its limit of {self._max_steps} steps.")

    async def run(self, prompt: tuple[Content, ...], key: str | None) -> Reply:
        session = self._agent.session
        progress = Progress.under(key, prompt, session)
        if progress.finished:
            await session.flush(sync=True)  # The last attempt may have failed at just this.
            return progress.reply()
        session.on_stored = self._observe
        try:
            reply = await self._turn(key, progress)
            # Steering that came while the turn's end was being stored is owed an answer too.
            while self._inbox.steered and reply.reason == "completed" and not self._stopped:
                self._scope = trio.CancelScope()
                reply = await self._turn(key, progress)
        finally:
            session.on_stored = None
        if self._observer_error:
            raise self._observer_error
        return reply

    async def _turn(self, key: str | None, progress: Progress) -> Reply:
        """However the steps end, every call gets its result and the turn gets its end, on disk."""
        agent, session = self._agent, self._agent.session
        first = len(session.events)
        session.append(TurnStart(session.history.turn + 1, key), "agent")
        end = TurnEnd("stopped")
        try:
            self._inbox.read()
            if not progress.asked:
                session.append(UserMessage(progress.prompt), "user")
            elif reminder := progress.reminder(session.history):
                session.append(reminder, "agent")
            agent.ctx.emit(TurnStarted(agent))
            progress.add(session.events[first:])
            first = len(session.events)
            with self._scope:
                end = progress.answered or await self._steps()
        except Exception as error:
            end = TurnEnd("error", well_formed(str(error) or repr(error)))
            raise
        finally:
            session.answer_open_calls("The turn ended")
            self._inbox.read()
            session.append(end, "agent")
            progress.add(session.events[first:])
            try:
                await session.flush(sync=True)
            finally:
                agent.ctx.emit(TurnEnded(agent, reply := progress.reply()))
        return reply

    async def _ask_model(self) -> AssistantMessage:
        agent, prompt = self._agent, self._spine.prompt
        session, history = agent.session, agent.session.history
        if not history.holds(
            offer := PromptSnapshot(agent.model, prompt.sections(agent), prompt.tools(agent))
        ):
            session.append(offer, "agent")
        session.append(StepStart(history.step + 1), "agent")
        sending = Sending(session, history.request(), "agent")
        await session.flush()
        if self._pace:
            await self._pace()
        started, self._partial = time.perf_counter(), io.StringIO()
        try:
            reply = await self._spine.llm.stream(
                sending.request, self._on_chunk, session=session.id, on_send=sending
            )
        except BaseException as error:
            if not isinstance(error, Exception) and (text := well_formed(self._partial.getvalue())).strip():
                session.append(AssistantMessage((Text(text),), sending.request.model, "stopped"), "model")
            raise
        seconds = round(time.perf_counter() - started, 6)
        content = self._with_unique_ids(reply.content)
        return session.append(
            AssistantMessage(content, sending.request.model, reply.finish, reply.usage, seconds), "model"
        )

    def _with_unique_ids(self, content: Sequence[ReplyBlock]) -> tuple[ReplyBlock, ...]:
        history, blocks = self._agent.session.history, list(content)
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
        """Law 20: the calls are on disk first, and each gets one result whatever happens."""
        session, recorded = self._agent.session, 0
        try:
            for call in batch:
                record = call.record()
                try:
                    session.append(record, "model")
                except BadEvent:
                    session.append(msgspec.structs.replace(record, card=None), "model")
                recorded += 1
            await session.flush(sync=True)
            await trio.lowlevel.checkpoint_if_cancelled()
            await self._spine.tools.run_all(batch)
        except BaseExceptionGroup as group:
            raise ungroup(group) from None
        finally:
            for call in batch[:recorded]:
                try:
                    session.append(call.result(), "tool")
                except BadEvent as error:
                    text = Text(well_formed(f"The call ended, but its result is lost. {error}"))
                    session.append(ToolResult(call.call_id, call.name, True, (text,)), "tool")

    def _on_chunk(self, chunk: Chunk) -> None:
        agent = self._agent
        if type(chunk) is TextDelta:
            self._partial.write(chunk.text)
        elif type(chunk) is Retrying:
            self._partial = io.StringIO()
            agent.session.append(RequestRetry(chunk.attempt, chunk.delay, well_formed(chunk.reason)), "agent")
        if agent.ctx.listening(Streamed):
            agent.ctx.emit(Streamed(agent, chunk))
        if self._on_event:
            self._observe(chunk)

    def _observe(self, event: SessionEvent | Chunk) -> None:
        """An `on_event` that raises stops the turn in good order, and `run` then raises its error."""
        if self._on_event:
            try:
                self._on_event(event)
            except Exception as error:
                self._on_event, self._observer_error = None, error
                self.stop()
