import socket

import pytest
import trio
from starlette.responses import PlainTextResponse

from snaffle import Context
from snaffle.kernel import PluginError
from snaffle.services.web import Web
from tests.plugins.web.rig import client, open_rig


async def test_every_route_but_the_static_files_needs_the_token():
    async with open_rig() as rig, client(rig.web) as stranger:
        for method, path in rig.web.routes:
            if not path.startswith("/static/"):
                for headers in (
                    {},
                    {"authorization": "Bearer wrong"},
                    {"authorization": "Bearer é".encode()},
                ):
                    response = await stranger.request(method, path, headers=headers)
                    assert response.status_code == 401, (method, path)
        assert (await stranger.get("/?token=wrong")).status_code == 401
        assert (await stranger.get(f"/api/sessions?token={rig.web.token}")).status_code == 401
        assert (await stranger.get("/static/app.js")).status_code == 200
        assert (await stranger.get("/static/..%2Faccess.py")).status_code == 404


async def test_the_url_gives_a_cookie_that_can_read_and_cannot_write():
    """Every other server on this host is sent the cookie too."""
    async with open_rig() as rig, client(rig.web) as browser:
        response = await browser.get(rig.web.url)
        cookie = response.headers["set-cookie"]
        assert response.status_code == 303
        assert (
            cookie.startswith(f"snaffle-{rig.port}=") and "HttpOnly" in cookie and "SameSite=strict" in cookie
        )
        page = await browser.get("/")
        assert page.status_code == 200
        assert rig.web.token not in cookie + page.text
        assert (await browser.post("/api/sessions", headers={"origin": rig.web.origin})).status_code == 401


async def test_a_paired_cookie_reads_only_with_the_credentials_and_the_two_cannot_write():
    async with open_rig() as rig, client(rig.web) as browser, client(rig.web) as stranger:
        right, wrong = ("snaffle", rig.web.token), ("snaffle", "wrong")
        first = {"cookie": (await browser.get(rig.web.url)).headers["set-cookie"].partition(";")[0]}
        assert (await browser.get("/pair", auth=wrong)).status_code == 401
        assert (await browser.get("/pair", auth=right)).status_code == 204
        for auth, status in [(None, 401), (wrong, 401), (right, 200)]:
            assert (await browser.get("/api/sessions", auth=auth)).status_code == status
        assert (await browser.post("/api/sessions", auth=right)).status_code == 401
        assert (await stranger.get("/api/sessions", auth=right)).status_code == 401
        assert (await stranger.get("/api/sessions", headers=first)).status_code == 401


async def test_a_single_use_url_works_once():
    async with open_rig() as rig, client(rig.web) as browser:
        url = rig.web.single_use_url()
        assert [(await browser.get(url)).status_code for _ in range(2)] == [303, 401]


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "example.test"},
        {"host": "localhost.example.test:3080"},
        {"host": "127.0.0.1:3080@example.test"},
        {"origin": "http://example.test"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": "null"},
        {"sec-fetch-site": "same-site", "sec-fetch-dest": "script"},
        {"sec-fetch-site": "cross-site", "sec-fetch-dest": "iframe"},
    ],
    ids=str,
)
async def test_another_host_or_origin_is_refused_even_with_the_token(headers):
    async with open_rig() as rig:
        for method in ("GET", "POST"):
            assert (await rig.http.request(method, "/api/sessions", headers=headers)).status_code == 403
        assert await rig.ok("GET", "/api/sessions") == []


async def test_a_tunnel_may_use_another_port():
    async with open_rig() as rig:
        headers = {"host": "localhost:9000", "origin": "http://localhost:9000"}
        assert (await rig.http.post("/api/sessions", headers=headers)).status_code == 201


async def test_every_response_carries_the_security_policy():
    async with open_rig() as rig, client(rig.web) as stranger:
        for response in [await rig.http.get("/"), await rig.http.get("/nothing"), await stranger.get("/")]:
            policy = response.headers["content-security-policy"]
            assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
            assert "unsafe" not in policy and "http" not in policy
            assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize("framing", ["content-length: 9000000", "transfer-encoding: chunked"])
async def test_a_request_over_the_limit_is_refused(framing):
    async with open_rig() as rig, await trio.open_tcp_stream("127.0.0.1", rig.port) as stream:
        head = f"POST /api/sessions HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {rig.web.token}\r\n"
        await stream.send_all(f"{head}{framing}\r\n\r\n".encode())
        if "chunked" in framing:
            await stream.send_all(b"800001\r\n" + b" " * 0x800001)
        assert (await stream.receive_some()).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize(
    "data",
    [
        b"\x16\x03\x01 not http\r\n\r\n",
        b"GET /\xff HTTP/1.1\r\nhost: localhost\r\n\r\n",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\xff" * 40,
        b"GET / HTTP/1.1\r\nhost: localhost\r\nconnection: upgrade\r\nupgrade: websocket\r\n"
        b"sec-websocket-version: 13\r\nsec-websocket-key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n",
        b"POST /api/sessions HTTP/1.1\r\nhost: localhost\r\ncontent-length: 50\r\n\r\n{",
    ],
    ids=["tls", "path", "h2", "websocket", "cut"],
)
async def test_a_broken_connection_leaves_the_server_up(data):
    async with open_rig() as rig:
        async with await trio.open_tcp_stream("127.0.0.1", rig.port) as stream:
            await stream.send_all(data)
            await stream.send_eof()
            assert not (await stream.receive_some()).startswith((b"HTTP/1.1 2", b"HTTP/1.1 101"))
        assert await rig.ok("GET", "/api/sessions") == []


def test_a_busy_port_gives_one_line(snaffle):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = snaffle("web", "--no-open", "--profile", "minimal", "--port", port)
    assert done.returncode == 2
    assert done.stderr.startswith(f"error: Cannot listen on port {port}: it is in use.")
    assert done.stderr.count("\n") == 1


async def test_a_plugins_route_is_guarded_and_goes_with_the_plugin():
    entered = trio.Event()

    async def note(request):
        if request.path_params["id"] == "slow":
            entered.set()
            await trio.sleep_forever()
        return PlainTextResponse(request.path_params["id"])

    def notes(web: Web):
        web.route("/notes/{id}", note)

    def rival(ctx: Context, web: Web):
        web.route("/plugins", note)

    async with open_rig() as rig, client(rig.web) as stranger:
        plugin = await rig.harness.kernel.load(notes)
        assert (await rig.http.get("/notes/7")).text == "7"
        assert (await stranger.get("/notes/7")).status_code == 401
        await rig.refused("POST", "/notes/7", 405)
        with pytest.raises(PluginError, match="rival and web both serve GET /plugins"):
            await rig.harness.kernel.load(rival)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(rig.refused, "GET", "/notes/slow", 503)
            await entered.wait()
            await plugin.unload()
        await rig.refused("GET", "/notes/7", 404)
