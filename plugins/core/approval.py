"""The default `approval` service: asks whoever can answer whether a call may run."""

import weakref
from collections.abc import Sequence

import msgspec
import trio

from snaffle.kernel import Context, PluginError, SnaffleError
from snaffle.services.agents import Agent
from snaffle.services.approval import Answer, Approval, ApprovalRequest, RuleOffer, RuleWanted, wording
from snaffle.services.host import Notice
from snaffle.services.tools import Ask, Call


class AskingApproval:
    """An `Approval` that sends out an `ApprovalRequest`, and remembers what a session has allowed."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._grants: dict[str, set[object]] = {}
        """By session id, so that they outlast an agent that is closed while idle. They are not saved."""
        self._queues: weakref.WeakKeyDictionary[Agent, trio.StrictFIFOLock] = weakref.WeakKeyDictionary()

    async def request(self, call: Call, asks: Sequence[Ask]) -> Answer:
        """An agent asks one question at a time, as an answer may cover the calls that wait."""
        queue = trio.StrictFIFOLock()
        async with self._queues.setdefault(call.agent, queue) if call.agent else queue:
            asks = [ask for ask in asks if not self._granted(call, ask)]
            if not asks:
                return Answer("session", "allowed earlier for this session")
            reason, covers = wording(call, asks)
            # An answer that was given later has not been shown any rule.
            offer = None if call.trace.answer else await self._ctx.serial(RuleWanted(call, asks))
            request = ApprovalRequest(call, reason, covers, offer.rule if offer else None)
            answer = call.trace.answer or await self._ctx.serial(request)
            if answer is None:
                return Answer("reject", _nobody(call, reason, asks), by=self._ctx.name)
            if not isinstance(answer, Answer):
                raise PluginError(f"An approval must be an Answer, not {type(answer).__name__}.")
            if answer.choice == "session" and call.agent:
                self._grants.setdefault(call.agent.id, set()).update(_grant(call, ask) for ask in asks)
            if answer.choice == "always":
                return Answer("once", await self._keep(offer) if offer else "", answer.by)
            return answer

    async def _keep(self, offer: RuleOffer) -> str:
        """Save a rule, and return the reason for the log. The call is allowed even if that fails."""
        try:
            await offer.save()
        except SnaffleError as error:
            self._ctx.emit(Notice(f"The rule {offer.rule} was not saved. {error}", "warning"))
            return "once"
        return f'always, by the rule "{offer.rule}"'

    def _granted(self, call: Call, ask: Ask) -> bool:
        """What an agent may do, its subagents may. It does not hold the other way round."""
        grant, agent = _grant(call, ask), call.agent
        while agent:
            if grant in self._grants.get(agent.id, ()):
                return True
            agent = agent.parent
        return False


def _grant(call: Call, ask: Ask) -> object:
    tool = call.name, call.owner and call.owner.name
    if ask.covers:
        return tool, ask.covers
    # With the same arguments a path may lead elsewhere, or a change be another one. The card tells.
    return tool, ask.reason, call.background, msgspec.json.encode([call.arguments, call.card], order="sorted")


def _nobody(call: Call, reason: str, asks: Sequence[Ask]) -> str:
    if all(ask.unless_allowed for ask in asks):
        other = f'add a rule for "{call.name}" under allow in the config of the permissions row'
    else:
        other = "change the rule or policy that asks"
    return (
        f"It needs approval, and there is nobody to ask. {reason.removesuffix('.')}. The user can run"
        f" Snaffle in a terminal or the web UI, pass approve= to open_harness, or {other}."
    )


def apply(ctx: Context) -> None:
    """Provide `Approval`."""
    ctx.provide(Approval, AskingApproval(ctx))
