"""A turn as a value. Taking it again resumes it from the session's log, or repeats its reply."""

import attrs
import trio

from snaffle.harness import Harness
from snaffle.kernel import SnaffleError
from snaffle.services.agents import Reply
from snaffle.support.tracebacks import describe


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

    async def take(self, harness: Harness) -> Reply:
        """Run it, or raise `TurnFailed`. The session is let go after, for any machine's next turn."""
        agent = await harness.agent(
            session=self.session, create=True, model=self.model, max_steps=self.max_steps
        )
        try:
            return await agent.run(self.prompt, key=self.key)
        except Exception as error:
            so_far, detail = agent.last_reply or Reply(""), harness.mask(describe(error))
            raise TurnFailed(attrs.evolve(so_far, reason="error", detail=detail)) from error
        finally:
            with trio.CancelScope(shield=True):
                await agent.aclose()
