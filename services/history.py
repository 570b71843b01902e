"""What the model sees, derived from the log one event at a time."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import msgspec

from snaffle.kernel import SnaffleError
from snaffle.services.content import Text, ToolCall, text_of
from snaffle.services.events import E, Events
from snaffle.services.llm import Request
from snaffle.services.log import (
    AgentSetup,
    AssistantMessage,
    Compaction,
    Discarded,
    Message,
    ModeChosen,
    Pending,
    PromptSnapshot,
    RequestRewrite,
    Rewound,
    SessionEvent,
    SessionFormat,
    SessionStart,
    StepStart,
    SubagentUsage,
    ToolCalled,
    ToolPaused,
    ToolResult,
    ToolSchema,
    ToolStarted,
    TurnEnd,
    TurnOptions,
    TurnStart,
    Usage,
    UserMessage,
    UserQueued,
    UserUnqueued,
)
from snaffle.services.model_settings import NO_SETTINGS

PRUNED = (Text("[This output was removed to save space.]"),)
SUMMARY = "A summary of the conversation so far:\n\n"
_SHORT = 200
"""Characters of output that pruning leaves alone. Like the texts above, it is part of the log's format."""

_encode = msgspec.json.Encoder().encode


class History:
    """The state that a log's events add up to: the model's messages, the open calls and the tokens used.

    `History(events).request()` is what the model would be sent next. Given the `log` that its events come
    from, it lets go of the messages that are compacted, and reads them again if a rewind needs them.
    """

    def __init__(self, events: Iterable[SessionEvent] = (), *, log: Events | None = None) -> None:
        self.messages: list[Message] = []
        self.snapshot: PromptSnapshot | None = None
        self.format = 1
        self.setup = AgentSetup()
        self.mode = ModeChosen()
        self.options: TurnOptions | None = None
        """Those of the latest turn."""
        self.turn_start: TurnStart | None = None
        """That of the latest turn."""
        self.turn = 0
        self.step = 0
        self.in_turn = False
        self.call_ids: set[str] = set()
        self.unanswered: dict[str, ToolCall] = {}
        self.started: set[str] = set()
        """The unanswered calls whose tool may have run."""
        self.waiting: set[str] = set()
        """The unanswered calls that have a `tool/call`, and whose tool has not started."""
        self.paused: dict[str, ToolPaused] = {}
        """The unanswered calls that have been put off."""
        self.nested: dict[str, ToolCalled] = {}
        """The calls that tools have made, and that have no result yet."""
        self.queued: dict[int, UserQueued] = {}
        """By seq, the users' messages that the model has yet to be given."""
        self.usage = Usage()
        """Of this session's own requests, compaction's included."""
        self.subagent_usage = Usage()
        self.keyed: dict[str, list[int]] = {}
        """By key, the seq of each turn that was started under it."""
        self.compacted = 0
        """The seq of the latest compaction or rewind."""
        self._marks: dict[int, tuple[list[Message], int]] = {}
        """By seq, where a rewind can go: the list of messages then, and its length. A list only grows."""
        self._log = log
        self._targets = {event.before: event.seq for event in log.select(Rewound)} if log else {}
        """For each seq that the log rewinds to, the seq of the last rewind to it."""
        self._system = ""
        self._rewritten: Sequence[Message] = ()
        self._memo: dict[object, object] = {}
        for event in events:
            self.add(event)

    def add(self, event: SessionEvent) -> None:
        """Take the log's next event into account."""
        match event:
            case ToolResult():
                if not self.nested.pop(event.call_id, None):
                    self.messages.append(event)
                self.unanswered.pop(event.call_id, None)
                self.paused.pop(event.call_id, None)
                self.started.discard(event.call_id)
                self.waiting.discard(event.call_id)
            case AssistantMessage():
                self.messages.append(event)
                self.unanswered = {block.call_id: block for block in event.content if type(block) is ToolCall}
                self.call_ids.update(self.unanswered)
                self.usage += event.usage
            case ToolCalled():
                (self.waiting if event.waiting else self.started).add(event.call_id)
                if event.parent:
                    self.nested[event.call_id] = event
                    self.call_ids.add(event.call_id)
            case StepStart():
                self.step = event.step
            case UserMessage():
                self._marks[event.seq] = self.messages, len(self.messages)
                self.messages.append(event)
                self.queued.pop(event.queued or 0, None)
            case TurnStart():
                self.turn, self.in_turn, self.options = event.turn, True, event.options
                self.turn_start = event
                if event.key is not None:
                    self.keyed.setdefault(event.key, []).append(event.seq)
            case TurnEnd():
                self.in_turn = False
            case PromptSnapshot():
                self.snapshot = event
                self._system = "\n\n".join(section.text for section in event.sections)
            case RequestRewrite():
                base = self.messages if event.base == "history" else self._rewritten
                self._rewritten = (*base[: event.keep], *event.messages)
            case Compaction():
                self._compact(event)
                self.usage += event.usage
            case ToolStarted():
                self.waiting.discard(event.call_id)
                self.paused.pop(event.call_id, None)
                self.started.add(event.call_id)
            case ToolPaused():
                self.started.discard(event.call_id)
                self.waiting.add(event.call_id)
                self.paused[event.call_id] = event
            case UserQueued():
                self.queued[event.seq] = event
            case UserUnqueued():
                self.queued.pop(event.queued, None)
            case Discarded():
                self.usage += event.usage
            case SubagentUsage():
                self.subagent_usage += event.usage
            case Rewound():
                self._marks[event.seq] = self.messages, len(self.messages)
                self.messages, self.compacted, self._memo = self._rewound(event), event.seq, {}
            case ModeChosen():
                self.mode = event
            case AgentSetup():
                self.setup = event
            case SessionStart() | SessionFormat():
                self.format = event.format

    @property
    def pending(self) -> tuple[Pending, ...]:
        """The approvals and questions that a paused turn waits for, in the order of its calls."""
        paused = (self.paused[id] for id in self.unanswered if id in self.paused)
        return tuple(pending for call in paused for pending in call.pending)

    def holds(self, snapshot: PromptSnapshot) -> bool:
        """Say whether the log's latest prompt is this one."""
        last = self.snapshot
        if not last or last.model != snapshot.model or last.sections != snapshot.sections:
            return False
        if last.settings != snapshot.settings or last.output_schema != snapshot.output_schema:
            return False
        if last.tools is not snapshot.tools:
            if not _same(last.tools, snapshot.tools):
                return False
            self.snapshot = msgspec.structs.replace(last, tools=snapshot.tools)  # So next time is quick.
        return True

    def request(self) -> Request:
        """Return the request that these events call for."""
        assert self.snapshot, "a step logs its prompt first"
        snapshot = self.snapshot
        return Request(
            snapshot.model,
            self._system,
            snapshot.tools,
            tuple(self.messages),
            self._memo,
            settings=snapshot.settings,
            output_schema=snapshot.output_schema,
        )

    def rewritten(self, event: RequestRewrite) -> Request:
        """Return the request that was sent, given the latest rewrite that has been added."""
        plain = self.request()
        options = event.options or _options(plain)
        return Request(
            event.model or plain.model,
            plain.system if event.system is None else event.system,
            plain.tools if event.tools is None else event.tools,
            self._rewritten,
            settings=options.settings or NO_SETTINGS,
            output_schema=options.output_schema,
        )

    def describe(self, sent: Request) -> RequestRewrite:
        """Say how `sent` differs from `request()`.

        A redactor changes an early message at every step. Building on the previous rewrite keeps the
        log from holding the whole history once a step.
        """
        plain = self.request()
        own, previous = _shared(sent.messages, self.messages), _shared(sent.messages, self._rewritten)
        keep = max(own, previous)
        return RequestRewrite(
            "history" if own == keep else "previous",
            keep,
            tuple(sent.messages[keep:]),
            model=None if sent.model == plain.model else sent.model,
            system=None if sent.system == plain.system else sent.system,
            tools=None if _same(sent.tools, plain.tools) else tuple(sent.tools),
            options=None if _options(sent) == _options(plain) else _options(sent),
        )

    def _compact(self, event: Compaction) -> None:
        old = [message for message in self.messages if message.seq <= event.through]
        head: list[Message]
        if event.summary is None:
            head = [msgspec.structs.replace(m, content=PRUNED) if prunable(m) else m for m in old]
        else:
            text = Text(SUMMARY + event.summary)
            head = [UserMessage((text,), session=event.session, seq=event.through, source=event.source)]
        self.messages = head + self.messages[len(old) :]
        self.compacted = event.seq
        self._memo = {}
        if self._log is not None:
            marks = self._marks.items()
            self._marks = {seq: mark for seq, mark in marks if self._targets.get(seq, 0) > event.seq}

    def _rewound(self, event: Rewound) -> list[Message]:
        """Return the messages that a rewind goes back to. One that names no such place changes nothing."""
        log, before = self._log, event.before
        if before in self._marks:
            messages, length = self._marks[before]
            return messages[:length]
        if log and 0 < before < event.seq and type(log[before - 1]) in (UserMessage, Rewound):
            return History(islice(log, before - 1), log=log).messages
        return self.messages[:]


