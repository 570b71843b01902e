"""Sessions' logs, indexed for showing. One is in memory only while a request or a stream has hold of it."""

import contextlib
import itertools
import weakref
from collections.abc import Iterable, Sequence

import attrs
import msgspec
import trio

from snaffle.kernel import Context, SnaffleError
from snaffle.plugins.web.activity import Activity
from snaffle.plugins.web.jobs import JOB_END, JobEnd
from snaffle.services.budget import Budget
from snaffle.services.cost import Costs, Spend, spending
from snaffle.services.lines import title_after
from snaffle.services.log import (
    AgentSetup,
    AssistantMessage,
    Compaction,
    Discarded,
    ModeChosen,
    Pending,
    PluginEvent,
    PromptSnapshot,
    Rewound,
    SessionEvent,
    SessionStart,
    StepStart,
    SubagentUsage,
    ToolCalled,
    ToolPaused,
    ToolResult,
    ToolStarted,
    TurnEnd,
    TurnStart,
    Usage,
    UserMessage,
    UserQueued,
    UserUnqueued,
)
from snaffle.services.sessions import Deleted, Logged, Sessions
from snaffle.services.tools.call import BACKGROUND
from snaffle.services.undo import WRITES
from snaffle.support.threads import in_thread

FOLLOW_SECONDS = 0.1
"""The pause between reads of the store. Our own events come sooner, on the bus."""


