"""What a loop can do in a turn, and the logging that makes laws 19 and 20 hold whatever it does."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NoReturn

import attrs
import msgspec
import trio

from snaffle.kernel import SnaffleError
from snaffle.plugins.core.agents.draft import Draft
from snaffle.plugins.core.agents.inbox import Inbox
from snaffle.plugins.core.agents.tally import CUT, ENDINGS
from snaffle.plugins.core.agents.watcher import Watcher
from snaffle.services.agents import Agent, PreStep, StepFailed, Streamed
from snaffle.services.approval import Answer
from snaffle.services.content import ReplyBlock, Text, ToolCall, well_formed
from snaffle.services.lines import encode
from snaffle.services.llm import Chunk, ContextOverflow, Llm, ModelError, Retrying
from snaffle.services.log import (
    AssistantMessage,
    Discarded,
    EndReason,
    PromptSnapshot,
    RequestRetry,
    Section,
    StepStart,
    ToolResult,
    TurnEnd,
    Usage,
    UserMessage,
)
from snaffle.services.loop import Loop
from snaffle.services.prompt import Prompt
from snaffle.services.sessions import Sending
from snaffle.services.tools import Tools

_GO_ON = Text("Go on.")


@attrs.frozen
class Spine:
    """The services that a turn runs on."""

    llm: Llm
    tools: Tools
    prompt: Prompt
    loop: Loop
    mask: Callable[[str], str]
    """Hides the secrets in an error's text."""


