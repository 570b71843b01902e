"""The events of a session log. The log is the only record of a conversation."""

from typing import TYPE_CHECKING, Any, ClassVar, Literal

import msgspec

from snaffle.services.budget import Budget
from snaffle.services.cards import Card
from snaffle.services.content import Content, Document, ReplyBlock, ToolCall
from snaffle.services.model_settings import NO_SETTINGS, ModelSettings

FORMAT = 2
"""The newest that this version reads. A log starts in format 1, and moves on once an event needs that."""


class _Value(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    pass


class Usage(_Value, frozen=True):
    """Token counts. `input` includes the tokens that were read from or written to the cache."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input + other.input,
            self.output + other.output,
            self.cache_read + other.cache_read,
            self.cache_write + other.cache_write,
        )

    def __sub__(self, other: "Usage") -> "Usage":
        return self + Usage(-other.input, -other.output, -other.cache_read, -other.cache_write)


class Section(_Value, frozen=True):
    """One part of the system prompt, and the plugin that it came from."""

    name: str
    text: str
    owner: str = ""


class ToolSchema(_Value, frozen=True):
    """A tool as the model sees it, and the plugin that it came from."""

    name: str
    description: str
    parameters: dict[str, Any]
    owner: str = ""


class Decision(_Value, frozen=True):
    """What one plugin decided about a tool call."""

    stage: Literal["pre-execute", "approval", "guard", "post-execute"]
    by: str
    verdict: Literal["allow", "ask", "deny", "replace"]
    reason: str = ""


class Pending(_Value, frozen=True):
    """A call that waits for an approval or, if it has a `question`, for the user's words."""

    call_id: str
    """What to give the answer under. A subagent's call has its caller's id in front, as `outer/inner`."""
    name: str
    arguments: dict[str, Any]
    reason: str = ""
    """Why it needs approval."""
    covers: str = ""
    """What "allow for the session" would allow."""
    card: Card | None = None
    question: str | None = None
    options: tuple[str, ...] = ()


class TurnOptions(_Value, frozen=True):
    """What one run asked for, so that it still holds when its turn is resumed after a pause."""

    settings: ModelSettings | None = None
    output_schema: dict[str, Any] | None = None


class _Event(msgspec.Struct, frozen=True, kw_only=True, gc=False, omit_defaults=True, tag_field="type"):
    """`Session.append` fills in `session`, `seq` (from 1) and `time` (seconds since the epoch).

    JSON has no cycles, so the collector is spared events and their parts. That halves the time to read a log.
    """

    session: str = ""
    seq: int = 0
    time: float = 0.0
    source: str = ""
    """Who wrote it: `user`, `model`, `tool`, `agent`, `session`, or a plugin's id."""

    if not TYPE_CHECKING:  # Each class declares its own `type`, so that comparing it narrows an event.

        @property
        def type(self) -> str:
            """The event's name in the log, such as `turn/start`."""
            return str(self.__struct_config__.tag)


class SessionStart(_Event, frozen=True, tag="session/start"):
    """The header: always first."""

    type: ClassVar[Literal["session/start"]]
    format: int
    workspace: str
    parent: str | None = None
    """The session whose agent started this one as a subagent."""
    forked_from: str | None = None
    metadata: dict[str, Any] = {}


class SessionFormat(_Event, frozen=True, tag="session/format"):
    """The log goes on in a newer format, which an older reader then refuses by name."""

    type: ClassVar[Literal["session/format"]]
    format: int


class AgentSetup(_Event, frozen=True, tag="agent/setup"):
    """The agent's own options from here on. Logged when they change, as they do at a hand-off."""

    type: ClassVar[Literal["agent/setup"]]
    role: str = "main"
    instructions: str | None = None
    settings: ModelSettings = NO_SETTINGS
    tools: tuple[str, ...] | None = None
    """The shared tools that it has. None stands for all."""
    own_tools: tuple[str, ...] = ()
    """The names of the tools that the program gave to it alone."""
    budget: Budget | None = None
    role_settings: ModelSettings = NO_SETTINGS
    """These go over `settings`, which are the agent's in every role."""
    own_model: str | None = None
    """While the role has a model of its own, the one that the agent goes back to."""


class SessionTitle(_Event, frozen=True, tag="session/title"):
    """The session has been given a name."""

    type: ClassVar[Literal["session/title"]]
    title: str


class TurnStart(_Event, frozen=True, tag="turn/start"):
    """A turn begins. Turns count from 1."""

    type: ClassVar[Literal["turn/start"]]
    turn: int
    key: str | None = None
    """The caller's name for this turn. Running it again under the same key resumes it."""
    continues: int | None = None
    """If it goes on with an earlier prompt, as after a pause, the seq of that prompt's first `turn/start`."""
    budget: Budget | None = None
    """For all of the prompt's turns together."""
    options: TurnOptions | None = None


class UserMessage(_Event, frozen=True, tag="user/message"):
    """Input for the model: from the user, or context from the plugin named in `source`."""

    type: ClassVar[Literal["user/message"]]
    content: tuple[Content, ...]
    queued: int | None = None
    """The seq of the `user/queued` event under which it had been waiting."""


class UserQueued(_Event, frozen=True, tag="user/queued"):
    """A user's message has been accepted, and waits. The model sees it once a `user/message` names it."""

    type: ClassVar[Literal["user/queued"]]
    content: tuple[Content, ...]
    steering: bool = False
    """It waits for the next step, and not for a turn of its own."""
    key: str | None = None
    """The key of the turn that it waits for."""


class UserUnqueued(_Event, frozen=True, tag="user/unqueued"):
    """The message that was waiting under the seq `queued` has been taken back."""

    type: ClassVar[Literal["user/unqueued"]]
    queued: int


class PromptSnapshot(_Event, frozen=True, tag="prompt/snapshot"):
    """The model, system prompt and tools of every step from here on. Logged when they change."""

    type: ClassVar[Literal["prompt/snapshot"]]
    model: str
    sections: tuple[Section, ...]
    tools: tuple[ToolSchema, ...]
    settings: ModelSettings = NO_SETTINGS
    output_schema: dict[str, Any] | None = None


class StepStart(_Event, frozen=True, tag="step/start"):
    """A request goes to the model. Steps count from 1 through the whole session."""

    type: ClassVar[Literal["step/start"]]
    step: int


FinishReason = Literal["stop", "length", "refusal", "stopped"]
"""`stopped` marks a reply that was cut while it streamed, by a stop or by an error."""


class AssistantMessage(_Event, frozen=True, tag="assistant/message"):
    """The model's reply to one step."""

    type: ClassVar[Literal["assistant/message"]]
    content: tuple[ReplyBlock, ...]
    model: str = ""
    finish: FinishReason = "stop"
    usage: Usage = Usage()
    seconds: float = 0.0

    @property
    def calls(self) -> list[ToolCall]:
        """The tool calls in `content`."""
        return [block for block in self.content if type(block) is ToolCall]


class ToolCalled(_Event, frozen=True, tag="tool/call"):
    """A call of the model's, with the tool that it resolved to. It is on disk before the tool runs."""

    type: ClassVar[Literal["tool/call"]]
    call_id: str
    name: str
    arguments: dict[str, Any]
    owner: str = ""
    card: Card | None = None
    waiting: bool = False
    """True: the tool has not started, and does not before a `tool/start`. False: it may have."""
    parent: str | None = None
    """The call whose tool made this one. The model never sees such a nested call."""


class ToolStarted(_Event, frozen=True, tag="tool/start"):
    """A call that was logged as waiting has been allowed. It is on disk before the tool runs."""

    type: ClassVar[Literal["tool/start"]]
    call_id: str


class ToolPaused(_Event, frozen=True, tag="tool/pause"):
    """A call is put off, and gets its result when the turn is resumed or given up."""

    type: ClassVar[Literal["tool/pause"]]
    call_id: str
    pending: tuple[Pending, ...] = ()
    """What it waits for. With nothing here, it waits only for an earlier call."""
    asked: tuple[str, ...] = ()
    """Digests of what the policies asked about it. An approval holds for those alone."""
    started: bool = False
    """Its tool has run up to a question, or up to the pause of the session `subagent`."""
    subagent: str | None = None


class ToolResult(_Event, frozen=True, tag="tool/result"):
    """What came of a call. Each call gets exactly one."""

    type: ClassVar[Literal["tool/result"]]
    call_id: str
    name: str
    is_error: bool
    content: tuple[Content, ...]
    value: Any = None
    """What the tool returned, when that is small and is not just the text of `content`."""
    card: Card | None = None
    decisions: tuple[Decision, ...] = ()
    timings: dict[str, float] = {}
    """Seconds, by stage."""
    parent: str | None = None
    """As in its `tool/call`."""
    ends_turn: bool = False
    """This is the turn's answer, so the model is not asked again."""


Message = UserMessage | AssistantMessage | ToolResult
"""The events that the model sees."""


class RequestRewrite(_Event, frozen=True, tag="llm/rewrite"):
    """What `llm/stream` middleware changed in this step's request. Fields left as None are unchanged.

    The messages sent were the first `keep` of the previous rewrite's (or, if `base` is `history`, of the
    history), followed by `messages`.
    """

    type: ClassVar[Literal["llm/rewrite"]]
    base: Literal["history", "previous"]
    keep: int
    messages: tuple[Message, ...]
    model: str | None = None
    system: str | None = None
    tools: tuple[ToolSchema, ...] | None = None
    options: TurnOptions | None = None
    """The settings and the output schema, if either was changed."""


class RequestRetry(_Event, frozen=True, tag="llm/retry"):
    """This step's request failed, and is sent again after `delay` seconds."""

    type: ClassVar[Literal["llm/retry"]]
    attempt: int
    delay: float
    reason: str


class Discarded(_Event, frozen=True, tag="llm/discarded"):
    """Tokens spent on a reply that the history does not keep, such as an empty one or a failed summary."""

    type: ClassVar[Literal["llm/discarded"]]
    model: str
    usage: Usage


class Compaction(_Event, frozen=True, tag="history/compact"):
    """Shortens the history that the model sees, up to and including the message at seq `through`.

    With a `summary`, that stands for those messages. Without, their long tool output is left out.
    """

    type: ClassVar[Literal["history/compact"]]
    through: int
    summary: str | None = None
    usage: Usage = Usage()
    """What the summary cost."""
    model: str = ""
    """What wrote the summary, if not the session's model."""


class Rewound(_Event, frozen=True, tag="history/rewind"):
    """Puts the model's messages back to what they were just before the event at seq `before`.

    That is a `user/message` to undo a turn, or an earlier `history/rewind` to redo it.
    """

    type: ClassVar[Literal["history/rewind"]]
    before: int


class ModeChosen(_Event, frozen=True, tag="session/mode"):
    """How much the agent and its subagents may do from here on."""

    type: ClassVar[Literal["session/mode"]]
    planning: bool = False
    sandbox: str | None = None
    """The sandbox's mode, if the user has chosen one for this session."""
    configured: str | None = None
    """The mode that the config had when they did."""


class SubagentUsage(_Event, frozen=True, tag="subagent/usage"):
    """More tokens that the session `subagent`, at any depth below this one, has used."""

    type: ClassVar[Literal["subagent/usage"]]
    subagent: str
    usage: Usage
    model: str = ""


class PluginEvent(_Event, frozen=True, tag="plugin/event"):
    """A plugin's own record. It stays readable when the plugin is gone."""

    type: ClassVar[Literal["plugin/event"]]
    name: str
    data: Any = None


EndReason = Literal[
    "completed", "paused", "stopped", "budget", "step-limit", "token-limit", "refusal", "error", "interrupted"
]


class Answered(_Event, frozen=True, tag="turn/answer"):
    """The model has given a valid typed answer. `text` is its JSON, and the text of the turn's reply."""

    type: ClassVar[Literal["turn/answer"]]
    text: str


class TurnEnd(_Event, frozen=True, tag="turn/end"):
    """The turn is over. `detail` says why, in a sentence, where `reason` is not enough."""

    type: ClassVar[Literal["turn/end"]]
    reason: EndReason
    detail: str = ""


SessionEvent = (
    SessionStart
    | SessionFormat
    | SessionTitle
    | AgentSetup
    | TurnStart
    | UserMessage
    | UserQueued
    | UserUnqueued
    | PromptSnapshot
    | StepStart
    | RequestRewrite
    | RequestRetry
    | Discarded
    | AssistantMessage
    | ToolCalled
    | ToolStarted
    | ToolPaused
    | ToolResult
    | Compaction
    | Rewound
    | ModeChosen
    | SubagentUsage
    | PluginEvent
    | Answered
    | TurnEnd
)


def format_of(event: SessionEvent) -> int:
    """Return the oldest format in which every reader understands this event."""
    match event:
        case StepStart() | AssistantMessage():  # The commonest come first.
            newer = False
        case ToolCalled():
            newer = event.parent is not None
        case ToolResult():
            newer = event.parent is not None or _has_document(event)
        case UserMessage() | UserQueued():
            newer = _has_document(event)
        case PromptSnapshot():
            newer = event.settings != NO_SETTINGS or event.output_schema is not None
        case RequestRewrite():
            newer = event.options is not None or any(map(_has_document, event.messages))
        case TurnEnd():
            newer = event.reason in ("paused", "budget")
        case _:
            newer = type(event) in (AgentSetup, Rewound, ModeChosen, ToolPaused)
    return 2 if newer else 1


def _has_document(message: Message | UserQueued) -> bool:
    return Document in map(type, message.content)
