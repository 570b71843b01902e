"""What a request costs: by the prices in the config, or else by the table that ships with genai-prices."""

import math
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime

import attrs

from snaffle.services.cost import Spend
from snaffle.services.log import Usage


@attrs.frozen
class Price:
    """US dollars for a million tokens. Those of the cache cost as much as other input, unless set."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None

    def __attrs_post_init__(self) -> None:
        for name, amount in attrs.asdict(self).items():
            if amount is not None and not 0 <= amount < math.inf:
                raise ValueError(f"The price of {name} must be a number from 0 up, not {amount}.")

    def of(self, usage: Usage) -> float:
        """Return what these tokens cost."""
        fresh = usage.input - usage.cache_read - usage.cache_write
        read = self.input if self.cache_read is None else self.cache_read
        write = self.input if self.cache_write is None else self.cache_write
        cached = usage.cache_read * read + usage.cache_write * write
        return (fresh * self.input + cached + usage.output * self.output) / 1e6


@attrs.frozen
class Prices:
    """The default `Costs`."""

    overrides: Mapping[str, Price]

    def of(self, spends: Iterable[Spend]) -> float | None:
        """Return the sum in US dollars, or None if any part is unknown."""
        total = 0.0
        for spend in spends:
            if spend.usage == Usage() or (cost := self._cost(spend)) is None:
                return None
            total += cost
        return total

    def _cost(self, spend: Spend) -> float | None:
        provider, _, name = spend.model.partition("/")
        if price := self.overrides.get(spend.model) or self.overrides.get(f"{provider}/*"):
            return price.of(spend.usage)
        if not name:
            return None
        import genai_prices

        usage = genai_prices.Usage(
            input_tokens=spend.usage.input,
            output_tokens=spend.usage.output,
            cache_read_tokens=spend.usage.cache_read,
            cache_write_tokens=spend.usage.cache_write,
        )
        when = datetime.fromtimestamp(spend.time, UTC)
        try:
            found = genai_prices.calc_price(usage, name, provider_id=provider, genai_request_timestamp=when)
        except (LookupError, ValueError):
            return None
        return float(found.total_price) or None  # The table also lists models that it has no price for.
