"""A conversation: its turns, one at a time, and what users and plugins send between their steps."""

import contextlib
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, Unpack

import attrs
import msgspec
import trio

from snaffle.kernel import Context, Plugin, SnaffleError, Unloaded, ungroup
from snaffle.plugins.core.agents.answers import AnsweringLoop, Form
from snaffle.plugins.core.agents.feed import Feed
from snaffle.plugins.core.agents.inbox import Inbox, content_of
from snaffle.plugins.core.agents.offer import Offer
from snaffle.plugins.core.agents.opening import check_keywords
from snaffle.plugins.core.agents.run import Run
from snaffle.plugins.core.agents.steps import Spine, Steps
from snaffle.plugins.core.agents.watcher import Watcher
from snaffle.services.agents import Agent, Compact, Input, OnEvent, Reply, RunOptions, TurnStream
from snaffle.services.approval import Answers
from snaffle.services.budget import Budget
from snaffle.services.chat_messages import to_chat
from snaffle.services.content import well_formed
from snaffle.services.cost import SPENDING, spending
from snaffle.services.log import SubagentUsage, TurnOptions, Usage, UserQueued
from snaffle.services.model_settings import ModelSettings
from snaffle.services.roles import check_type
from snaffle.services.sessions import Session
from snaffle.services.store import StoreError
from snaffle.services.streams import OpeningStream

T = TypeVar("T")


class _Receipt(msgspec.Struct, frozen=True):
    """Awaiting it waits until the log is on disk. Unlike a coroutine, it need not be awaited."""

    _stored: Callable[[], Coroutine[Any, Any, None]]

    def __await__(self) -> Generator[Any, None, None]:
        return self._stored().__await__()


