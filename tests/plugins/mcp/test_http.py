"""A server at a URL, made with the SDK, behind a front that can misbehave."""

import contextlib

import pytest
import trio
from mcp import types
from mcp.server import Server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged
from starlette.responses import PlainTextResponse

from tests.plugins.mcp.rig import connected, hosting, until

TOKEN = "Bearer t0ken-12345"


def make_app(names, bus):
    async def list_tools(request, params):
        return types.ListToolsResult(
            tools=[types.Tool(name=n, input_schema={"type": "object"}) for n in names]
        )

    async def call_tool(request, params):
        said = f"{request.protocol_version} {request.request.headers.get('authorization')} "
        return types.CallToolResult(content=[types.TextContent(text=said + "x" * params.arguments["size"])])

    listen = ListenHandler(bus)
    server = Server("s", on_list_tools=list_tools, on_call_tool=call_tool, on_subscriptions_listen=listen)
    return server.streamable_http_app()


@contextlib.asynccontextmanager
async def serving(front):
    """`front(headers)` returns an app to answer with, or None to let the server answer."""
    names, bus = ["say"], InMemorySubscriptionBus()
    inner = make_app(names, bus)

    async def app(scope, receive, send):
        await ((scope["type"] == "http" and front(dict(scope["headers"]))) or inner)(scope, receive, send)

    async def offer(name):
        names.append(name)
        await bus.publish(ToolsListChanged())

    async with hosting(app) as url:
        yield f"{url}/mcp", offer


def needs_token(headers):
    return headers.get(b"authorization") != TOKEN.encode() and PlainTextResponse("", 401)


async def test_headers_are_sent_and_masked_and_a_large_result_arrives():
    async with (
        serving(needs_token) as (url, _),
        connected({"s": {"type": "http", "url": url, "headers": {"Authorization": TOKEN}}}) as rig,
    ):
        result = await rig.tools.call("mcp__s__say", {"size": 3_000_000})
        assert result.content[0].text == "2026-07-28 Bearer [secret] " + "x" * 3_000_000


async def test_a_server_that_has_dropped_the_handshake_is_called_and_followed():
    def only_modern(headers):
        return headers.get(b"mcp-protocol-version") != b"2026-07-28" and PlainTextResponse("", 400)

    async with serving(only_modern) as (url, offer), connected({"s": {"url": url}}) as rig:
        assert await rig.says("mcp__s__say", size=0) == "2026-07-28 None "
        await offer("new")
        await until(lambda: "mcp__s__new" in rig.offered())
        assert rig.notices == []


def endless(_):
    async def send_forever(scope, receive, send):
        await send(
            {
                "type": "http.response.start",
                "status": 200,
                "headers": [(b"content-type", b"application/json")],
            }
        )
        for _ in range(80):
            await send({"type": "http.response.body", "body": b" " * 2**20, "more_body": True})

    return send_forever


@pytest.mark.parametrize(
    ("front", "changes", "expected"),
    [
        (
            needs_token,
            {"headers": {"Authorization": "no"}},
            'HTTP 401. Give it a valid token under "headers"',
        ),
        (needs_token, {"type": "sse", "oauth": False}, "HTTP 401"),
        (needs_token, {"type": "sse"}, "snaffle mcp login s"),
        (lambda _: PlainTextResponse("", 404), {}, 'HTTP 404. Check its "url"'),
        (lambda _: PlainTextResponse("Welcome!"), {}, "Unexpected content type: text/plain"),
        (lambda _: lambda *_: trio.sleep_forever(), {"startupTimeout": 0.3}, "did not answer in 0.3 s"),
        (lambda _: lambda *_: trio.sleep_forever(), {"startupTimeout": 0.3, "type": "sse"}, "in time"),
        (endless, {}, "over 64 MiB"),
    ],
)
async def test_a_failure_is_named_without_the_url(front, changes, expected):
    async with serving(front) as (url, _), connected({"s": {"url": f"{url}?k=hidden", **changes}}) as rig:
        assert expected in rig.notices[0] and "hidden" not in rig.notices[0]


async def test_a_refused_call_leaves_the_connection_up():
    refusing = []
    async with (
        serving(lambda _: refusing and PlainTextResponse("", refusing[0])) as (url, _),
        connected({"s": {"serverUrl": url}}) as rig,
    ):
        refusing.append(503)
        assert "HTTP 503" in await rig.says("mcp__s__say", size=0)
        refusing.clear()
        assert not (await rig.call("mcp__s__say", size=0)).is_error
        assert rig.notices == []