def standing(log: Events, events: Iterable[E]) -> Iterator[E]:
    """Yield those of a log's `events` that no undo has taken back.

    latest = next(standing(log, log.select(UserMessage, reverse=True)))
    """
    undone: list[range] = []
    for rewind in log.select(Rewound, reverse=True):
        if not (undone and rewind.seq in undone[-1]):  # A redo takes back an undo.
            undone.append(range(rewind.before, rewind.seq + 1))
    return (event for event in events if not any(event.seq in span for span in undone))


def is_summary(message: Message) -> bool:
    """Say whether this message stands for earlier ones that were compacted."""
    return (
        type(message) is UserMessage
        and message.source != "user"
        and text_of(message.content).startswith(SUMMARY)
    )


def prunable(message: Message) -> bool:
    """Say whether this is a tool's result that pruning would replace."""
    return type(message) is ToolResult and (
        sum(len(block.text) if type(block) is Text else _SHORT + 1 for block in message.content) > _SHORT
    )


def request_at(events: Iterable[SessionEvent], step: int) -> Request:
    """Rebuild what the model was sent at `step`."""
    history, request = History(), None
    for event in events:
        if request and isinstance(event, StepStart | TurnEnd | AssistantMessage):
            break
        history.add(event)
        if isinstance(event, StepStart) and event.step == step:
            request = history.request()
        elif request and isinstance(event, RequestRewrite):
            request = history.rewritten(event)
    if request is None:
        raise SnaffleError(f"There is no step {step}. This session has {history.step}.")
    return request


def _options(request: Request) -> TurnOptions:
    return TurnOptions(request.settings, request.output_schema)


def _same(first: Sequence[ToolSchema], second: Sequence[ToolSchema]) -> bool:
    """Equal schemas can still differ on the wire, in the order of their keys."""
    return first is second or _encode(first) == _encode(second)


def _shared(first: Sequence[Message], second: Sequence[Message]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a is not b and a != b), min(len(first), len(second)))
