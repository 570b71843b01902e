"""A turn as a value. Taking it again resumes it from the session's log, or repeats its reply."""

import attrs
import trio

from snaffle.harness import Harness
from snaffle.services.agents import Reply


@attrs.frozen
class Turn:
    session: str
    """It is made if there is none."""
    key: str
    """Tells this turn from the session's others."""
    prompt: str
    model: str | None = None
    max_steps: int | None = None

    async def take(self, harness: Harness) -> Reply:
        """The session is held only meanwhile, so that its next turn can be taken anywhere."""
        agent = await harness.agent(
            session=self.session, create=True, model=self.model, max_steps=self.max_steps
        )
        try:
            return await agent.run(self.prompt, key=self.key)
        finally:
            with trio.CancelScope(shield=True):
                await agent.aclose()
