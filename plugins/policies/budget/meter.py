"""What an agent has spent, going by its log, so that a reload or a restart loses nothing."""

from collections.abc import Iterator

import msgspec

from snaffle.services.agents import Agent
from snaffle.services.budget import Budget
from snaffle.services.cost import SPENDING, Spend, spending
from snaffle.services.log import PluginEvent, TurnStart

COUNTED_CALL = "budget/call"
"""The name of the event that counts a tool call, in the log of each agent that has a limit on them."""


class Account(msgspec.Struct):
    """What has been spent by a whole session, or for one prompt."""

    tokens: int = 0
    cost: float = 0.0
    unpriced: list[Spend] = []
    """The requests that `cost` leaves out. They are priced only under a limit on cost."""
    calls: set[str] = set()
    refused: bool = False
    """A call has been refused in this turn, for being one too many."""


class Meter:
    """Reads one agent's log as it grows."""

    def __init__(self) -> None:
        self._read = 0
        self._session = Account()
        self._prompts: dict[int, Account] = {}
        """By the seq of the prompt's first turn."""
        self._prompt = Account()
        self._budget: Budget | None = None

    def accounts(self, agent: Agent) -> Iterator[tuple[Budget, Account]]:
        """Yield the agent's budget and its run's, where they are set, each with what counts against it."""
        history = agent.session.history
        model = history.snapshot.model if history.snapshot else agent.model
        for event in agent.session.events.select(TurnStart, PluginEvent, *SPENDING, after=self._read):
            if type(event) is TurnStart:
                self._prompt = self._prompts.setdefault(event.continues or event.seq, Account())
                self._budget = event.budget
                self._session.refused = self._prompt.refused = False
            for account in (self._session, self._prompt):
                if type(event) is PluginEvent and event.name == COUNTED_CALL:
                    account.calls.add(event.data)
                for spend in spending([event], model):
                    account.tokens += spend.usage.input + spend.usage.output
                    account.unpriced.append(spend)
        self._read = len(agent.session.events)
        if agent.budget:
            yield agent.budget, self._session
        if self._budget and history.in_turn:
            yield self._budget, self._prompt
