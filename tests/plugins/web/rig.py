"""The web plugin on a real harness and a real socket, with a scripted model."""

import contextlib
import functools
import json
from pathlib import Path

import attrs
import httpx2
import trio

from snaffle import Context, open_harness
from snaffle.plugins import web
from snaffle.services.tools import Ask, PreExecute
from snaffle.services.web import Web
from snaffle.testing import ScriptedModel

EXAMPLES = Path(__file__).parents[3] / "examples"
GREET = EXAMPLES / "greet/patch.yml"
NO_LOCAL = {"id": "local", "disabled": True}


def ask_first(ctx: Context):
    ctx.on(PreExecute, lambda event: Ask("It may be rude.") if event.call.name == "greet" else None)


@attrs.frozen
class Rig:
    harness: object
    model: ScriptedModel
    web: Web
    http: httpx2.AsyncClient

    @property
    def port(self):
        return int(self.web.origin.rpartition(":")[2])

    async def ok(self, method, path, **body):
        response = await self.http.request(method, path, json=body or None)
        assert response.is_success, response.text
        return response.json()

    async def refused(self, method, path, status=400, /, **body):
        response = await self.http.request(method, path, json=body or None)
        assert response.status_code == status, response.text
        return response.json()["error"]

    async def html(self, path):
        response = await self.http.get(path, headers={"accept": "text/html"})
        assert response.status_code == 200, response.text
        return response.text

    async def session(self, *prompts):
        id = (await self.ok("POST", "/api/sessions"))["id"]
        for prompt in prompts:
            await self.say(id, prompt, wait=True)
        return id

    async def say(self, session, text, **more):
        return await self.ok("POST", f"/api/sessions/{session}/turns", text=text, **more)

    async def events(self, session, kind=None):
        return [
            e for e in await self.ok("GET", f"/api/sessions/{session}/events") if kind in (None, e["type"])
        ]

    @contextlib.asynccontextmanager
    async def stream(self, path, **headers):
        async with self.http.stream("GET", path, headers=headers) as response:
            assert response.status_code == 200
            async with contextlib.aclosing(response.aiter_lines()) as lines:
                yield Stream(lines)


@attrs.define
class Stream:
    lines: object
    seen: list = attrs.Factory(list)

    async def until(self, kind=None, **fields):
        wanted = fields | ({"type": kind} if kind else {})
        return await self.find(lambda event: wanted.items() <= event.items())

    async def find(self, test):
        async for line in self.lines:
            if line.startswith("data: "):
                self.seen.append(event := json.loads(line[6:]))
                if test(event):
                    return event
        raise AssertionError(f"the stream ended after {self.seen}")


@contextlib.asynccontextmanager
async def open_rig(script=(), plugins=(), idle_seconds=120, **options):
    model = ScriptedModel(script)
    server = functools.partial(web.apply, config=web.Config(0, idle_seconds))
    options = {
        "profile": "minimal",
        "patches": [GREET],
        "model": model.name,
        "overrides": [NO_LOCAL],
    } | options
    async with open_harness(plugins=[model, server, *plugins], **options) as harness:
        service = harness.kernel.get(Web)
        bearer = {"authorization": f"Bearer {service.token}"}
        async with client(service, headers=bearer) as http:
            yield Rig(harness, model, service, http)
        assert [failure.error for failure in harness.kernel.errors if failure.plugin == "web"] == []


def client(service, **options):
    return httpx2.AsyncClient(base_url=service.origin, timeout=60, trust_env=False, verify=False, **options)


def held(answer):
    """Return a reply for a script that waits, an event for when it is reached, and one to release it."""
    reached, release = trio.Event(), trio.Event()

    async def reply(request):
        reached.set()
        await release.wait()
        return answer

    return reply, reached, release


async def eventually(test):
    with trio.fail_after(60):
        while not test():
            await trio.sleep(0.01)