@attrs.define(eq=False)
class Steps:
    """The `Turn` that a loop is handed."""

    agent: Agent
    _spine: Spine
    _inbox: Inbox
    _max_steps: int
    _report_usage: Callable[[], None]
    _watcher: Watcher
    offer: Callable[[PromptSnapshot], PromptSnapshot] = lambda snapshot: snapshot
    """Adds what is this run's own to each request, before that is logged."""
    _scope: trio.CancelScope = attrs.field(init=False, factory=trio.CancelScope)
    _ending: TurnEnd | None = attrs.field(init=False, default=None)
    _last: AssistantMessage | None = attrs.field(init=False, default=None)
    _recalled: AssistantMessage | None = attrs.field(init=False, default=None)
    _taken: int = attrs.field(init=False, default=0)
    _free: bool = attrs.field(init=False, default=True)
    _over: bool = attrs.field(init=False, default=False)

    async def take_all(
        self,
        first: Sequence[ToolCall],
        recalled: AssistantMessage | None,
        answers: Mapping[str, Answer | str],
    ) -> TurnEnd:
        """Run the loop until nothing is unanswered, and say how that ended.

        A resumed turn makes the calls `first` again, or its first step returns the `recalled` reply.
        One that was paused takes up its calls with the `answers`.
        """
        self._recalled, history = recalled, self.agent.session.history
        with self._scope:
            try:
                if history.paused:
                    await self._run(
                        [c for c in history.unanswered.values() if c.call_id in history.paused], answers
                    )
                elif first:
                    again = self._with_unique_ids(first)
                    message = self.agent.session.append(AssistantMessage(again, self.agent.model), "agent")
                    await self.run_tools(message.calls)
                await self._spine.loop.run(self)
                while self._inbox.steered and self._last:
                    self._last = None  # A loop that asks nothing more must not be run for ever.
                    await self._spine.loop.run(self)
            finally:
                self._over = True
        return self._ending or ENDINGS[self._last.finish if self._last else "stop"]

    async def ask_model(self) -> AssistantMessage:
        """Take one step, or more if a `StepFailed` listener mends a failure."""
        agent = self.agent
        with self._alone("ask_model"):
            if message := self._recalled:
                self._last, self._recalled = message, None
                return message
            agent.session.answer_open_calls("The loop went on")
            while True:
                if self._taken >= self._max_steps:
                    await self.end("step-limit", f"The turn reached its limit of {self._max_steps} steps.")
                self._taken += 1
                self._inbox.read()
                if why := await agent.ctx.serial(PreStep(agent)):
                    end = why if isinstance(why, TurnEnd) else TurnEnd("stopped", str(why))
                    await self.end(end.reason, end.detail)
                self._inbox.read()
                try:
                    self._last = message = await self._request()
                    break
                except ModelError as error:
                    if not await agent.ctx.serial(StepFailed(agent, error)):
                        raise
                finally:
                    self._report_usage()
            if message.finish == "refusal" and message.calls:
                agent.session.answer_open_calls("The reply was refused")
                await self.end("refusal", ENDINGS["refusal"].detail)
            return message

    async def run_tools(self, calls: Sequence[ToolCall]) -> Sequence[ToolResult]:
        """Run calls that have no result yet. `Tools` logs each, with exactly one result."""
        session, ids = self.agent.session, [call.call_id for call in calls]
        with self._alone("run_tools"):
            if len(session.history.unanswered.keys() & ids) != len(ids):
                raise SnaffleError("run_tools() takes calls of the model's latest reply, each only once.")
            return await self._run(calls, {})

    async def end(self, reason: EndReason = "completed", detail: str = "") -> NoReturn:
        """End the turn by cancelling the loop, which no `except Exception` in it can then swallow."""
        ending = TurnEnd(reason, self._spine.mask(well_formed(detail)))
        encode(ending)  # A reason that the log cannot hold is the loop's error.
        self._ending = self._ending or ending
        self._scope.cancel()
        await trio.sleep_forever()

    async def _run(
        self, calls: Sequence[ToolCall], answers: Mapping[str, Answer | str]
    ) -> Sequence[ToolResult]:
        """Run calls, and end the turn if one of the reply's is put off or has given the answer."""
        history = self.agent.session.history
        results = await self._spine.tools.run_calls(calls, self.agent, answers)
        if history.paused:
            names = ", ".join(dict.fromkeys(call.name for call in history.pending))
            await self.end("paused", f"The turn waits for an answer about {names}.")
        of_reply = itertools.takewhile(
            lambda message: type(message) is ToolResult, reversed(history.messages)
        )
        if any(type(each) is ToolResult and each.ends_turn for each in of_reply) and not self._inbox.steered:
            await self.end()
        return results

    @contextlib.contextmanager
    def _alone(self, method: str) -> Iterator[None]:
        if self._over or not self._free:
            raise SnaffleError(f"{method}() was called during another call on the turn, or after its end.")
        self._free = False
        try:
            yield
        finally:
            self._free = True

    async def _request(self) -> AssistantMessage:
        agent, draft, mask = self.agent, Draft(), self._spine.mask
        session = agent.session
        sending = self._log_request()
        await session.flush()
        await self._watcher.caught_up()

        def discard(usage: Usage) -> None:
            if usage != Usage():
                session.append(Discarded(sending.request.model, usage), "agent")

        def on_chunk(chunk: Chunk) -> None:
            draft.add(chunk)
            if type(chunk) is Retrying:
                discard(chunk.usage)
                chunk = msgspec.structs.replace(chunk, reason=mask(well_formed(chunk.reason)))
                session.append(RequestRetry(chunk.attempt, chunk.delay, chunk.reason), "agent")
            if agent.ctx.listening(Streamed):
                agent.ctx.emit(Streamed(agent, chunk))
            self._watcher.show(chunk)

        started = time.perf_counter()
        try:
            reply = await self._spine.llm.stream(
                sending.request, on_chunk, session=session.id, on_send=sending
            )
        except BaseException as error:
            if isinstance(error, ModelError):
                discard(error.usage)
            # A reply to a request that did not fit was made from only part of it.
            if not isinstance(error, ContextOverflow) and (content := draft.content()):
                seconds = round(time.perf_counter() - started, 6)
                cut = AssistantMessage(content, sending.request.model, "stopped", seconds=seconds)
                self._last = session.append(cut, "model")
            raise
        seconds = round(time.perf_counter() - started, 6)
        content = self._with_unique_ids(reply.content)
        return session.append(
            AssistantMessage(content, sending.request.model, reply.finish, reply.usage, seconds), "model"
        )

    def _log_request(self) -> Sending:
        """Law 19: all that the next request holds is appended to the log."""
        agent, prompt = self.agent, self._spine.prompt
        session, history = agent.session, agent.session.history
        if type(last := history.messages[-1]) is AssistantMessage:
            # Providers refuse a request that ends in a reply, or take it as the start of their own.
            session.append(UserMessage((_GO_ON if last.finish != "stopped" else CUT,)), "agent")
        sections = tuple(map(_checked, prompt.sections(agent)))
        offer = PromptSnapshot(agent.model, sections, self._spine.tools.narrowed(agent, prompt.tools(agent)))
        if not history.holds(offer := self.offer(offer)):
            session.append(offer, "agent")
        session.append(StepStart(history.step + 1), "agent")
        return Sending(session, history.request(), "agent")

    def _with_unique_ids(self, content: Sequence[ReplyBlock]) -> tuple[ReplyBlock, ...]:
        history, blocks = self.agent.session.history, list(content)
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


def _checked(section: Section) -> Section:
    if not isinstance(section.text, str):
        raise SnaffleError(
            f'The prompt section "{section.name}" of {section.owner} gave a value of type'
            f" {type(section.text).__name__}. It must give a string or None, and cannot be async."
        )
    text = well_formed(section.text)
    return section if text is section.text else Section(section.name, text, section.owner)
