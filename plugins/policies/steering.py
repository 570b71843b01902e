"""Lets a user's message overtake the calls that the model asked for before it had read that message."""

from snaffle.kernel import Context
from snaffle.services.tools import Deny, PreExecute


def apply(ctx: Context) -> None:
    """Refuse a call that has not started while a steering message waits, so that "stop" comes in time."""

    def overtake(event: PreExecute) -> Deny | None:
        call = event.call
        if call.agent is None or call.trace.resumed:
            return None
        history = call.agent.session.history
        if call.call_id in history.unanswered and any(each.steering for each in history.queued.values()):
            return Deny("The user has sent a new message. Read it, and call again only if that still fits.")
        return None

    ctx.on(PreExecute, overtake)
