"""The `approval` service: asks whoever can answer whether a call may run."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Literal

import attrs

from snaffle.kernel import Context, Serial

if TYPE_CHECKING:
    from snaffle.services.agents import Agent
    from snaffle.services.tools import Ask, Call


@attrs.frozen
class Answer:
    choice: Literal["once", "session", "reject"]
    reason: str = ""
    """For the model to read."""
    by: str = "user"


@attrs.frozen
class ApprovalRequest(Serial[Answer], name="approval/request"):
    """A listener that can reach the user for this call answers. Any other returns None."""

    call: Call
    reason: str


class Approval:
    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._grants: weakref.WeakKeyDictionary[Agent, set[tuple[str, str]]] = weakref.WeakKeyDictionary()

    async def request(self, call: Call, ask: Ask) -> Answer:
        grant = call.name, ask.reason
        if call.agent and grant in self._grants.get(call.agent, ()):
            return Answer("session", "allowed earlier for this session")
        answer = await self._ctx.serial(ApprovalRequest(call, ask.reason))
        if answer is None:
            return Answer(
                "reject",
                f"It needs approval ({ask.reason}), and there is nobody to ask."
                " The user can run in a terminal, or add an allow rule to the permissions row.",
                by=self._ctx.name,
            )
        if answer.choice == "session" and call.agent:
            self._grants.setdefault(call.agent, set()).add(grant)
        return answer


def apply(ctx: Context) -> None:
    ctx.provide(Approval, Approval(ctx))
