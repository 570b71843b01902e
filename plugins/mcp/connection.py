"""Keeps one server connected, follows its list of tools, and carries calls to it."""

import contextlib
import importlib.metadata
import logging
import math
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Literal

import attrs
import httpx2
import pydantic
import trio
from mcp import Client, MCPError, types
from mcp.shared.dispatcher import ProgressFnT
from mcp.shared.exceptions import ConnectionClosedError
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from snaffle.kernel import Context
from snaffle.plugins.mcp.http import explain_status, lost_session, refusals
from snaffle.plugins.mcp.pipes import Broken
from snaffle.plugins.mcp.transports import Transport
from snaffle.services.control import clean
from snaffle.services.host import Notice
from snaffle.services.tools import ToolError

MAX_TOOLS = 10_000
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 60.0
"""Seconds between attempts to connect. The pause doubles until a connection has outlasted the longest."""
LIST_PAUSE = 0.1

OnTools = Callable[[list[types.Tool], str | None], None]
"""Gets the server's tools and its instructions."""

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
    client: Client | None = None
    """Set once it is up."""
    why: str = ""

    def drop(self, why: str) -> None:
        self.why = self.why or why
        self.scope.cancel()


class Connection:
    """The link to one server, which is made again whenever it is lost."""

    def __init__(
        self, ctx: Context, name: str, transport: Transport, patience: float, mask: Callable[[str], str]
    ) -> None:
        self.name = name
        self._ctx, self._transport, self._patience, self._mask = ctx, transport, patience, mask
        self._attempt = _Attempt()
        self._told = ""
        self.tried = self._attempt.decided
        """Set when the first attempt has listed the tools, or failed."""

    def tell(self, news: str, level: Literal["info", "warning"] = "warning") -> None:
        """A host program may log this to a terminal as it is."""
        self._ctx.emit(Notice(clean(self._mask(f'The MCP server "{self.name}" {news}')), level))

    async def keep(self, on_tools: OnTools) -> None:
        """Never raises: this plugin is a policy, so its failure would stop every other tool."""
        pause = FIRST_PAUSE
        while True:
            attempt, began = self._attempt, trio.current_time()
            with _collecting() as refused:
                try:
                    await self._connect(attempt, on_tools)
                except Exception as error:
                    attempt.why = _explain(error, refused)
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

    async def call(self, tool: str, arguments: dict[str, Any], progress: ProgressFnT) -> types.CallToolResult:
        """A call is sent again only if the server says that it does not know the session."""
        subject = f'The MCP server "{self.name}"'
        for may_repeat in (True, False):
            attempt = await self._ready()
            if not attempt.client:
                raise ToolError(f"{subject} is not available, so the call did not run. {attempt.why}")
            with _collecting() as refused:
                try:
                    return await attempt.client.call_tool(tool, arguments, progress_callback=progress)
                except ConnectionClosedError as error:
                    if error.__cause__:  # A network error, which leaves the transport open.
                        attempt.drop(_explain(error.__cause__))
                    with trio.move_on_after(5):  # The transport is on its way down, and knows why.
                        await attempt.ended.wait()
                    attempt.drop(_explain(error))
                    if isinstance(error.__cause__, httpx2.ConnectError):
                        raise ToolError(f"{subject} is not available. {attempt.why}") from None
                    fate = "was lost during the call, whose outcome is unknown: check before repeating it"
                    raise ToolError(f"{subject} {fate}. {attempt.why}") from None
                except (MCPError, pydantic.ValidationError) as error:
                    failure = _explain(error, refused)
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

    async def _connect(self, attempt: _Attempt, on_tools: OnTools) -> None:
        """Return or raise only when the connection has ended."""
        stale = trio.Event()

        async def on_message(message: object) -> None:
            if isinstance(message, types.ToolListChangedNotification):
                stale.set()

        async def follow(client: Client) -> None:
            nonlocal stale
            while True:
                stale = trio.Event()
                attempt.scope.deadline = min(attempt.scope.deadline, trio.current_time() + self._patience)
                on_tools(await _list_tools(client), client.instructions)
                attempt.scope.deadline, attempt.client = math.inf, client
                attempt.decided.set()
                if self._told:
                    self._told = ""
                    self.tell("is connected.", "info")
                await stale.wait()
                await trio.sleep(LIST_PAUSE)

        async def converse(streams: Any, mode: str) -> None:
            async with Client(
                contextlib.nullcontext(streams),
                mode=mode,
                client_info=types.Implementation(
                    name="snaffle", version=importlib.metadata.version("snaffle")
                ),
                message_handler=on_message,
                middleware=[_mend_schemas],
                cache=None,
                validate_tool_results=False,  # The pipeline does.
            ) as client:
                tools = client.server_capabilities.tools
                if not (client.protocol_version in MODERN_PROTOCOL_VERSIONS and tools and tools.list_changed):
                    return await follow(client)
                async with client.listen(tools_list_changed=True) as changes, trio.open_nursery() as nursery:
                    nursery.start_soon(follow, client)
                    async for _ in changes:
                        stale.set()
                    raise Broken("It ended the subscription to its list of tools.")

        async def run(mode: str) -> None:
            async with self._transport() as streams:
                with trio.move_on_after(self._patience) as attempt.scope:
                    try:
                        await converse(streams, mode)
                    finally:
                        attempt.scope.cancel()  # New calls now wait for the next attempt.
                raise Broken(attempt.why or f'It did not answer in {self._patience:g} s ("startupTimeout").')

        # The handshake comes first, as many servers exit on the probe that the newest ones expect.
        try:
            await run("legacy")
        except Exception as error:
            if attempt.client or not isinstance(_cause(error), MCPError):
                raise
            if isinstance(_cause(error), ConnectionClosedError):
                raise
            await run("auto")


