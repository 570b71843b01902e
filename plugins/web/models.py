"""Settings → Models. A key goes in here and never comes out."""

import os
import time
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import attrs
import trio
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from snaffle.kernel import ConfigError, SnaffleError
from snaffle.kernel.tree import Origin, Tree
from snaffle.plugins.web.markup import duration
from snaffle.plugins.web.messages import Body, json, read, while_connected
from snaffle.plugins.web.site import Routes, Site
from snaffle.services import llm
from snaffle.services.content import Text
from snaffle.services.credentials import MASK, Credentials, KeyStore, variable_of
from snaffle.services.llm import Llm, ModelError, NoModel, Retrying
from snaffle.services.log import UserMessage
from snaffle.support.secrets import redacted

PROVIDERS_ROW, DEFAULT_ROW = "providers", "model"
TEST_SECONDS = 120
PAGE = "/settings/models"


@attrs.frozen
class Entry:
    name: str
    lacks: str | None
    model: str
    configurable: bool
    """Whether the `providers` row has it. Others, such as `local`, are plugins with their own config."""
    base_url: str
    variable: str
    key_source: str | None
    saved: bool


class Form(Body, frozen=True):
    name: str
    action: Literal["save", "test", "default"] = "save"
    new: str = ""
    api: Literal["chat", "responses", "messages"] | None = None
    base_url: str | None = None
    key: str = ""
    model: str = ""


def _settings(site: Site, name: str) -> Mapping[str, Any]:
    rows = site.kernel.get(Tree).rows
    return next((row.config.get(name) or {} for row in rows if row.id == PROVIDERS_ROW), {})


def _variable(site: Site, name: str) -> str:
    return str(_settings(site, name).get("api_key_env") or variable_of(name))


def _source(site: Site, variable: str) -> str | None:
    if os.environ.get(variable, "").strip():
        return "environment"
    return "file" if variable in site.kernel.get(KeyStore).stored() else None


def _entries(site: Site) -> list[Entry]:
    row = site.kernel.get(Tree).plugins.get(PROVIDERS_ROW)
    own = {label for kind, label in row.holdings() if kind == "provider"} if row else set()
    return [
        Entry(
            name := provider.name,
            provider.lacks(),
            provider.default_model or "",
            name in own,
            redacted(_settings(site, name).get("base_url") or ""),
            variable := _variable(site, name),
            _source(site, variable),
            bool(_settings(site, name)),
        )
        for provider in site.kernel.get(Llm).providers()
    ]


def _default(site: Site) -> str:
    try:
        return site.kernel.get(Llm).resolve()
    except NoModel:
        return ""


async def page(site: Site, request: Request) -> Response:
    opened = request.query_params.get("provider")
    return site.page("models.html", entries=_entries(site), default=_default(site), opened=opened)


async def submit(site: Site, request: Request) -> Response:
    form = await read(request, Form)
    name, model = form.name.strip(), form.model.strip()
    known = next((entry for entry in _entries(site) if entry.name == name), None)
    if known and form.new:
        raise ConfigError(f'There is already a provider named "{name}". Change it in the list.')
    had_default = _default(site)
    if not known or known.configurable:
        await _save(site, name, form, known)
    service, said = site.kernel.get(Llm), "Saved."
    if form.action == "test":
        async with while_connected(request.receive):
            said = await _test(service, service.resolve(f"{name}/{model}"))
    elif form.action == "default" or (not had_default and model and not service.provider(name).lacks()):
        chosen = service.resolve(f"{name}/{model}")
        await site.kernel.get(Tree).edit(DEFAULT_ROW, config={"default": chosen})
        said = f"New sessions now use {chosen}."
    return json({"message": said, "location": f"{PAGE}?provider={name}"})


async def _save(site: Site, name: str, form: Form, known: Entry | None) -> None:
    """A key and the URL that it goes to are saved together, or not at all."""
    credentials, variable = site.kernel.get(Credentials), _variable(site, name)
    typed = {"api": form.api, "base_url": form.base_url, "default_model": form.model}
    shown = {"base_url": known.base_url, "default_model": known.model} if known else {}
    edits = {key: text.strip() for key, text in typed.items() if text is not None}
    edits = {key: text for key, text in edits.items() if text != shown.get(key, "")}
    if MASK in edits.get("base_url", ""):
        raise ConfigError("The base URL has a hidden secret in it. Type all of it.")
    source = _source(site, variable)
    if not known and source and any(entry.variable == variable for entry in _entries(site)):
        raise ConfigError(
            f'"{name}" would share the key {variable} with another provider. Choose another name.'
        )
    old = credentials.get(variable)
    if form.key:
        if source == "environment":
            raise ConfigError(f"{variable} is set in the environment, which comes first. Change it there.")
        site.kernel.get(KeyStore).set(variable, form.key)
    try:
        if edits:
            changes = {key: text for key, text in edits.items() if text}
            blanks = [(name, key) for key, text in edits.items() if not text]
            await site.kernel.get(Tree).edit(PROVIDERS_ROW, config=changes and {name: changes}, unset=blanks)
    except Exception:
        if form.key and old:
            site.kernel.get(KeyStore).set(variable, old)
        elif form.key:
            site.kernel.get(KeyStore).delete(variable)
        raise


async def _test(service: Llm, model: str) -> str:
    """Ask for one word. A failure is told at once, where a turn would retry."""
    request = llm.Request(model, "", (), (UserMessage((Text("Reply with the one word OK."),)),))
    started, why = time.perf_counter(), f"{model} did not answer in {TEST_SECONDS} s."

    def on_chunk(chunk: llm.Chunk) -> None:
        nonlocal why
        if isinstance(chunk, Retrying):
            why = chunk.reason
            waiting.cancel()

    with trio.move_on_after(TEST_SECONDS) as waiting:
        await service.stream(request, on_chunk)
        return f"{model} answered in {duration(time.perf_counter() - started)}."
    raise ModelError(why)


async def forget_key(site: Site, request: Request) -> Response:
    site.kernel.get(KeyStore).delete(_variable(site, request.path_params["name"]))
    return json({"message": "The key is deleted.", "location": PAGE})


async def remove(site: Site, request: Request) -> Response:
    name, tree = request.path_params["name"], site.kernel.get(Tree)
    variable, was_default = _variable(site, name), _default(site).startswith(f"{name}/")
    if not (settings := _settings(site, name)):
        raise HTTPException(404, f'There are no settings for "{name}".')
    if any(origin.source != tree.home_patch for origin in _origins(tree, name, settings)):
        raise SnaffleError(f"{name} is set up by a --patch file or an option. Change it there.")
    await tree.edit(PROVIDERS_ROW, unset=[(name,)])
    # Its own key was for that URL, and must not go to another. One that it borrowed is not its to take along.
    if variable == variable_of(name):
        site.kernel.get(KeyStore).delete(variable)
    if was_default:
        await tree.edit(DEFAULT_ROW, unset=[("default",)])
    return json({"message": f"The settings of {name} are removed.", "location": PAGE})


def _origins(tree: Tree, name: str, keys: Iterable[str]) -> list[Origin]:
    return [
        row.origin.at("config", name, key) for row in tree.rows if row.id == PROVIDERS_ROW for key in keys
    ]


ROUTES: Routes = {
    f"GET {PAGE}": page,
    "POST /ui/providers": submit,
    "DELETE /ui/providers/{name}": remove,
    "DELETE /ui/providers/{name}/key": forget_key,
}
