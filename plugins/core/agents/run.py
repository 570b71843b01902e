"""One call of `agent.run`: the start and the end of its turn, and resuming it after a crash or a pause."""

from collections.abc import Awaitable, Callable

import attrs
import trio

from snaffle.kernel import ConfigError
from snaffle.plugins.core.agents import pausing
from snaffle.plugins.core.agents.inbox import Inbox
from snaffle.plugins.core.agents.steps import Steps
from snaffle.plugins.core.agents.tally import Tally
from snaffle.plugins.core.agents.watcher import Watcher
from snaffle.services.agents import Agent, OnEvent, Reply, Resuming, TurnEnded, TurnStarted
from snaffle.services.approval import Answer, Answers
from snaffle.services.budget import Budget
from snaffle.services.content import Content, well_formed
from snaffle.services.cost import Costs
from snaffle.services.log import ToolPaused, TurnEnd, TurnOptions, TurnStart, UserMessage
from snaffle.support.tracebacks import mask_error


@attrs.define(eq=False)
class Run:
    """A prompt on its way to a reply."""

    _agent: Agent
    _inbox: Inbox
    _steps: Callable[[Watcher], Steps]
    _mask: Callable[[str], str]
    prompt: tuple[Content, ...]
    key: str | None
    queued: int | None
    """The seq of the `user/queued` event under which the prompt waits."""
    _on_event: OnEvent | None
    _pace: Callable[[], Awaitable[None]] | None
    options: TurnOptions | None = attrs.field(default=None, kw_only=True)
    budget: Budget | None = attrs.field(default=None, kw_only=True)
    answers: Answers | None = attrs.field(default=None, kw_only=True)
    """Set to resume a paused turn. That has no prompt of its own, and keeps its key and its budget."""
    _scope: trio.CancelScope = attrs.field(init=False, factory=trio.CancelScope)
    _stopped: bool = attrs.field(init=False, default=False)

    def stop(self) -> None:
        """End the turn in good order."""
        self._stopped = True
        self._scope.cancel()

    async def take(self) -> Reply:
        """Run the turn, or repeat the reply if its key has been run to the end."""
        session = self._agent.session
        if self.queued is not None and self.queued not in session.history.queued:
            return Reply("", "stopped", "The message is no longer in the queue.")
        if self.answers is not None or self.key is not None:
            await self._agent.ctx.parallel(Resuming(self._agent))
        answers = None if self.answers is None else pausing.checked(self.answers, self._agent)
        if answers is not None and (start := session.history.turn_start):
            self.key, self.budget = start.key, self.budget or start.budget
            tally = Tally.paused_in(session)
        else:
            tally = Tally.under(self.key, self.prompt, session)
        if (self.budget or self._agent.budget) and not self._agent.ctx.find(Costs):
            raise ConfigError("No plugin keeps budgets. Enable the row `budget`.")
        if tally.finished and answers is None:
            self._inbox.forget(self.key, self.queued)
            await session.flush(sync=True)  # The last attempt may have failed at just this.
            return self._reply(tally)
        watcher = Watcher(self._on_event, self.stop, self._pace)
        session.on_stored = watcher.show
        try:
            reply = await self._turn(tally, watcher, answers)
            # Steering that came while the turn's end was being stored is owed an answer too.
            while self._inbox.steered and reply.reason == "completed" and not self._stopped:
                self._scope = trio.CancelScope()
                reply = await self._turn(tally, watcher)
        finally:
            session.on_stored = None
        if watcher.error:
            raise watcher.error
        return reply

    async def _turn(
        self, tally: Tally, watcher: Watcher, answers: dict[str, Answer | str] | None = None
    ) -> Reply:
        """However the steps end, every call gets its result or is paused, and the turn's end is stored."""
        agent, session = self._agent, self._agent.session
        begun = counted = len(session.events)
        put_off = list(session.history.paused.values())
        start = TurnStart(session.history.turn + 1, self.key, tally.first, self.budget, self.options)
        session.append(start, "agent")
        end = TurnEnd("stopped")
        try:
            if answers is None:
                session.answer_open_calls("A new message came")
            self._inbox.inherit(self.queued)
            self._inbox.read()
            if not tally.asked:
                session.append(UserMessage(self.prompt, self.queued), "user")
            elif not session.history.paused and (reminder := tally.reminder(session.history)):
                session.append(reminder, "agent")
            self._inbox.forget(self.key, self.queued)
            again = tally.to_make_again(session.history, resumed=answers is not None)
            recalled = tally.recalled(session.history)
            agent.ctx.emit(TurnStarted(agent))
            tally.add(session.events, after=counted)
            counted = len(session.events)
            with self._scope:
                if tally.answered and not recalled:
                    end = tally.answered
                else:
                    end = await self._steps(watcher).take_all(again, recalled, answers or {})
        except Exception as error:
            end = TurnEnd("error", self._mask(_text_of(error)))
            if (masked := mask_error(error, self._mask)) is not error:  # The caller may well print it.
                raise masked from masked.__cause__
            raise
        finally:
            if not (end.reason == "paused" and session.history.paused):
                session.answer_open_calls("The turn ended")
            self._inbox.read()
            session.append(end, "agent")
            tally.add(session.events, after=counted)
            reply = self._reply(tally)
            try:
                await session.flush(sync=True)
                put_off += session.events.select(ToolPaused, after=begun)
                await pausing.give_up_subagents(put_off, agent)
            finally:
                agent.ctx.emit(TurnEnded(agent, reply))
        return reply

    def _reply(self, tally: Tally) -> Reply:
        agent = self._agent
        agent.last_reply = tally.reply(agent.session.history, agent.ctx.find(Costs))
        return agent.last_reply


def _text_of(error: Exception) -> str:
    try:
        return well_formed(str(error) or repr(error))
    except Exception:
        return type(error).__name__