class LiveAgent:
    """The default `Agent`."""

    ctx: Context
    scope: Plugin

    def __init__(
        self, spine: Spine, session: Session, model: str, max_steps: int, parent: Agent | None, deps: object
    ) -> None:
        self.session = session
        self.workspace = Path(session.header.workspace)
        self.parent = parent
        self.model = model
        self.deps: Any = deps
        self.last_reply: Reply[Any] | None = None
        self.inbox = Inbox(session)
        self._spine = spine
        self._max_steps = max_steps
        self._reported = len(session.events)
        """How many of the events have had their tokens reported to the parent."""
        self._order = trio.StrictFIFOLock()
        self._stops: list[Callable[[], None]] = []
        """One for each piece of work in the queue. The first is running, or is about to."""

    @property
    def id(self) -> str:
        """The session's id."""
        return self.session.id

    @property
    def busy(self) -> bool:
        """Whether a turn or a compaction is running or waiting."""
        return bool(self._stops)

    @property
    def usage(self) -> Usage:
        """The tokens of the whole session, with its subagents'."""
        return self.session.history.usage + self.session.history.subagent_usage

    @property
    def role(self) -> str:
        """The name of the role that has the conversation."""
        return self.session.history.setup.role

    @property
    def budget(self) -> Budget | None:
        """The most that the whole session may spend."""
        return self.session.history.setup.budget

    def messages(self) -> list[dict[str, Any]]:
        """Return the conversation as chat-completions messages."""
        return to_chat(self.session.history.messages)

    async def run(
        self,
        prompt: Input | UserQueued,
        *,
        output: object = None,
        on_event: OnEvent | None = None,
        key: str | None = None,
        **options: Unpack[RunOptions],
    ) -> Reply[Any]:
        """Run one turn, after any that are ahead of it."""
        form = self._form(output)
        return self._typed(await self._take(self._prepare(prompt, key, form, options, on_event)), form)

    async def resume(
        self,
        answers: Answers,
        *,
        output: object = None,
        on_event: OnEvent | None = None,
        **options: Unpack[RunOptions],
    ) -> Reply[Any]:
        """Go on with a paused turn."""
        if not isinstance(answers, Mapping):
            raise SnaffleError("resume() takes a dict of answers by call id, such as {call.call_id: True}.")
        form = self._form(output, resuming=True)
        run = self._prepare(None, None, form, options, on_event, answers=answers)
        return self._typed(await self._take(run), form)

    def stream(
        self,
        prompt: Input | UserQueued | Answers,
        *,
        output: object = None,
        key: str | None = None,
        **options: Unpack[RunOptions],
    ) -> OpeningStream[TurnStream[Any]]:
        """Run one turn in a task of its own, and yield its events."""
        return OpeningStream(self._stream(prompt, output, key, options))

    @asynccontextmanager
    async def _stream(
        self, prompt: Input | UserQueued | Answers, output: object, key: str | None, options: RunOptions
    ) -> AsyncIterator[TurnStream[Any]]:
        said, answers = (None, prompt) if isinstance(prompt, Mapping) else (prompt, None)
        feed, form = Feed(), self._form(output, resuming=answers is not None)
        run = self._prepare(said, key, form, options, feed.put, feed.pace, answers=answers)
        failures: list[Exception] = []

        async def take() -> None:
            try:
                feed.reply = self._typed(await self._take(run), form)
            except Exception as error:
                failures.append(error)  # Raised later, so that the events before it are not lost.
            finally:
                feed.end()

        try:
            with feed.showing_progress(self):
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(take)
                    yield feed
                    nursery.cancel_scope.cancel()
        except BaseExceptionGroup as group:
            raise ungroup(group) from None
        if failures:
            raise failures[0]

    def steer(self, message: Input) -> Awaitable[None]:
        """Log a user's message for the next step, and start storing it."""
        queued = self.inbox.steer(message)
        self._store_soon(self.session)
        return _Receipt(partial(self._acknowledge, queued))

    def inject(self, context: Input, source: str) -> None:
        """Hold a plugin's context for the next step."""
        self.inbox.inject(context, source)

    async def queue(self, prompt: Input) -> UserQueued:
        """Store a prompt for a later `run`."""
        queued = self.inbox.queue(content_of(prompt))
        await self._acknowledge(queued)
        return queued

    async def unqueue(self, seq: int) -> bool:
        """Take back a message that is still waiting."""
        if taken := self.inbox.unqueue(seq):
            await self.session.flush(sync=True)
        return taken

    def stop(self) -> None:
        """End the running turn or compaction."""
        if self._stops:
            self._stops[0]()

    async def compact(self, focus: str = "") -> bool:
        """Ask the `Compact` listeners for a summary, between turns."""
        scope = trio.CancelScope()

        async def ask() -> bool:
            if self.session.history.paused:
                raise SnaffleError(
                    "The turn is paused. Answer its calls or send a message, and then compact."
                )
            with scope:
                if (done := await self.ctx.serial(Compact(self, focus))) is None:
                    raise SnaffleError("No plugin compacts histories. Enable the row `compaction`.")
                return done
            return False

        return await self._in_order("compaction", ask, scope.cancel)

    async def aclose(self) -> None:
        """End the agent's scope, which closes its session."""
        await self.scope.unload()

    def _form(self, output: object, *, resuming: bool = False) -> Form | None:
        if output in (None, str) and resuming and (earlier := self.session.history.options):
            output = earlier.output_schema
        return None if output is None or output is str else Form(output, self._spine.llm)

    def _typed(self, reply: Reply[Any], form: Form | None) -> Reply[Any]:
        if form:
            self.last_reply = reply = form.typed(reply)
        return reply

    def _prepare(
        self,
        prompt: Input | UserQueued | None,
        key: str | None,
        form: Form | None,
        options: RunOptions,
        on_event: OnEvent | None,
        pace: Callable[[], Awaitable[None]] | None = None,
        answers: Answers | None = None,
    ) -> Run:
        if self.ctx.closed:
            raise Unloaded(
                f"This agent is closed. To go on, open it again: harness.agent(session={self.id!r})."
            )
        check_type("on_event", on_event, Callable | None, "a function")
        if inspect.iscoroutinefunction(on_event):
            raise SnaffleError("on_event must be a plain def. To await between events, use agent.stream().")
        if key is not None and not (isinstance(key, str) and key == well_formed(key)):
            raise SnaffleError(f"A key is a string, not {key!r}.")
        queued, content = (prompt.seq, prompt.content) if isinstance(prompt, UserQueued) else (None, prompt)
        check_keywords(options, RunOptions)
        check_type("settings", settings := options.get("settings"), ModelSettings | None, "a ModelSettings")
        check_type("budget", budget := options.get("budget"), Budget | None, "a Budget")
        if answers is not None and (earlier := self.session.history.options):
            settings = settings or earlier.settings
        logged = TurnOptions(settings, form.shape.schema if form else None) if form or settings else None
        steps = partial(self._steps, form, settings)
        return Run(
            self,
            self.inbox,
            steps,
            self._spine.mask,
            content_of(content) if answers is None else (),  # type: ignore[arg-type]
            key,
            queued,
            on_event,
            pace,
            options=logged,
            budget=budget,
            answers=answers,
        )

    def _steps(self, form: Form | None, settings: ModelSettings | None, watcher: Watcher) -> Steps:
        spine = self._spine
        offer = Offer(self.session.history, settings, form, partial(spine.tools.schemas, self))
        if form:
            spine = attrs.evolve(spine, loop=AnsweringLoop(spine.loop, form, spine.mask))
        return Steps(self, spine, self.inbox, self._max_steps, self._report_usage, watcher, offer)

    async def _take(self, run: Run) -> Reply:
        if not (self.busy and run.queued is None and run.answers is None):
            return await self._in_order("turn", run.take, run.stop)
        run.queued = self.inbox.queue(run.prompt, run.key).seq
        self._store_soon(self.session)
        try:
            return await self._in_order("turn", run.take, run.stop)
        finally:
            if self.inbox.unqueue(run.queued):  # Its caller gave up waiting, or its key had been run.
                self._store_soon(self.session)

    async def _in_order(self, label: str, work: Callable[[], Awaitable[T]], stop: Callable[[], None]) -> T:
        self._stops.append(stop)
        try:
            with self.ctx.call(label):
                async with self._order:
                    return await work()
        finally:
            self._stops.remove(stop)
            self._report_usage()

    async def _acknowledge(self, queued: UserQueued) -> None:
        """Wait until a message is on disk. If that fails its sender is told so, and it is taken back."""
        try:
            await self.session.flush(sync=True)
        except StoreError:
            self.inbox.unqueue(queued.seq)
            raise

    def _store_soon(self, session: Session) -> None:
        """Store a log without making the caller wait. What fails here is tried again by the next flush."""

        async def store() -> None:
            with contextlib.suppress(StoreError):
                await session.flush()

        with contextlib.suppress(Unloaded):  # Closing the session stores it.
            self.ctx.spawn(store)

    def _report_usage(self) -> None:
        """Log what this agent has used since the last time in each of its ancestors' sessions."""
        if not (ancestor := self.parent):
            return
        events = self.session.events
        new, self._reported = events.select(*SPENDING, after=self._reported), len(events)
        spent = [spend for spend in spending(new, self.model) if not spend.subagent]
        while ancestor and spent:
            with contextlib.suppress(StoreError):  # It has been closed.
                for spend in spent:
                    ancestor.session.append(SubagentUsage(self.id, spend.usage, spend.model), "agent")
            self._store_soon(ancestor.session)
            ancestor = ancestor.parent
