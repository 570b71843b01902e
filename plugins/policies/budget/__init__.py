"""Holds agents and their subagents to their budgets, and provides `Costs`."""

import time
import weakref
from collections.abc import Awaitable, Iterator

import attrs

from snaffle.kernel import ConfigError, Context
from snaffle.plugins.policies.budget.meter import COUNTED_CALL, Account, Meter
from snaffle.plugins.policies.budget.prices import Price, Prices
from snaffle.services.agents import Agent, PreStep
from snaffle.services.budget import Budget
from snaffle.services.cost import Costs, Spend
from snaffle.services.log import PluginEvent, TurnEnd, Usage
from snaffle.services.tools import Guard
from snaffle.support.threads import in_thread


@attrs.frozen
class Config:
    """The config of the row `budget`."""

    prices: dict[str, Price] = attrs.Factory(dict)
    """By `provider/name`, or `provider/*` for all of a provider's models."""

    def __attrs_post_init__(self) -> None:
        for model in self.prices:
            if "/" not in model:
                raise ValueError(f'Write "{model}" under prices as provider/name, or as provider/*.')


class Enforcer:
    """Ends a turn before a request that its budgets do not cover, and denies a call that is one too many."""

    def __init__(self, ctx: Context, prices: Prices) -> None:
        self._ctx = ctx
        self._prices = prices
        self._meters: weakref.WeakKeyDictionary[Agent, Meter] = weakref.WeakKeyDictionary()
        self._priced: set[str] = set()
        """The models that are known to have a price."""

    def before_step(self, event: PreStep) -> Awaitable[TurnEnd | None] | None:
        """End the turn if any budget over it is spent. Without a budget there is nothing to await."""
        return self._check(event.agent) if any(self._limits(event.agent)) else None

    async def _check(self, agent: Agent) -> TurnEnd | None:
        for _, budget, account in self._limits(agent):
            if budget.cost is not None:
                await self._price(agent.model, account)
                if account.cost >= budget.cost:
                    return _spent(f"${budget.cost:g}", f"${account.cost:.4g}")
            if budget.tokens is not None and account.tokens >= budget.tokens:
                return _spent(f"{budget.tokens:,} tokens", f"{account.tokens:,}")
            if account.refused:
                return _spent(f"{budget.tool_calls} tool calls", f"{len(account.calls)}")
        return None

    def before_call(self, event: Guard) -> str | None:
        """Count a call in this very step, so that calls which start together cannot share the last place."""
        if not (agent := event.call.agent):
            return None
        id, holders = f"{agent.id}/{event.call.call_id}", set()
        for holder, budget, account in self._limits(agent):
            if budget.tool_calls is not None and id not in account.calls:
                if len(account.calls) >= budget.tool_calls:
                    account.refused = True
                    return f"The budget of {budget.tool_calls} tool calls is spent."
                holders.add(holder)
        for holder in holders:
            holder.session.append(PluginEvent(COUNTED_CALL, id), self._ctx.name)
        return None

    def _limits(self, agent: Agent | None) -> Iterator[tuple[Agent, Budget, Account]]:
        while agent:
            start = agent.session.history.turn_start
            if agent.budget or (start and start.budget):
                for budget, account in self._meters.setdefault(agent, Meter()).accounts(agent):
                    yield agent, budget, account
            agent = agent.parent

    async def _price(self, model: str, account: Account) -> None:
        if model not in self._priced:  # In a thread, as this may be what loads the table.
            if await in_thread(self._prices.of, [Spend(model, Usage(1, 1), time.time())]) is None:
                raise _unknown(model)
            self._priced.add(model)
        while account.unpriced:
            spend = account.unpriced[-1]
            if spend.usage == Usage():
                raise ConfigError(f"A budget on cost cannot be kept, as {spend.model} reported no tokens.")
            if (cost := self._prices.of([spend])) is None:
                raise _unknown(spend.model)
            account.cost += cost
            account.unpriced.pop()


def _spent(limit: str, used: str) -> TurnEnd:
    return TurnEnd("budget", f"The budget of {limit} is spent: {used} used.")


def _unknown(model: str) -> ConfigError:
    return ConfigError(
        f"A budget on cost cannot be kept, as the price of {model or 'an earlier model'} is unknown."
        " Give it under prices in the config of the budget row, or set a budget of tokens."
    )


def apply(ctx: Context, config: Config) -> None:
    """Provide `Costs`, and check each step and each call."""
    prices = Prices(config.prices)
    enforcer = Enforcer(ctx, prices)
    ctx.provide(Costs, prices)
    ctx.on(PreStep, enforcer.before_step)
    ctx.on(Guard, enforcer.before_call)
