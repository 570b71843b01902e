"""Which server receives each key that is typed into Settings → Models."""

import contextlib
import json

import pytest

from snaffle.services.credentials import Credentials, KeyStore
from snaffle.services.llm import Llm
from tests.model_server import Hold, ModelServer, Reply, failure
from tests.plugins.web.rig import open_rig
from tests.plugins.web.test_views import tags

KEY, OTHER_KEY = "sk-first-0123456789", "sk-second-9876543210"


def checking(received):
    return failure(401, "Wrong key") if "wrong" in received.headers.get("authorization", "") else "OK"


@pytest.fixture
def servers(monkeypatch):
    """The first stands in for the built-in provider, and the second is a gateway."""
    with ModelServer(checking) as usual, ModelServer(checking) as gateway:
        monkeypatch.setenv("DEEPSEEK_BASE_URL", usual.url)
        monkeypatch.setenv("OPENAI_BASE_URL", usual.url)
        yield usual, gateway


def keys_at(server):
    return [request.headers.get("authorization", "").removeprefix("Bearer ") for request in server.requests]


async def tab(rig, name):
    """Return what a browser would send for a provider's form, untouched."""
    forms = []
    for tag, attributes in tags(await rig.html("/settings/models")):
        if tag == "form":
            forms.append({})
        elif tag == "input" and forms and "name" in attributes:
            forms[-1][attributes["name"]] = attributes.get("value") or ""
    return next(form for form in forms if form.get("name") == name)


async def save(rig, name, **typed):
    return await rig.ok("POST", "/ui/providers", **await tab(rig, name) | typed)


async def chat(rig):
    with contextlib.suppress(AssertionError):  # It is refused if no model is ready.
        await rig.session("Hi.")


def default(rig):
    return rig.harness.kernel.get(Llm).resolve()


async def test_a_gateway_named_like_a_built_in_provider_has_a_key_of_its_own(servers):
    usual, gateway = servers
    async with open_rig(model=None) as rig:
        form = {"name": "DeepSeek", "new": "yes", "base_url": gateway.url, "model": "m"}
        assert "Give it a key" in await rig.refused("POST", "/ui/providers", **form)
        await rig.ok("POST", "/ui/providers", **form, key=KEY)
        await save(rig, "deepseek", key=OTHER_KEY, action="test")
        await chat(rig)
        assert (keys_at(usual), keys_at(gateway)) == ([OTHER_KEY], [KEY])
        await rig.ok("DELETE", "/ui/providers/DeepSeek")
        assert list(rig.harness.kernel.get(KeyStore).stored()) == ["DEEPSEEK_API_KEY"]


@pytest.mark.parametrize("released", [False, True], ids=["typed", "from an earlier version"])
async def test_a_key_does_not_follow_a_cleared_base_url(servers, home, released):
    usual, gateway = servers
    if released:
        (home / "patch.yml").write_text(
            f"- {{id: providers, config: {{deepseek: {{base_url: '{gateway.url}'}}}}}}"
        )
        (home / "credentials.json").touch(0o600)
        (home / "credentials.json").write_text(json.dumps({"DEEPSEEK_API_KEY": KEY}))
    async with open_rig(model=None) as rig:
        if not released:
            await save(rig, "deepseek", base_url=gateway.url, key=KEY)
        await chat(rig)
        await save(rig, "deepseek", base_url="")
        await chat(rig)
        assert "so it is not sent to" in await rig.html("/settings/models")
        await save(rig, "deepseek", base_url=gateway.url)
        await chat(rig)
    assert (keys_at(usual), keys_at(gateway)) == ([], [KEY, KEY])


async def test_an_old_tab_changes_only_what_was_edited_and_misdirects_no_key(servers):
    usual, gateway = servers
    async with open_rig(model=None) as rig:
        old = await tab(rig, "deepseek")
        await save(rig, "deepseek", base_url=gateway.url, key=KEY)
        await rig.ok("POST", "/ui/providers", **old | {"model": "newer"})
        assert "Reload" in await rig.refused("POST", "/ui/providers", **old | {"key": OTHER_KEY})
        await rig.ok("POST", "/ui/providers", **old)
        await chat(rig)
    assert (keys_at(usual), keys_at(gateway)) == ([], [KEY])
    assert gateway.requests[0].body["model"] == "newer"


@pytest.mark.parametrize("moved", [False, True], ids=["same server", "another server"])
async def test_a_failed_test_keeps_the_working_key_and_a_passed_one_replaces_it(servers, home, moved):
    usual, gateway = servers
    async with open_rig(model=None) as rig:
        await save(rig, "deepseek", key=KEY)
        form = await tab(rig, "deepseek") | {"action": "test", "base_url": gateway.url if moved else ""}
        error = await rig.refused("POST", "/ui/providers", **form | {"key": "sk-wrong-0123456789"})
        assert "Wrong key" in error and "Nothing was saved" in error
        await chat(rig)
        assert keys_at(usual)[-1] == KEY and "wrong" not in (home / "credentials.json").read_text()
        await rig.ok("POST", "/ui/providers", **form | {"key": OTHER_KEY})
        assert rig.harness.kernel.get(Credentials).get("DEEPSEEK_API_KEY") == OTHER_KEY
    assert KEY not in keys_at(gateway)


async def test_the_default_changes_only_when_asked_and_follows_a_corrected_model(servers, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    async with open_rig(model=None) as rig:
        first = default(rig)
        await save(rig, "deepseek", key=OTHER_KEY, model="typo")
        assert default(rig) == first and first.startswith("openai/")
        await save(rig, "deepseek", action="default")
        assert default(rig) == "deepseek/typo"
        await save(rig, "deepseek", model="right")
        await save(rig, "openai", model="other")
        assert default(rig) == "deepseek/right"


async def test_what_cannot_be_a_key_saves_nothing(servers, home):
    async with open_rig(model=None) as rig:
        form = {"name": "mine", "new": "yes", "base_url": servers[1].url, "model": "m", "key": "two words"}
        assert "one word" in await rig.refused("POST", "/ui/providers", **form)
        assert "mine" not in await rig.html("/settings/models")
        assert "base URL" in await rig.refused("POST", "/ui/providers", name="compatible", key=KEY)
        assert rig.harness.kernel.get(KeyStore).stored() == {}


async def test_a_turn_outlasts_the_saving_of_a_provider_and_a_refused_save(monkeypatch):
    hold = Hold()
    with ModelServer(lambda received: Reply(["Half", hold, " and half."])) as server:
        monkeypatch.setenv("DEEPSEEK_BASE_URL", server.url)
        async with open_rig(model=None) as rig:
            await save(rig, "deepseek", key=KEY)
            id = await rig.session()
            await rig.say(id, "Hi.")
            await hold.wait_async()
            await save(rig, "deepseek", model="another")
            await rig.refused("POST", "/ui/providers", name="no spaces", base_url=server.url, model="m")
            hold.release()
            async with rig.stream(f"/api/sessions/{id}/stream") as stream:
                assert (await stream.until("turn/end")).get("reason", "completed") == "completed"
                assert "Half and half." in str(stream.seen)
            assert len(server.requests) == 1
