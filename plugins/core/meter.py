"""The default `meter` service, which counts a session's tokens and cost, and `/cost`."""

import contextlib

import msgspec

from snaffle.kernel import Context, SnaffleError
from snaffle.services.agents import Agent
from snaffle.services.commands import Commands
from snaffle.services.cost import SPENDING, Costs, spending
from snaffle.services.history import History
from snaffle.services.llm import Llm
from snaffle.services.log import AssistantMessage
from snaffle.services.meter import Meter, Reading
from snaffle.support.threads import in_thread


class LogMeter(msgspec.Struct, frozen=True):
    """Implements `Meter` from the session's log."""

    _ctx: Context
    _llm: Llm

    async def read(self, agent: Agent) -> Reading:
        """Return the numbers as they stand."""
        window, costs = None, self._ctx.find(Costs)
        with contextlib.suppress(SnaffleError):  # The model's provider has been unloaded.
            window = self._llm.provider(agent.model).context_window(agent.model.partition("/")[2])
        context, spends = _context(agent.session.history), spending(agent.session.events.select(*SPENDING))
        cost = await in_thread(costs.of, spends, abandon_on_cancel=True) if costs else None
        return Reading(context, window, cost)


def _context(history: History) -> int | None:
    """A count from before the latest compaction no longer holds."""
    replies = (message for message in reversed(history.messages) if type(message) is AssistantMessage)
    if counted := next((reply for reply in replies if reply.usage.input), None):
        return counted.usage.input + counted.usage.output if counted.seq > history.compacted else None
    return None if history.messages else 0


def apply(ctx: Context, llm: Llm, commands: Commands | None) -> None:
    """Provide `Meter`, and add `/cost`."""
    meter = LogMeter(ctx, llm)

    async def cost(agent: Agent, argument: str) -> str:
        reading, usage = await meter.read(agent), agent.usage
        price = reading.describe_cost()
        if reading.cost is None:
            price = "unknown. If the model's price is missing, give it under `prices` in the row `budget`."
        context = "unknown until the next reply" if reading.context is None else reading.describe_context()
        return (
            f"Cost     {price}\n"
            f"Tokens   {usage.input:,} in ({usage.cache_read:,} from the cache), {usage.output:,} out\n"
            f"Context  {context}"
        )

    ctx.provide(Meter, meter)
    if commands:
        commands.register("cost", "Show this session's cost, tokens and context.", cost, fallback=True)