@attrs.define(eq=False)
class ToolUse:
    """A call, with its result once it has one."""

    call: ToolCalled
    result: ToolResult | None = None
    pause: ToolPaused | None = None
    """Set while the call is put off."""
    job_end: JobEnd | None = None
    outer: "ToolUse | None" = None
    """The call whose tool made this one."""
    nested: list["ToolUse"] = attrs.Factory(list)

    @property
    def outermost(self) -> "ToolUse":
        """The model's own call, in whose card this one is shown."""
        return self.outer.outermost if self.outer else self

    @property
    def was_cut_off(self) -> bool:
        """Whether its result is only the note that a crash, a fork or a new message left in place of one."""
        return self.result is not None and self.result.source == "session"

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
        self.jobs: dict[str, ToolUse] = {}
        """The calls that asked to run in the background, by call id."""
        self.revised: dict[int, ToolUse] = {}
        """Under the seq of each other event that changes a call's card."""
        self.open_calls: dict[str, ToolUse] = {}
        self.queued: dict[int, UserQueued] = {}
        """By seq, the messages that are waiting."""
        self.title = self.model = ""
        self.usage = Usage()
        self.cost: float | None = 0.0
        """In US dollars, as far as `Logs.price` has got. None if it is unknown."""
        self.unpriced: list[Spend] = []
        self.mode = ModeChosen()
        self.budget = Budget()
        self.undone: dict[int, range] = {}
        """The seqs that the model no longer sees, under that of the rewind that took them back."""
        self.redoable = 0
        """How many turns have been undone since the last new one."""
        self.wrote: dict[int, int] = {}
        """Under the seq of its end, the number of each turn that may have changed files."""
        self.in_turn = False
        self.ending: TurnEnd | None = None
        """How the last turn ended, unless another has begun."""
        self.context_used = 0
        self.open_step = 0
        """The seq of the `step/start` that has no reply yet."""
        self.problem = ""
        """Why the log cannot be read past these events."""
        self.reading, self.pricing = trio.Lock(), trio.Lock()
        self._ahead: dict[int, SessionEvent] = {}
        self._place = 0, 0
        self._prompt_count = 0
        self._prompt_turn = 0
        """The turn in which the latest prompt was given."""
        self._writes = False

    @property
    def header(self) -> SessionStart:
        """The first event."""
        header = self.events[0]
        assert isinstance(header, SessionStart)
        return header

    @property
    def pending(self) -> list[Pending]:
        """What a paused turn waits for."""
        return [each for use in self.open_calls.values() if use.pause for each in use.pause.pending]

    @property
    def cut_by_fork(self) -> list[str]:
        """The names of the calls that a fork has just cut off, which going on would make again."""
        if not (self.ending and self.ending.reason == "interrupted" and self.ending.detail):
            return []
        closing = itertools.takewhile(
            lambda event: event.source == "session" or type(event) is ToolCalled,
            reversed(self.events[: self.ending.seq]),
        )
        return [event.name for event in closing if type(event) is ToolResult and not event.parent][::-1]

    @property
    def has_turn(self) -> bool:
        """Whether any turn has not been undone."""
        return self._prompt_count > len(self.undone)

    def is_undone(self, seq: int) -> bool:
        """Say whether an event is part of a turn that was taken back."""
        return any(seq in taken for taken in self.undone.values())

    def merge(self, events: Iterable[SessionEvent]) -> None:
        """Take events from the store or from the bus, which overlap and may pass each other."""
        self._ahead.update((event.seq, event) for event in events if event.seq > len(self.events))
        while event := self._ahead.pop(len(self.events) + 1, None):
            self._index(event)
            self.events.append(event)
            self.places.append(self._place)

    def _index(self, event: SessionEvent) -> None:
        self.title = title_after(self.title, event)
        self.unpriced += spending([event], self.model)
        match event:
            case TurnStart():
                self._place, self.in_turn, self.ending = (event.turn, 0), True, None
                self.redoable = 0
                if not event.continues:
                    self._prompt_turn, self._writes = event.turn, False
                    self._prompt_count += 1
            case TurnEnd():
                self.in_turn, self.ending = False, event
                if self._writes and event.reason != "paused":
                    self.wrote[event.seq] = self._prompt_turn
            case PluginEvent(name) if name == WRITES:
                self._writes = True
            case StepStart():
                self._place, self.open_step = (self._place[0], event.step), event.seq
            case ToolCalled():
                self._called(event)
            case ToolPaused() | ToolStarted() if use := self.open_calls.get(event.call_id):
                use.pause = event if type(event) is ToolPaused else None
            case PluginEvent(name, data) if name == JOB_END:
                with contextlib.suppress(msgspec.ValidationError, KeyError):
                    end = msgspec.convert(data, JobEnd)
                    self.revised[event.seq] = self.jobs[end.call_id]
                    self.jobs[end.call_id].job_end = end
            case ToolResult() if use := self.open_calls.pop(event.call_id, None):
                use.result = event
                self.uses[event.seq] = use
            case AssistantMessage():
                self.usage += event.usage
                self.open_step = 0
                self.context_used = event.usage.input + event.usage.output or self.context_used
            case Rewound():
                if self.undone.pop(event.before, None) is None:
                    self.undone[event.seq] = range(event.before, event.seq)
                self.ending = None
                self.redoable += 1 if event.seq in self.undone else -1
            case ModeChosen():
                self.mode = event
            case AgentSetup():
                self.budget = event.budget or Budget()
            case PromptSnapshot():
                self.model = event.model
            case Compaction() | Discarded() | SubagentUsage():
                self.usage += event.usage
            case UserQueued():
                self.queued[event.seq] = event
            case UserMessage() | UserUnqueued():
                self.queued.pop(event.queued or 0, None)

    def _called(self, event: ToolCalled) -> None:
        use = ToolUse(event, outer=self.open_calls.get(event.parent or ""))
        self.uses[event.seq] = self.open_calls[event.call_id] = use
        if use.outer:
            use.outer.nested.append(use)
        if event.arguments.get(BACKGROUND) is True:
            self.jobs[event.call_id] = use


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

    async def price(self, log: Log) -> None:
        """Bring a log's cost up to date. The first price takes a while to look up."""
        async with log.pricing:
            if spends := log.unpriced[:]:
                costs = self._kernel.find(Costs)
                more = await in_thread(costs.of, spends) if costs and log.cost is not None else None
                log.cost = None if more is None or log.cost is None else log.cost + more
                del log.unpriced[: len(spends)]
                self._activity.touch()

    def forget(self, session: str) -> None:
        """Have the next `get` read the log afresh."""
        self._held.pop(session, None)

    def _logged(self, logged: Logged) -> None:
        if log := self._held.get(logged.event.session):
            log.merge([logged.event])
