"""The contract for an agent loop, which decides what happens between a prompt and its reply.

`snaffle.testing.LoopContract` holds its tests.
"""

from collections.abc import Sequence
from typing import NoReturn, Protocol

from snaffle.services.agents import Agent
from snaffle.services.content import ToolCall
from snaffle.services.log import AssistantMessage, EndReason, ToolResult


class Turn(Protocol):
    """A running turn, as a loop sees it. It does all the logging, so laws 19 and 20 hold under any loop.

    Call its methods one at a time. A stop, a limit, a refusal, a pause or a tool's `call.end_turn()`
    cancels the loop where it waits.
    """

    @property
    def agent(self) -> Agent:
        """Whose turn it is. `agent.inject(text, source)` tells the model something at the next step."""

    async def ask_model(self) -> AssistantMessage:
        """Take one step: send the history, with whatever has been said meanwhile, and log the reply.

        Calls of the previous reply that were not run get a result that says so. Raises `ModelError`.
        """

    async def run_tools(self, calls: Sequence[ToolCall]) -> Sequence[ToolResult]:
        """Run some or all of the latest reply's calls, under policy, and return their results in order."""

    async def end(self, reason: EndReason = "completed", detail: str = "") -> NoReturn:
        """End the turn now, for a reason of the loop's own."""


class Loop(Protocol):
    """The steps of a turn. One loop serves every agent, so keep a turn's state in local variables.

    class OneRound:
        max_steps = 250

        async def run(self, turn):
            if calls := (await turn.ask_model()).calls:
                await turn.run_tools(calls)
                await turn.ask_model()
    """

    @property
    def max_steps(self) -> int:
        """The most steps that a turn may take, for agents that set no limit. The turn enforces it."""

    async def run(self, turn: Turn) -> None:
        """Answer the prompt, which is in the history. The model's last message is the turn's reply.

        It is called again if a user's steering is still unanswered when it returns, and to resume a turn
        that was cut short or paused. If a crash left a whole reply as the last word, the first `ask_model`
        returns that one. If `run` raises, the turn ends as an `error`.
        """
