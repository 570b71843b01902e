"""What is going on right now. Streams read this when it changes, so a slow one costs a turn nothing."""

import collections
import time
from collections.abc import Callable

import attrs
import trio

from snaffle.kernel import Context, Failure, SnaffleError, StateChanged
from snaffle.kernel.tree import Changed, ChangeFailed
from snaffle.services.agents import Agent, Streamed, TurnEnded, TurnStarted
from snaffle.services.content import well_formed
from snaffle.services.host import Notice
from snaffle.services.llm import Llm, ReasoningDelta, Retrying, TextDelta
from snaffle.services.log import AssistantMessage, StepStart, ToolResult
from snaffle.services.sessions import Deleted, Logged
from snaffle.services.tools import Finished, Progress, ToolError
from snaffle.support.tracebacks import describe

OUTPUT_SHOWN = 20_000
RAISED_KEPT = 200


@attrs.define(eq=False)
class Draft:
    """The reply that is streaming. A retry or the next step starts a new one."""

    after: int
    """The seq of its `step/start`."""
    retry: Retrying | None = None
    text: list[str] = attrs.Factory(list)
    reasoning: list[str] = attrs.Factory(list)
    heard: float = attrs.Factory(time.time)
    """When the request is sent, or else when the model last said something."""
    patience: float | None = None
    """Seconds of silence after which the request fails."""


@attrs.frozen
class Tail:
    """The end of a call's output."""

    text: str = ""
    dropped: int = 0
    """How many characters came before it."""

    def extended(self, more: str) -> "Tail":
        """Return the tail after more output. It starts at the start of a line, if one is near."""
        text = self.text + more
        if (cut := len(text) - OUTPUT_SHOWN) <= 0:
            return Tail(text, self.dropped)
        cut = text.find("\n", cut - 1, cut + 200) + 1 or cut
        return Tail(text[cut:], self.dropped + cut)


@attrs.define
class RunningTurn:
    """What a turn has produced that is not in its log yet."""

    agent: Agent
    draft: Draft | None = None
    outputs: dict[str, Tail] = attrs.Factory(dict)
    """Of its running calls, by call id."""
    put_off: bool = False
    """The user has answered `later`, and is asked nothing more that can wait."""


class Activity:
    """Keeps the running turns' drafts and progress, and wakes the streams when anything changes."""

    def __init__(self, ctx: Context, mask: Callable[[str], str]) -> None:
        self.mask = mask
        self._kernel = ctx.kernel
        self.turns: dict[str, RunningTurn] = {}
        """The running ones, by session."""
        self.notices: collections.deque[tuple[int, Notice]] = collections.deque(maxlen=20)
        self.raised: dict[tuple[str, str], str] = {}
        """What tools have raised lately and where, by session and call id. No log has the places."""
        self.plugins_version = self.noticed = 0
        self._changed, self._changed_is_taken = trio.Event(), False
        ctx.on(TurnStarted, self._turn_started)
        ctx.on(TurnEnded, self._turn_ended)
        ctx.on(Streamed, self._streamed)
        ctx.on(Progress, self._progress)
        ctx.on(Finished, self._finished)
        ctx.on(Logged, self._logged)
        ctx.on(Deleted, self._deleted)
        ctx.on(Notice, self._notice)
        ctx.on(StateChanged, self._plugins_changed)
        ctx.on(Changed, self._plugins_changed)
        ctx.on(ChangeFailed, self._plugins_changed)
        ctx.on(Failure, self._plugins_changed)

    def draft(self, session: str, step: int) -> Draft | None:
        """Return the reply that is streaming, if it answers the `step/start` with this seq."""
        turn = self.turns.get(session)
        return turn.draft if turn and turn.draft and turn.draft.after == step else None

    def next_change(self) -> trio.Event:
        """Take this before reading, and wait on it afterwards, so that no change falls between."""
        self._changed_is_taken = True
        return self._changed

    def touch(self) -> None:
        """Say that something has changed."""
        if self._changed_is_taken:
            self._changed.set()
            self._changed, self._changed_is_taken = trio.Event(), False

    def _turn_started(self, event: TurnStarted) -> None:
        self.turns[event.agent.id] = RunningTurn(event.agent)
        self.touch()

    def _turn_ended(self, event: TurnEnded) -> None:
        self.turns.pop(event.agent.id, None)
        self.touch()

    def _streamed(self, event: Streamed) -> None:
        if (turn := self.turns.get(event.agent.id)) and turn.draft:
            turn.draft.heard = time.time()
            match event.chunk:
                case TextDelta(text):
                    turn.draft.text.append(text)
                case ReasoningDelta(text):
                    turn.draft.reasoning.append(text)
                case Retrying() as retry:
                    turn.draft = Draft(
                        turn.draft.after, retry, heard=time.time() + retry.delay, patience=turn.draft.patience
                    )
            self.touch()

    def _progress(self, event: Progress) -> None:
        agent, id = event.call.agent, event.call.call_id
        if agent and not event.call.background and (turn := self.turns.get(agent.id)):
            turn.outputs[id] = turn.outputs.get(id, Tail()).extended(event.text)
        self.touch()

    def _finished(self, event: Finished) -> None:
        call = event.call
        if (cause := call.trace.outcome.cause) and not isinstance(cause, ToolError):
            key = call.agent.id if call.agent else "", call.call_id
            self.raised[key] = self.mask(well_formed(describe(cause, causes=True)))[-20_000:]
            if len(self.raised) > RAISED_KEPT:
                del self.raised[next(iter(self.raised))]

    def _logged(self, logged: Logged) -> None:
        event = logged.event
        if turn := self.turns.get(event.session):
            match event:
                case StepStart():
                    turn.draft = Draft(event.seq, patience=self._patience(turn.agent.model))
                case AssistantMessage():
                    turn.draft = None
                case ToolResult():
                    turn.outputs.pop(event.call_id, None)
        self.touch()

    def _patience(self, model: str) -> float | None:
        try:
            return self._kernel.get(Llm).provider(model).idle_timeout
        except SnaffleError:
            return None

    def _deleted(self, deleted: Deleted) -> None:
        self.raised = {key: text for key, text in self.raised.items() if key[0] != deleted.session}
        self.touch()

    def _notice(self, notice: Notice) -> None:
        self.noticed += 1
        self.notices.append((self.noticed, notice))
        self.touch()

    def _plugins_changed(self, event: object) -> None:
        self.plugins_version += 1
        self.touch()
