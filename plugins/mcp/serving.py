"""Offers the registered tools to an MCP client. Each call passes the whole pipeline."""

import base64
import contextlib
import contextvars
import importlib.metadata
import itertools
import math
import secrets
from collections.abc import Callable
from typing import Any

import attrs
import msgspec
import trio
from mcp import MCPError, types
from mcp.server import NotificationOptions, Server, ServerRequestContext
from mcp.server.session import ServerSession
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from snaffle.kernel import Kernel, SnaffleError
from snaffle.kernel.tree import Tree
from snaffle.plugins.mcp.pipes import Streams
from snaffle.services.approval import Answer, ApprovalRequest
from snaffle.services.content import Content, Text
from snaffle.services.credentials import Credentials
from snaffle.services.log import ToolResult, ToolSchema
from snaffle.services.questions import Question
from snaffle.services.tools import Tools, map_text

INTERVAL = 0.1
"""Seconds between looks at the list of tools."""
HEARTBEAT = 1.0
PATIENCE = 3600.0
"""Seconds that a call is kept for a client to come back with an answer."""

Request = ServerRequestContext[Any, Any]
Form = types.ElicitRequestFormParams

_current: contextvars.ContextVar["_Exchange"] = contextvars.ContextVar("exchange")


@attrs.frozen
class _Asking:
    form: Form
    answer: trio.MemorySendChannel[types.ElicitResult | None]


class _Exchange:
    """One call. It has a task of its own, as a client on the 2026 protocol answers in a new request."""

    def __init__(self, can_ask: bool) -> None:
        self.can_ask = can_ask
        self.scope = trio.CancelScope()
        self.beats = itertools.count(1)
        self.post, self.events = trio.open_memory_channel[_Asking | types.CallToolResult](math.inf)

    async def ask(self, message: str, field: str, schema: dict[str, Any]) -> Any:
        """Return what the user put in the field, False if they declined, or None if they cannot be asked."""
        if not self.can_ask:
            return None
        answer, answers = trio.open_memory_channel[types.ElicitResult | None](1)
        fields = {"type": "object", "properties": {field: schema}, "required": [field]}
        self.post.send_nowait(_Asking(Form(message=message, requested_schema=fields), answer))
        if (result := await answers.receive()) is None:
            return None
        return result.action == "accept" and (result.content or {}).get(field, False)


