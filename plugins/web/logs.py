"""Sessions' logs, indexed for showing. One is in memory only while a request or a stream has hold of it."""

import contextlib
import weakref
from collections.abc import Iterable, Sequence

import attrs
import trio

from snaffle.kernel import Context, SnaffleError
from snaffle.plugins.web.activity import Activity
from snaffle.services.lines import title_after
from snaffle.services.log import (
    AssistantMessage,
    Compaction,
    Discarded,
    PromptSnapshot,
    SessionEvent,
    SessionStart,
    StepStart,
    SubagentUsage,
    ToolCalled,
    ToolResult,
    TurnStart,
    Usage,
    UserMessage,
    UserQueued,
    UserUnqueued,
)
from snaffle.services.sessions import Deleted, Logged, Sessions

FOLLOW_SECONDS = 0.1
"""The pause between reads of the store. Our own events come sooner, on the bus."""


@attrs.define
class ToolUse:
    """A call, with its result once it has one."""

    call: ToolCalled
    result: ToolResult | None = None

    @property
    def seconds(self) -> float | None:
        """How long the tool itself ran."""
        return self.result.timings.get("execute") if self.result else None

    @property
    def child(self) -> str | None:
        """The session of the subagent that the call started."""
        value = self.result.value if self.result else None
        session = value.get("session") if isinstance(value, dict) else None
        return session if isinstance(session, str) else None


class Log:
    """A session's events, with what the pages look up in them."""

    def __init__(self, id: str) -> None:
        self.id = id
        self.events: list[SessionEvent] = []
        self.places: list[tuple[int, int]] = []
        """Each event's turn and step."""
        self.uses: dict[int, ToolUse] = {}
        """Under the seq of the call, and of its result."""
        self.open_calls: dict[str, ToolUse] = {}
        self.queued: dict[int, UserQueued] = {}
        """By seq, the messages that are waiting."""
        self.title = self.model = ""
        self.usage = Usage()
        self.context_used = 0
        self.open_step = 0
        """The seq of the `step/start` that has no reply yet."""
        self.problem = ""
        """Why the log cannot be read past these events."""
        self.reading = trio.Lock()
        self._ahead: dict[int, SessionEvent] = {}
        self._place = 0, 0

    @property
    def header(self) -> SessionStart:
        """The first event."""
        header = self.events[0]
        assert isinstance(header, SessionStart)
        return header

    def merge(self, events: Iterable[SessionEvent]) -> None:
        """Take events from the store or from the bus, which overlap and may pass each other."""
        self._ahead.update((event.seq, event) for event in events if event.seq > len(self.events))
        while event := self._ahead.pop(len(self.events) + 1, None):
            self._index(event)
            self.events.append(event)
            self.places.append(self._place)

    def _index(self, event: SessionEvent) -> None:
        self.title = title_after(self.title, event)
        match event:
            case TurnStart():
                self._place = event.turn, 0
            case StepStart():
                self._place, self.open_step = (self._place[0], event.step), event.seq
            case ToolCalled():
                self.uses[event.seq] = self.open_calls[event.call_id] = ToolUse(event)
            case ToolResult() if use := self.open_calls.pop(event.call_id, None):
                use.result = event
                self.uses[event.seq] = use
            case AssistantMessage():
                self.usage += event.usage
                self.open_step = 0
                self.context_used = event.usage.input + event.usage.output or self.context_used
            case PromptSnapshot():
                self.model = event.model
            case Compaction() | Discarded() | SubagentUsage():
                self.usage += event.usage
            case UserQueued():
                self.queued[event.seq] = event
            case UserMessage() | UserUnqueued():
                self.queued.pop(event.queued or 0, None)


class Logs:
    """The logs that are being shown, each kept up to date for all who hold it."""

    def __init__(self, ctx: Context, activity: Activity) -> None:
        self._kernel = ctx.kernel
        self._activity = activity
        self._held: weakref.WeakValueDictionary[str, Log] = weakref.WeakValueDictionary()
        ctx.on(Logged, self._logged)
        ctx.on(Deleted, lambda deleted: self.forget(deleted.session))

    async def get(self, session: str) -> Log:
        """Return a session's log, reading it if nobody holds it."""
        log = self._held.setdefault(session, Log(session))
        async with log.reading:
            if not log.events:
                stored = await self._kernel.get(Sessions).load(session)
                log.merge(stored.events or stored.whole().events)
                log.problem = str(stored.problem or "")
        return log

    async def follow(self, log: Log) -> None:
        """Keep up with what another process writes. Returns once the log, or its store, is gone."""
        sessions = self._kernel.get(Sessions)

        async def merge(events: Sequence[SessionEvent]) -> None:
            log.merge(events)
            self._activity.touch()
            await trio.sleep(FOLLOW_SECONDS)

        async def read_on() -> None:
            with contextlib.suppress(SnaffleError):
                await sessions.follow(log.id, merge, after=len(log.events))
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            if not log.problem:
                nursery.start_soon(read_on)
            while self._kernel.find(Sessions) is sessions:
                await self._activity.next_change().wait()
            nursery.cancel_scope.cancel()
        self.forget(log.id)

    def forget(self, session: str) -> None:
        """Have the next `get` read the log afresh."""
        self._held.pop(session, None)

    def _logged(self, logged: Logged) -> None:
        if log := self._held.get(logged.event.session):
            log.merge([logged.event])
