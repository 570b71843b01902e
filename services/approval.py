"""The contract for the `approval` service, and the event through which a user is asked about a call."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, Protocol, get_args

import attrs

from snaffle.kernel import Serial, SnaffleError
from snaffle.services.cards import Card
from snaffle.services.content import well_formed
from snaffle.support.threads import in_thread

if TYPE_CHECKING:
    from snaffle.services.tools import Ask, Call

Choice = Literal["once", "session", "always", "reject", "later"]


@attrs.frozen
class Answer:
    """Whether a call may run: `Answer("once")`, `Answer("session")` or `Answer("reject", "Not today.")`.

    `Answer("later")` puts the call off: the turn ends as `paused`, until `agent.resume` brings the answer.
    `Answer("always")` saves the request's `rule`. Where none was offered, it counts as `once`.
    """

    choice: Choice
    reason: str = ""
    """For the model to read."""
    by: str = "user"

    def __attrs_post_init__(self) -> None:
        if self.choice not in get_args(Choice):
            raise ValueError(f"An Answer is one of {', '.join(get_args(Choice))}, not {self.choice!r}.")


Answers = Mapping[str, Answer | bool | str]
"""What resumes a paused turn, by call id: an `Answer` or a bool for an approval, a text for a question."""


class NotPending(SnaffleError):
    """An answer is for a call that does not wait for one, perhaps because someone else was quicker."""


@attrs.frozen
class ApprovalRequest(Serial[Answer], name="approval/request"):
    """A listener that can reach the user for this call answers. Any other returns None."""

    call: Call
    reason: str
    covers: str = "this exact call"
    """What "allow for the session" would allow. Show it with that choice."""
    rule: str | None = None
    """What "always allow" would save for this workspace, such as `bash(pytest *)`. None: do not offer it."""

    @property
    def card(self) -> Card | None:
        """The command or diff, if the tool presents one. Lead with it, or else with the arguments."""
        return self.call.card

    @property
    def can_wait(self) -> bool:
        """Whether `Answer("later")` pauses the turn. For a nested or direct call it counts as a rejection."""
        return self.call.trace.can_wait and not self.call.trace.runs


@attrs.frozen
class RuleOffer:
    """A rule that would settle such calls from now on, and the way to save it."""

    rule: str
    save: Callable[[], Awaitable[None]]


@attrs.frozen
class RuleWanted(Serial[RuleOffer], name="approval/rule"):
    """The user is about to be asked. A policy answers if a rule of its own could settle all of `asks`."""

    call: Call
    asks: Sequence[Ask]


Approver = Callable[[ApprovalRequest], Awaitable[Answer | bool | None] | Answer | bool | None]


class Approval(Protocol):
    """Decides about the calls that a policy wants approved.

    To answer for the user, listen to `ApprovalRequest`. Replace this service only to change how questions
    are put together, or how "allow for the session" is remembered.
    """

    async def request(self, call: Call, asks: Sequence[Ask]) -> Answer:
        """Settle all that the policies ask about a call, as one question. With nobody to ask, reject it.

        It may take as long as it likes, and is cancelled if the turn is stopped. Raising denies the call.
        If it once answered `later`, then `call.trace.answer` is what the user has since said to these asks.
        """


def wording(call: Call, asks: Sequence[Ask]) -> tuple[str, str]:
    """Put several asks as one question: why the call needs approval, and what `session` would allow."""
    reason = " ".join(dict.fromkeys(ask.reason for ask in asks))
    covers = ", and ".join(dict.fromkeys(ask.covers or "this exact call" for ask in asks))
    return call.trace.mask(well_formed(reason)), call.trace.mask(well_formed(covers))


def answering(approve: Approver) -> Callable[[ApprovalRequest], Awaitable[Answer | None]]:
    """Make a listener of a host's callback. A plain one gets a thread of its own, as a person may be slow."""

    async def listener(request: ApprovalRequest) -> Answer | None:
        answer = (
            approve(request)
            if inspect.iscoroutinefunction(approve)
            else await in_thread(approve, request, abandon_on_cancel=True)
        )
        answer = await answer if inspect.isawaitable(answer) else answer
        return Answer("once" if answer else "reject") if isinstance(answer, bool) else answer

    return listener