@attrs.define
class _Serving:
    kernel: Kernel
    tree: Tree
    nursery: trio.Nursery
    describe: Callable[[ApprovalRequest], str]
    bus: InMemorySubscriptionBus = attrs.Factory(InMemorySubscriptionBus)
    parked: dict[str, tuple[_Exchange, _Asking]] = attrs.Factory(dict)
    session: ServerSession | None = None
    """That of a client from before 2026, which is told of changes without subscribing."""
    announced: tuple[ToolSchema, ...] = ()

    def mask(self, text: str) -> str:
        """For what has not passed the pipeline, which masks only a call's result."""
        credentials = self.kernel.find(Credentials)
        return credentials.mask(text) if credentials else text

    async def schemas(self) -> tuple[ToolSchema, ...]:
        await self.tree.settled()  # Nobody is shown half of a reload.
        tools = self.kernel.find(Tools)
        return tools.schemas() if tools else ()

    async def announce(self) -> None:
        while True:
            await trio.sleep(INTERVAL)
            if (now := await self.schemas()) != self.announced:
                self.announced = now
                await self.bus.publish(ToolsListChanged())
                if self.session:
                    await self.session.send_tool_list_changed()

    async def list_tools(self, request: Request, _: object) -> types.ListToolsResult:
        """No output schemas: a policy may drop a result's value, which a client would take for a fault."""
        if request.protocol_version not in MODERN_PROTOCOL_VERSIONS:
            self.session = request.session
        return types.ListToolsResult(
            tools=[
                types.Tool(name=each.name, description=each.description, input_schema=each.parameters)
                for each in map_text(await self.schemas(), self.mask)
            ]
        )

    async def call_tool(
        self, request: Request, params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        exchange = self._start(request, params) if params.request_state is None else self._resume(params)
        try:
            while isinstance(event := await self._next(exchange, request), _Asking):
                if request.protocol_version in MODERN_PROTOCOL_VERSIONS:
                    return self._park(exchange, event)
                result = None
                with contextlib.suppress(MCPError):
                    form = event.form
                    result = await request.session.elicit_form(
                        form.message, form.requested_schema, request.request_id
                    )
                event.answer.send_nowait(result)
        except BaseException:
            exchange.scope.cancel()
            raise
        return event

    async def approve(self, request: ApprovalRequest) -> Answer | None:
        """The box starts unticked, so a client that accepts forms with their defaults allows nothing."""
        if not (exchange := _current.get(None)):
            return None
        box = {"type": "boolean", "title": "Allow this call", "default": False}
        allowed = await exchange.ask(self.mask(self.describe(request)), "allow", box)
        return None if allowed is None else Answer("once" if allowed is True else "reject")

    async def answer(self, question: Question) -> str | None:
        if not (exchange := _current.get(None)):
            return None
        message = "\n".join([question.text, *(f"- {option}" for option in question.options)])
        said = await exchange.ask(self.mask(message), "answer", {"type": "string", "title": "Answer"})
        return None if said is None else str(said or "")

    def _start(self, request: Request, params: types.CallToolRequestParams) -> _Exchange:
        capabilities = request.session.client_capabilities
        modes = capabilities.elicitation if capabilities else None
        exchange = _Exchange(modes is not None and (modes.form is not None or modes.url is None))

        async def run() -> None:
            _current.set(exchange)
            with exchange.scope:
                try:
                    await self.tree.settled()
                    result = _result(await self.kernel.get(Tools).call(params.name, params.arguments or {}))
                except SnaffleError as error:
                    text = self.mask(str(error))
                    result = types.CallToolResult(content=[_block(Text(text))], is_error=True)
                exchange.post.send_nowait(result)

        self.nursery.start_soon(run)
        return exchange

    async def _next(self, exchange: _Exchange, request: Request) -> _Asking | types.CallToolResult:
        """Progress only counts seconds. What a tool reports has passed no policy, so it stays here."""
        while True:
            with trio.move_on_after(HEARTBEAT):
                return await exchange.events.receive()
            await request.session.report_progress(next(exchange.beats))

    def _park(self, exchange: _Exchange, asking: _Asking) -> types.InputRequiredResult:
        now = trio.current_time()
        self.parked = {key: each for key, each in self.parked.items() if each[0].scope.deadline > now}
        self.parked[state := secrets.token_hex(16)] = exchange, asking
        exchange.scope.deadline = now + PATIENCE
        wanted = types.ElicitRequest(params=asking.form)
        return types.InputRequiredResult(input_requests={"user": wanted}, request_state=state)

    def _resume(self, params: types.CallToolRequestParams) -> _Exchange:
        found = self.parked.pop(params.request_state or "", None)
        if not found or found[0].scope.cancel_called:
            raise MCPError(types.INVALID_PARAMS, "That question is no longer open. Make the call again.")
        exchange, asking = found
        exchange.scope.deadline = math.inf
        result = (params.input_responses or {}).get("user")
        asking.answer.send_nowait(result if isinstance(result, types.ElicitResult) else None)
        return exchange


async def serve(
    kernel: Kernel, tree: Tree, streams: Streams, describe: Callable[[ApprovalRequest], str]
) -> None:
    """Serve until the client leaves. This is no plugin, so that the connection outlasts every reload."""
    async with trio.open_nursery() as nursery:
        serving = _Serving(kernel, tree, nursery, describe)
        serving.announced = await serving.schemas()
        kernel.on(ApprovalRequest, serving.approve)
        kernel.on(Question, serving.answer)
        server = Server(
            "snaffle",
            version=importlib.metadata.version("snaffle"),
            on_list_tools=serving.list_tools,
            on_call_tool=serving.call_tool,
            on_subscriptions_listen=ListenHandler(serving.bus),
        )
        nursery.start_soon(serving.announce)
        await server.run(
            *streams, server.create_initialization_options(NotificationOptions(tools_changed=True))
        )
        nursery.cancel_scope.cancel()


def _result(result: ToolResult) -> types.CallToolResult:
    """The value goes along only if it is what the model would read, as some clients show it in its place."""
    made = types.CallToolResult(content=[*map(_block, result.content)], is_error=result.is_error)
    value = result.value
    if isinstance(value, dict) and result.content == (Text(msgspec.json.encode(value).decode()),):
        made.structured_content = value
    return made


def _block(block: Content) -> types.ContentBlock:
    if isinstance(block, Text):
        return types.TextContent(text=block.text)
    return types.ImageContent(mime_type=block.media_type, data=base64.b64encode(block.data).decode())
