"""A turn as a value. Taking it again resumes it from the session's log, or repeats its reply."""

import contextlib
import math
from typing import Any

import attrs
import msgspec
import trio

from snaffle.harness import Harness
from snaffle.kernel import SnaffleError, Stuck
from snaffle.services.agents import Reply
from snaffle.services.approval import Answer
from snaffle.services.log import EndReason, Pending, Usage
from snaffle.services.output import output_of
from snaffle.support.tracebacks import describe

TIMED_OUT = "It ran out of time."
"""The detail of a reply that a turn's `timeout` has stopped."""


class TurnFailed(SnaffleError):
    """A turn raised an error. `reply` describes it, with the turn's steps and tokens so far."""

    def __init__(self, reply: Reply) -> None:
        super().__init__(reply.detail)
        self.reply = reply


@attrs.frozen
class Turn:
    """One prompt for one session, as `run_turn` sends it to a worker: `Turn("s1", "first", "Hello.")`."""

    session: str
    """It is made if there is none."""
    key: str
    """Tells this turn from the session's others."""
    prompt: str
    model: str | None = None
    max_steps: int | None = None
    answers: dict[str, Answer | bool | str] = attrs.Factory(dict)
    """If the turn has paused, by call id. One for a call that no longer waits is left out."""
    output_schema: dict[str, Any] | None = None
    """A JSON Schema. With one, the text of a completed reply is JSON that fits it."""
    workspace: str | None = None
    """For a new session, in place of the harness's."""
    timeout: float | None = None
    """Seconds for each attempt, after which the turn is stopped."""

    async def take(self, harness: Harness) -> Reply:
        """Run it, or raise `TurnFailed`. The session is let go after, for any machine's next turn."""
        agent = await harness.agent(
            session=self.session,
            create=True,
            model=self.model,
            max_steps=self.max_steps,
            workspace=self.workspace,
        )
        output = str if self.output_schema is None else output_of(self.output_schema)
        try:
            with trio.move_on_after(self.timeout or math.inf):
                reply = await agent.run(self.prompt, output=output, key=self.key)
                due = self.answers.keys() & {call.call_id for call in reply.pending}
                return await agent.resume({id: self.answers[id] for id in due}) if due else reply
            return attrs.evolve(agent.last_reply or Reply(""), reason="stopped", detail=TIMED_OUT)
        except Exception as error:
            so_far, detail = agent.last_reply or Reply(""), harness.mask(describe(error))
            raise TurnFailed(attrs.evolve(so_far, reason="error", detail=detail)) from error
        finally:
            # How the turn ended is in the log by now. The kernel reports what is slow to close.
            with trio.CancelScope(shield=True), contextlib.suppress(Stuck):
                await agent.aclose()


class _Packed(msgspec.Struct):
    text: str
    reason: EndReason
    detail: str
    usage: Usage
    steps: int
    pending: tuple[Pending, ...] = ()
    cost: float | None = None


def pack(reply: Reply) -> Any:
    """Turn a reply into plain data for another machine, which may not know this one's prices."""
    return msgspec.to_builtins(msgspec.convert(reply, _Packed, from_attributes=True))


def unpack(data: Any) -> Reply:
    """Turn what `pack` gave back into a reply."""
    fields = msgspec.structs.asdict(msgspec.convert(data, _Packed))
    cost = fields.pop("cost")
    return Reply(**fields, price=lambda: cost)
