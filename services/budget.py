"""Limits on what an agent may spend."""

import math

import msgspec


class Budget(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The most that an agent or one run may spend, with its subagents and compaction.

        reply = await agent.run("Tidy up.", budget=Budget(tokens=50_000, cost=0.25, tool_calls=10))

    Once a limit is reached no more requests are sent, and the turn ends with the reason `budget`.
    """

    tokens: int | None = None
    """Input and output together."""
    cost: float | None = None
    """In US dollars. A model whose price is unknown is refused."""
    tool_calls: int | None = None

    def __post_init__(self) -> None:
        for name, value in msgspec.structs.asdict(self).items():
            kinds, wanted = ((int, float), "a number") if name == "cost" else ((int,), "a whole number")
            if value is not None and not (type(value) in kinds and 0 <= value < math.inf):
                raise ValueError(f"Budget: {name} must be {wanted} from 0 up, not {value!r}.")
