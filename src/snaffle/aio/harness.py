"""The harness, for asyncio hosts."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import wraps
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, Unpack

from snaffle import harness as core
from snaffle.aio.agent import Agent
from snaffle.aio.bridge import open_in_trio
from snaffle.aio.kernel import Kernel
from snaffle.kernel import SnaffleError
from snaffle.kernel.runtimes.crossing import Crossing, Proxy
from snaffle.services.agents import AgentOptions

T = TypeVar("T")
P = ParamSpec("P")

if TYPE_CHECKING:

    class _Harness(Proxy, core.Harness): ...
else:
    _Harness = Proxy


class OpeningAgent(core.OpeningAgent[Agent]):
    """What `harness.agent()` returns. Await it, or use it in `async with` to have the agent closed."""

    def __init__(self, opening: core.OpeningAgent[Any], crossing: Crossing) -> None:
        super().__init__(self.__aenter__)
        self._opening, self._crossing = opening, crossing

    async def __aenter__(self) -> Agent:
        opened: list[Agent] = []

        async def open_agent() -> None:
            opened.append(Agent(await self._opening, self._crossing))  # type: ignore[abstract]

        try:
            await self._crossing.run(open_agent)
        except asyncio.CancelledError:
            for agent in opened:  # It opened just as its caller gave up, and would hold the session's lock.
                await agent.aclose()
            raise
        [self._opened] = opened
        return self._opened

    async def __aexit__(self, *exception: object) -> None:
        await self._opened.aclose()


class Harness(_Harness):
    """All of `snaffle.Harness`, for asyncio. The async functions that you hand it run on your loop.

    async with open_harness(profile="minimal") as harness, harness.agent(tools=[stock]) as agent:
        reply = await agent.run("Is there any tea left?")
    """

    @property
    def kernel(self) -> Kernel:  # type: ignore[override]
        """The kernel that it runs on."""
        return Kernel(self.proxy_of.kernel, self.proxy_by)

    def agent(self, **options: Unpack[AgentOptions]) -> OpeningAgent:  # type: ignore[override]
        """Start a conversation, or resume `session`. `AgentOptions` says what each option means."""
        return OpeningAgent(
            self.proxy_of.agent(**self.proxy_by.keywords(self.proxy_of, options)), self.proxy_by
        )

    async def call(self, fn: Callable[[core.Harness], Awaitable[T] | T]) -> T:
        """Run `fn(harness)`, sync or trio, in the harness's thread."""
        return await self.proxy_by.run(fn, self.proxy_of)


def _with_callbacks_on(to_host: Crossing, options: dict[str, Any]) -> dict[str, Any]:
    """Have `approve` and `on_notice` called on the host's loop, while the kernel goes on."""
    changed, loop = dict(options), to_host.home.loop  # type: ignore[attr-defined]

    def tell_host(notice: object) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(on_notice, notice, context=to_host.variables())

    async def ask_host(request: object) -> object:
        return await to_host.run(options["approve"], to_host.back.carry(request))

    if callable(on_notice := options.get("on_notice")):
        if inspect.iscoroutinefunction(on_notice):
            raise SnaffleError("on_notice is not awaited. Make it a plain def, which can start a task.")
        changed["on_notice"] = tell_host
    if callable(options.get("approve")):
        changed["approve"] = ask_host
    return changed


def _for_asyncio(
    opener: Callable[P, AbstractAsyncContextManager[core.Harness]],
) -> Callable[P, AbstractAsyncContextManager[Harness]]:
    @asynccontextmanager
    async def open_harness(*args: P.args, **options: P.kwargs) -> AsyncIterator[Harness]:
        def make(to_host: Crossing) -> AbstractAsyncContextManager[core.Harness]:
            return opener(*args, **_with_callbacks_on(to_host, options))

        async with open_in_trio(make) as (harness, crossing):
            yield Harness(harness, crossing)

    return wraps(opener, assigned=["__doc__"])(open_harness)


open_harness = _for_asyncio(core.open_harness)
