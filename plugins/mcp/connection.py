"""Keeps one server connected, follows what it offers, and carries requests to it."""

import contextlib
import functools
import importlib.metadata
import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal, TypeVar

import attrs
import httpx2
import pydantic
import trio
from mcp import Client, MCPError, types
from mcp.client.oauth import OAuthError
from mcp.shared.exceptions import ConnectionClosedError
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from snaffle.kernel import Context
from snaffle.plugins.mcp.asking import Asker
from snaffle.plugins.mcp.entry import Server
from snaffle.plugins.mcp.failures import explain
from snaffle.plugins.mcp.http import collecting_refusals, lost_session
from snaffle.plugins.mcp.listing import Catalog, Lister
from snaffle.plugins.mcp.mending import mend
from snaffle.plugins.mcp.pipes import Broken
from snaffle.plugins.mcp.transports import Transport
from snaffle.services.control import clean
from snaffle.services.host import Notice
from snaffle.services.tools import ToolError

T = TypeVar("T")

FIRST_PAUSE, LONGEST_PAUSE = 0.25, 60.0
"""Seconds between attempts to connect. The pause doubles until a connection has outlasted the longest."""
LIST_PAUSE = 0.1
PROBE_PATIENCE = 3.0
"""Seconds for a program to answer `server/discover`. If it was only slow, the SDK asks it again."""

Follower = Callable[[Catalog], None]
"""Gets what the server offers, at first and after each change."""

_CHANGES = (
    types.ToolListChangedNotification,
    types.PromptListChangedNotification,
    types.ResourceListChangedNotification,
)

# With no handler, Python would print the SDK's tracebacks, which quote the server, on the terminal.
for _logger in ("mcp", "client"):
    logging.getLogger(_logger).addHandler(logging.NullHandler())


@attrs.define
class _Attempt:
    """One connection, from its start to its end."""

    wanted: trio.Event = attrs.Factory(trio.Event)
    """A call is waiting, so the pause before it is cut short."""
    decided: trio.Event = attrs.Factory(trio.Event)
    ended: trio.Event = attrs.Factory(trio.Event)
    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)
    stale: trio.Event = attrs.Factory(trio.Event)
    """The server has changed a list since it was read."""
    greeted: bool = False
    """A version of the protocol has been agreed."""
    client: Client | None = None
    """Set once it is up."""
    why: str = ""

    def drop(self, why: str) -> None:
        self.why = self.why or why
        self.scope.cancel()


