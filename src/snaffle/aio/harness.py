"""The harness, for asyncio hosts."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import cached_property, wraps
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


class OpeningAgent(Coroutine[Any, Any, Agent]):
    """What `harness.agent()` returns. Await it, or use it in `async with` to have the agent closed."""

    def __init__(self, opening: core.OpeningAgent, crossing: Crossing) -> None:
        self._opening, self._crossing = opening, crossing

    # It is a whole coroutine, so that `asyncio.create_task` and a task group take it too.
    @cached_property
    def _steps(self) -> Generator[Any, None, Agent]:
        return self.__aenter__().__await__()

    def __await__(self) -> Generator[Any, None, Agent]:
        return self._steps

    def send(self, value: None) -> Any:
        return self._steps.send(value)

    def throw(self, *error: Any) -> Any:
        return self._steps.throw(*error)

    def close(self) -> None:
        self._steps.close()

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
        [self._agent] = opened
        return self._agent

    async def __aexit__(self, *exception: object) -> None:
        await self._agent.aclose()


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

    if on_notice := options.get("on_notice"):
        if inspect.iscoroutinefunction(on_notice):
            raise SnaffleError("on_notice is not awaited. Make it a plain def, which can start a task.")
        changed["on_notice"] = tell_host
    if options.get("approve"):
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
