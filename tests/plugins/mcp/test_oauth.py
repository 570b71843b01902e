"""Signing in, against an authorization server and an MCP server of our own on loopback."""

import base64
import contextlib
import hashlib
import json
import os
import secrets
import sys
import urllib.request
import webbrowser
from urllib.parse import parse_qsl, urlencode

import pytest
import trio
from mcp import types
from mcp.server import Server
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response

from snaffle.services.questions import Question
from tests.plugins.mcp.rig import PLUGIN, connected, hosting


class Site:
    """An MCP server with its own authorization server. Its tool `write` needs a scope of that name."""

    def __init__(self):
        self.url = self.issuer = None
        self.codes, self.access, self.refresh, self.seen = {}, {}, {}, []

        async def list_tools(request, params):
            return types.ListToolsResult(
                tools=[types.Tool(name=n, input_schema={"type": "object"}) for n in ("who", "write")]
            )

        async def call_tool(request, params):
            return types.CallToolResult(
                content=[types.TextContent(text=request.request.headers["authorization"])]
            )

        self._mcp = Server("s", on_list_tools=list_tools, on_call_tool=call_tool).streamable_http_app()

    async def __call__(self, scope, receive, send):
        response = scope["type"] == "http" and await self._answer(Request(scope, receive))
        await (response or self._mcp)(scope, receive, send)

    async def _answer(self, request):
        self.seen.append(f"{request.url} {dict(request.headers)}")
        match request.url.path:
            case "/.well-known/oauth-protected-resource/mcp":
                return JSONResponse({"resource": f"{self.url}/mcp", "authorization_servers": [self.issuer]})
            case "/.well-known/oauth-authorization-server":
                names = ("authorization", "token", "registration", "revocation")
                endpoints = {f"{name}_endpoint": f"{self.url}/{name}" for name in names}
                supported = {
                    "response_types_supported": ["code"],
                    "code_challenge_methods_supported": ["S256"],
                }
                return JSONResponse({"issuer": self.url, **endpoints, **supported})
            case "/registration":
                return JSONResponse(await request.json() | {"client_id": "dynamic"}, 201)
            case "/authorization":
                self.codes[code := secrets.token_hex()] = asked = dict(request.query_params)
                return RedirectResponse(
                    f"{asked['redirect_uri']}?{urlencode({'code': code, 'state': asked['state']})}"
                )
            case "/token":
                self.seen.append(body := (await request.body()).decode())
                return self._grant(dict(parse_qsl(body)))
            case "/revocation":
                self.refresh.clear()
                return Response()
            case "/mcp":
                scopes = self.access.get(request.headers.get("authorization", "").removeprefix("Bearer "))
                if scopes is None:
                    return Response(None, 401, {"WWW-Authenticate": 'Bearer scope="read"'})
                if request.headers.get("mcp-name") == "write" and "write" not in scopes:
                    return Response(
                        None, 403, {"WWW-Authenticate": 'Bearer error="insufficient_scope", scope="write"'}
                    )
                return None
        return Response(None, 404)

    def _grant(self, form):
        if asked := self.codes.pop(form.get("code"), None):
            proof = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest())
            assert (proof.decode().rstrip("="), form["resource"]) == (
                asked["code_challenge"],
                f"{self.url}/mcp",
            )
            scopes = asked.get("scope", "")
        elif (scopes := self.refresh.pop(form.get("refresh_token"), None)) is None:
            return JSONResponse({"error": "invalid_grant"}, 400)
        access, refresh = secrets.token_hex(), secrets.token_hex()
        self.access[access] = self.refresh[refresh] = scopes
        return JSONResponse(
            {"access_token": access, "refresh_token": refresh, "token_type": "Bearer", "scope": scopes}
        )


@contextlib.asynccontextmanager
async def open_site():
    async with hosting(site := Site()) as url:
        site.url = site.issuer = url
        yield site


@pytest.fixture
def command(tmp_path, snaffle, monkeypatch):
    """Run `snaffle mcp ...` for the server `s`, with a browser that agrees to everything."""
    monkeypatch.setenv(
        "BROWSER", f"{sys.executable} -c 'import sys, urllib.request as u; u.urlopen(sys.argv[1])' %s"
    )

    async def run(entry, *words):
        row = {"id": "mcp", "name": PLUGIN, "config": {"mcpServers": {"s": entry}}}
        (tmp_path / "patch.yml").write_text(json.dumps([{"insert": [row]}]))
        return await trio.to_thread.run_sync(snaffle, "mcp", *words, "--patch", "patch.yml")

    return run


async def test_a_login_is_stored_used_refreshed_and_ended(command, home):
    async with open_site() as site, open_site() as other:
        entry = {"url": f"{site.url}/mcp"}
        async with connected({"s": entry}) as rig:
            assert "Run `snaffle mcp login s`" in rig.notices[0] and not home.joinpath("mcp-oauth").exists()
        done = await command(entry, "login", "s")
        assert done.returncode == 0 and 'Signed in to "s"' in done.stderr
        [first] = site.access
        assert first not in done.stdout + done.stderr
        assert [os.stat(it).st_mode & 0o077 for it in (home / "mcp-oauth", *home.glob("mcp-oauth/*"))] == [
            0,
            0,
        ]

        async with connected({"s": entry}) as rig:
            assert await rig.says("mcp__s__who") == "Bearer [secret]"
            site.access.clear()
            assert await rig.says("mcp__s__who") == "Bearer [secret]" and first not in site.access
            assert "snaffle mcp login s --scope=write" in await rig.says("mcp__s__write")
            await command(entry, "login", "s", "--scope=write")
            assert await rig.says("mcp__s__write") == "Bearer [secret]"

        other.issuer = site.url
        async with connected({"s": {"url": f"{other.url}/mcp"}}) as rig:
            assert "needs a sign-in" in rig.notices[0]
        assert other.seen and not any("authorization'" in each for each in other.seen)

        assert (await command(entry, "logout", "s")).stderr == 'Signed out of "s".\n' and not site.refresh
        async with connected({"s": entry}) as rig:
            assert "needs a sign-in" in rig.notices[0]


async def test_a_call_that_needs_more_rights_opens_the_browser_only_if_the_user_agrees(command, monkeypatch):
    answers = ["Decline", "Accept"]
    monkeypatch.setattr(webbrowser, "open", lambda url: urllib.request.urlopen(url).close())
    async with open_site() as site:
        await command(entry := {"url": f"{site.url}/mcp"}, "login", "s")
        async with connected({"s": entry}) as rig:
            await rig.listen(Question, lambda question: "allows write" in question.text and answers.pop(0))
            assert (await rig.call("mcp__s__write")).is_error and [*site.access.values()] == ["read"]
            assert await rig.says("mcp__s__write") == "Bearer [secret]"


async def test_a_clients_secret_stays_with_the_issuer_of_its_first_sign_in(command):
    async with open_site() as site, open_site() as other:
        entry = {"url": f"{site.url}/mcp", "oauth": {"clientId": "me", "clientSecret": "s3cret-0123456"}}
        assert (await command(entry, "login", "s")).returncode == 0
        assert base64.b64encode(b"me:s3cret-0123456").decode() in "".join(site.seen)
        site.issuer = other.url
        site.access.clear()
        site.refresh.clear()
        await command(entry, "login", "s")
        assert other.seen == []


async def test_a_login_that_cannot_work_says_why(command):
    done = await command({"command": "x"}, "login", "s")
    assert done.returncode == 2 and "takes no sign-in" in done.stderr
    assert 'No MCP server is named "t"' in (await command({"command": "x"}, "login", "t")).stderr