class Connection:
    """The link to one server, which is made again whenever it is lost."""

    def __init__(
        self,
        ctx: Context,
        name: str,
        server: Server,
        transport: Transport,
        asker: Asker,
        mask: Callable[[str], str],
    ) -> None:
        self.name, self.asker = name, asker
        self._ctx, self._transport, self._mask = ctx, transport, mask
        self._patience, self._stdio = server.startupTimeout, server.kind == "stdio"
        self._mode = "legacy" if server.kind == "sse" else "auto"
        """How the SDK negotiates: "auto" probes for the newest protocol, and "legacy" is the handshake."""
        self._attempt = self._first = _Attempt()
        self._told = ""

    async def started(self) -> bool:
        """Wait until the first attempt has listed the tools or failed, and say whether it worked."""
        await self._first.decided.wait()
        return self._first.client is not None

    def tell(self, news: str, level: Literal["info", "warning"] = "warning") -> None:
        """A host program may log this to a terminal as it is."""
        self._ctx.emit(Notice(clean(self._mask(f'The MCP server "{self.name}" {news}')), level))

    async def keep(self, followers: Sequence[Follower]) -> None:
        """Never raises: this plugin is a policy, so its failure would stop every other tool."""
        pause = FIRST_PAUSE
        while True:
            attempt, began = self._attempt, trio.current_time()
            with collecting_refusals() as refused:
                try:
                    await self._connect(attempt, followers)
                except Exception as error:
                    attempt.why = explain(error, refused)
            self._attempt = _Attempt()
            if (gist := attempt.why.partition("\n")[0]) != self._told:
                self._told = gist
                self.tell(f"{'was lost' if attempt.client else 'is not available'}. {attempt.why}")
            attempt.decided.set()
            attempt.ended.set()
            if attempt.client and trio.current_time() - began > LONGEST_PAUSE:
                pause = FIRST_PAUSE
            with trio.move_on_after(pause):
                await self._attempt.wanted.wait()
            pause = min(pause * 2, LONGEST_PAUSE)

    async def request(self, send: Callable[[Client], Awaitable[T]]) -> T:
        """Run `send` on the live client. Raises `ToolError` with what is known of the request's fate.

        It is sent again only if the server says that it does not know the session.
        """
        subject = f'The MCP server "{self.name}"'
        for may_repeat in (True, False):
            attempt = await self._ready()
            if not attempt.client:
                raise ToolError(f"{subject} is not available, so the call did not run. {attempt.why}")
            with collecting_refusals() as refused:
                try:
                    return await send(attempt.client)
                except ConnectionClosedError as error:
                    if error.__cause__:  # A network error, which leaves the transport open.
                        attempt.drop(explain(error.__cause__))
                    with trio.move_on_after(5):  # The transport is on its way down, and knows why.
                        await attempt.ended.wait()
                    attempt.drop(explain(error))
                    if isinstance(error.__cause__, httpx2.ConnectError):
                        raise ToolError(f"{subject} is not available. {attempt.why}") from None
                    fate = "was lost during the call, whose outcome is unknown: check before repeating it"
                    raise ToolError(f"{subject} {fate}. {attempt.why}") from None
                except (MCPError, OAuthError, pydantic.ValidationError) as error:
                    failure = explain(error, refused)
            if not (may_repeat and any(map(lost_session, refused))):
                break
            attempt.drop("It has forgotten the session.")
        raise ToolError(f"{subject} failed the call. {failure}")

    async def _ready(self) -> _Attempt:
        if self._attempt.client and self._attempt.scope.cancel_called:
            await self._attempt.ended.wait()
        attempt = self._attempt
        if not attempt.decided.is_set():
            attempt.wanted.set()
            await attempt.decided.wait()
        return attempt

    async def _connect(self, attempt: _Attempt, followers: Sequence[Follower]) -> None:
        """Return or raise only when the connection has ended."""
        deadline = trio.current_time() + self._patience
        try:
            await self._converse(attempt, followers, self._mode, deadline)
        except Exception:
            if (
                attempt.greeted
                or self._mode == "legacy"
                or not self._stdio
                or trio.current_time() >= deadline
            ):
                raise
            # Many older programs exit when their first request is not the handshake.
            await self._converse(attempt, followers, "legacy", deadline)

    async def _converse(
        self, attempt: _Attempt, followers: Sequence[Follower], mode: str, deadline: float
    ) -> None:
        async def on_message(message: object) -> None:
            if isinstance(message, _CHANGES):
                attempt.stale.set()

        async with self._transport() as streams:
            with trio.move_on_at(deadline) as attempt.scope:
                try:
                    async with Client(
                        contextlib.nullcontext(streams),
                        mode=mode,
                        client_info=types.Implementation(
                            name="snaffle", version=importlib.metadata.version("snaffle")
                        ),
                        message_handler=on_message,
                        elicitation_callback=self.asker.elicit,
                        middleware=[self._hurry_probe, mend],
                        cache=None,
                        validate_tool_results=False,  # The pipeline does.
                    ) as client:
                        attempt.greeted, self._mode = True, mode
                        async with trio.open_nursery() as nursery:
                            await nursery.start(self._subscribe, attempt, client)
                            await self._follow(attempt, client, followers)
                finally:
                    attempt.scope.cancel()  # New calls now wait for the next attempt.
            raise Broken(attempt.why or f'It did not answer in {self._patience:g} s ("startupTimeout").')

    async def _hurry_probe(self, message: Any, send: Callable[[Any], Awaitable[Any]]) -> Any:
        """Some older programs ignore the probe, and the SDK would wait ten seconds to try the handshake."""
        if not (self._stdio and message.method == "server/discover"):
            return await send(message)
        with trio.move_on_after(min(PROBE_PATIENCE, self._patience / 3)):
            return await send(message)
        raise MCPError(types.REQUEST_TIMEOUT, "It did not answer the probe.")

    async def _subscribe(self, attempt: _Attempt, client: Client, task_status: trio.TaskStatus[None]) -> None:
        """Since 2026, a server tells of changes only to those who ask. One that refuses is still of use."""
        has = client.server_capabilities
        tools, prompts, resources = (
            bool(it and it.list_changed) for it in (has.tools, has.prompts, has.resources)
        )
        async with contextlib.AsyncExitStack() as stack:
            changes = None
            if client.protocol_version in MODERN_PROTOCOL_VERSIONS and (tools or prompts or resources):
                with contextlib.suppress(MCPError):
                    changes = await stack.enter_async_context(
                        client.listen(
                            tools_list_changed=tools,
                            prompts_list_changed=prompts,
                            resources_list_changed=resources,
                        )
                    )
            task_status.started()
            if changes is not None:
                async for _ in changes:
                    attempt.stale.set()
                raise Broken("It ended the subscription to its lists.")

    async def _follow(self, attempt: _Attempt, client: Client, followers: Sequence[Follower]) -> None:
        lister = Lister(client, self._patience / 6, functools.cache(self.tell))  # Each warning comes once.
        while True:
            attempt.stale = trio.Event()
            attempt.scope.deadline = min(attempt.scope.deadline, trio.current_time() + self._patience)
            catalog = await lister.catalog()
            for follower in followers:
                follower(catalog)
            attempt.scope.deadline, attempt.client = math.inf, client
            attempt.decided.set()
            if self._told:
                self._told = ""
                self.tell("is connected.", "info")
            await attempt.stale.wait()
            await trio.sleep(LIST_PAUSE)