async def _mend_schemas(message: Any, send: Callable[[Any], Awaitable[dict[str, Any]]]) -> dict[str, Any]:
    """The SDK refuses a whole list if one schema in it does not say that it is of an object."""
    result = await send(message)
    match message.method, result:
        case "tools/list", {"tools": list(tools)}:
            for tool in (each for each in tools if isinstance(each, dict)):
                tool["inputSchema"] = {"type": "object"} | (tool.get("inputSchema") or {})
                if (tool.get("outputSchema") or {}).get("type") != "object":
                    tool.pop("outputSchema", None)
    return result


async def _list_tools(client: Client) -> list[types.Tool]:
    tools: list[types.Tool] = []
    cursor = None
    while client.server_capabilities.tools:
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if len(tools) > MAX_TOOLS:
            raise Broken(f"It lists more than {MAX_TOOLS:,} tools.")
        if not (cursor := page.next_cursor):
            break
    return tools


@contextlib.contextmanager
def _collecting() -> Iterator[list[httpx2.Response]]:
    token = refusals.set(refused := list[httpx2.Response]())
    try:
        yield refused
    finally:
        refusals.reset(token)


def _cause(error: BaseException) -> BaseException:
    """Of what the SDK's tasks raise together, the transport's own account is the best."""
    if not isinstance(error, BaseExceptionGroup):
        return error
    return max(map(_cause, error.exceptions), key=lambda each: isinstance(each, Broken))


def _notes(error: BaseException) -> Iterator[str]:
    yield from getattr(error, "__notes__", ())
    for inner in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
        yield from _notes(inner)


def _explain(error: BaseException, refused: list[httpx2.Response] | None = None) -> str:
    cause = _cause(error)
    if isinstance(cause, ConnectionClosedError):
        cause = cause.__cause__ or cause
    match cause:
        case Broken():
            why = str(cause)
        case httpx2.HTTPStatusError():
            why = explain_status(cause.response)
        case httpx2.RequestError():
            why = f"The request to it failed: {str(cause).removesuffix('.') or type(cause).__name__}."
        case MCPError():
            why = f"{explain_status(refused[-1]) if refused else ''} Error {cause.code}: {cause.message}"
        case pydantic.ValidationError():
            first = cause.errors()[0]
            why = f"Its answer breaks the protocol, at {'.'.join(map(str, first['loc']))}: {first['msg']}."
        case _:
            why = f"{type(cause).__name__}: {cause}"
    return "\n".join([why.strip(), *_notes(error)])
