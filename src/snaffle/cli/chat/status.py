"""Chat's status line: the model, the mode, the context used and the cost."""

import contextlib
from collections.abc import Awaitable, Callable

from rich.cells import cell_len, set_cell_size

from snaffle.cli.chat.conversation import Conversation
from snaffle.kernel import SnaffleError
from snaffle.services.control import clean
from snaffle.services.jobs import Jobs
from snaffle.services.meter import Meter, Reading
from snaffle.services.modes import Modes


class Status:
    """Keeps the latest reading of the meter, so that the line can be drawn without waiting."""

    def __init__(self, chat: Conversation) -> None:
        self._chat = chat
        self._reading: Reading | None = None

    async def follow(self, changed: Callable[[], Awaitable[object]], draw: Callable[[], None]) -> None:
        """Read the meter again, and draw, whenever the conversation has moved on."""
        read = None
        while True:
            agent = self._chat.agent
            if read == (now := (agent.id, agent.model, len(agent.session.events))):
                await changed()
                continue
            read = now
            with contextlib.suppress(SnaffleError):  # The meter is being reloaded.
                meter = self._chat.harness.kernel.find(Meter)
                self._reading = await meter.read(agent) if meter else None
            draw()

    def line(self, width: int) -> str:
        """Return the line. Where it is too long, labels go first, and then the model's name is cut."""
        kernel, agent, reading = self._chat.harness.kernel, self._chat.agent, self._reading
        parts = [modes.current(agent)] if (modes := kernel.find(Modes)) else []
        if reading:
            parts += [f"context {reading.describe_context()}", reading.describe_cost()]
        if (jobs := kernel.find(Jobs)) and (running := sum(job.state == "running" for job in jobs.of(agent))):
            parts.append(f"{running} job{'s' * (running > 1)}")
        model, rest = clean(agent.model), "".join(f" · {part}" for part in parts)
        if cell_len(model + rest) >= width:
            model = model.rpartition("/")[2]
            rest = "".join(f" {part.removeprefix('context ').partition(' of ')[0]}" for part in parts)
        if cell_len(model) > (room := max(width - cell_len(rest) - 1, 2)):
            model = set_cell_size(model, room - 1) + "…"
        return model + rest
