"""Settings → Models. A key goes in here and never comes out."""

import itertools
import os
import re
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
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
from snaffle.plugins.web.plugins import without_line
from snaffle.plugins.web.site import Routes, Site
from snaffle.services import llm
from snaffle.services.content import Text
from snaffle.services.credentials import MASK, Credentials, KeyStore, origin_of, variable_of
from snaffle.services.llm import Llm, ModelError, NoModel, Provider, Retrying
from snaffle.services.log import UserMessage
from snaffle.support.secrets import redacted
from snaffle.support.tracebacks import describe

PROVIDERS_ROW, DEFAULT_ROW = "providers", "model"
TEST_SECONDS = 120
PAGE = "/settings/models"

_HOW_TO_SET_A_KEY = re.compile(r"To mend it, .*?\. (?=\(|$)", re.MULTILINE)
"""A provider's advice for the terminal, which is of no use beside the key's own field."""


@attrs.frozen
class Entry:
    """A provider, as the page shows it."""

    name: str
    lacks: str | None
    model: str
    configurable: bool
    """Whether the `providers` row has it. Others, such as `local`, are plugins with their own config."""
    base_url: str
    """As the config has it, with secrets hidden. It is empty for the usual one."""
    origin: str
    """Where its requests go, if anywhere."""
    variable: str
    key_source: Literal["environment", "file"] | None
    key_is_for: str
    """The origins of a stored key that is withheld because it was not given for this one."""
    saved: bool


class Form(Body, frozen=True):
    """What was typed for a provider. A field that is absent, or as the page showed it, is not changed."""

    name: str
    action: Literal["save", "test", "default"] = "save"
    new: str = ""
    api: Literal["chat", "responses", "messages"] | None = None
    base_url: str | None = None
    key: str = ""
    model: str | None = None
    shown_base_url: str | None = None
    shown_model: str | None = None
    shown_origin: str | None = None


def _config(site: Site, id: str) -> Mapping[str, Any]:
    return next((row.config for row in site.kernel.get(Tree).rows if row.id == id), {})


def _settings(site: Site, name: str) -> Mapping[str, Any]:
    return _config(site, PROVIDERS_ROW).get(name) or {}


def _entries(site: Site) -> dict[str, Entry]:
    row, stored = site.kernel.get(Tree).plugins.get(PROVIDERS_ROW), site.kernel.get(KeyStore).stored()
    own = {label for kind, label in row.holdings() if kind == "provider"} if row else set()
    default_provider, _, default_model = _default(site).partition("/")

    def entry(provider: Provider) -> Entry:
        name, variable = provider.name, provider.key_variable or variable_of(provider.name)
        withheld = provider.url and site.kernel.get(Credentials).withheld(variable, provider.url)
        return Entry(
            name=name,
            lacks=provider.lacks(),
            model=(default_model if name == default_provider else "") or provider.default_model or "",
            configurable=name in own,
            base_url=site.mask(redacted(_settings(site, name).get("base_url") or "")),
            origin=origin_of(provider.url) if provider.url else "",
            variable=variable,
            key_source="environment" if _exported(variable) else "file" if variable in stored else None,
            key_is_for=" and ".join(stored[variable]) if withheld else "",
            saved=bool(_settings(site, name)),
        )

    return {provider.name: entry(provider) for provider in site.kernel.get(Llm).providers()}


def _exported(variable: str) -> bool:
    return bool(os.environ.get(variable, "").strip())


def _default(site: Site) -> str:
    """Return the model that new sessions use, or the one that was chosen although it is not ready."""
    try:
        return site.kernel.get(Llm).resolve()
    except NoModel:
        return str(_config(site, DEFAULT_ROW).get("default") or "")


async def page(site: Site, request: Request) -> Response:
    """List the providers, each with its form."""
    entries, default, opened = _entries(site), _default(site), request.query_params.get("provider")
    chosen = entries.get(default.partition("/")[0])
    ready = chosen is not None and not chosen.lacks
    return site.page("models.html", entries=entries.values(), default=default, ready=ready, opened=opened)


async def submit(site: Site, request: Request) -> Response:
    """Save a provider's form, and test the provider or make it the default if that was asked."""
    form = await read(request, Form)
    try:
        return await _submit(site, request, form)
    except SnaffleError as error:
        why = without_line(_HOW_TO_SET_A_KEY.sub("", describe(error)), site.kernel.get(Tree))
        raise HTTPException(400, why) from None


def _ready(site: Site, name: str, model: str) -> str:
    """Return the model's full name, or name the field that is lacking. `Llm` would advise a command."""
    entry, service = _entries(site).get(name), site.kernel.get(Llm)
    if entry and entry.configurable and entry.lacks:
        lacking = f"an API key for {entry.origin}" if entry.origin else "the server's base URL"
        raise ConfigError(f"Type {lacking} first.")
    if not (model or service.provider(name).default_model):
        raise ConfigError("Type the name of a model first.")
    return service.resolve(f"{name}/{model}")


async def _submit(site: Site, request: Request, form: Form) -> Response:
    service = site.kernel.get(Llm)
    name, entries, default = form.name.strip(), _entries(site), _default(site)
    known = entries.get(name)
    if known and form.new:
        raise ConfigError(f'There is already a provider named "{name}". Change it in the list.')
    edits = _edits(form, known)
    model = edits.get("default_model", known.model if known else "")
    said = ""

    async def test() -> str:
        async with while_connected(request.receive):
            return await _test(service, _ready(site, name, model))

    if not known or known.configurable:
        edits |= _key_variable(name, form, entries)
        # A key that works is replaced only by one that has passed its test.
        first_test = form.action == "test" and bool(known and known.key_source and not known.key_is_for)
        said = await _save(site, name, edits, form.key, test if first_test else None)
    is_default = default.partition("/")[0] == name
    if form.action == "default" or (not default and model and not service.provider(name).lacks()):
        default = _ready(site, name, model)
        await _choose(site, default)
    else:
        if is_default and "default_model" in edits:
            default = f"{name}/{model or service.provider(name).default_model or ''}".rstrip("/")
        if default and default != _default(site):  # With none chosen, it is the first provider that is ready.
            await _choose(site, default)
    if form.action == "test":
        said = said or await test()
    elif form.action == "default":
        said = f"New sessions now use {default}."
    return json({"message": said or "Saved.", "location": f"{PAGE}?provider={name}"})


async def _choose(site: Site, model: str) -> None:
    await site.kernel.get(Tree).edit(DEFAULT_ROW, config={"default": model})


def _edits(form: Form, known: Entry | None) -> dict[str, str]:
    """Return the settings that the user edited. An old tab shows old values, which are not to come back."""
    fields = {
        "api": (form.api, "", ""),
        "base_url": (form.base_url, form.shown_base_url, known.base_url if known else ""),
        "default_model": (form.model, form.shown_model, known.model if known else ""),
    }
    edits = {
        key: typed.strip()
        for key, (typed, shown, now) in fields.items()
        if typed is not None and typed.strip() != (now if shown is None else shown)
    }
    if MASK in edits.get("base_url", ""):
        raise ConfigError("The base URL has a hidden secret in it. Type all of it.")
    moved = form.shown_origin not in (None, known.origin if known else "")
    if moved and "base_url" not in edits and (form.key or not known):
        raise ConfigError(
            f"{form.name} was moved or removed since this page was loaded. Nothing was saved. Reload it."
        )
    return edits


def _key_variable(name: str, form: Form, entries: Mapping[str, Entry]) -> dict[str, str]:
    """Return the setting that keeps a typed key apart, if its variable is that of an earlier provider."""
    variable = entries[name].variable if name in entries else variable_of(name)
    owner = next((entry.name for entry in entries.values() if entry.variable == variable), name)
    if owner == name:
        if form.key and _exported(variable):
            raise ConfigError(f"{variable} is set in the environment, which comes first. Change it there.")
        return {}
    if form.key:
        taken = {entry.variable for entry in entries.values()}
        spares = (variable_of(f"{name}_{number}") for number in itertools.count(2))
        return {"api_key_env": next(one for one in spares if one not in taken and not _exported(one))}
    if name not in entries:
        raise ConfigError(f'"{name}" would share the key of "{owner}". Give it a key, or another name.')
    return {}


async def _save(
    site: Site, name: str, edits: dict[str, str], key: str, test: Callable[[], Awaitable[str]] | None
) -> str:
    """Save the settings and the key together, or not at all. Return what `test` said of a new key."""
    keys, entries, said = site.kernel.get(KeyStore), _entries(site), ""
    before = {setting: _settings(site, name).get(setting) or "" for setting in edits}
    if "base_url" in edits and (known := entries.get(name)):
        _bind_where_used(site, known.variable)
    await _edit(site, name, edits)
    try:
        if key:
            now = _entries(site)[name]
            if not now.origin:
                raise ConfigError("Give the base URL that this key is for.")
            if test:
                with keys.trying(now.variable, key, now.origin):
                    said = await test()
            keys.set(now.variable, key, [now.origin])
    except BaseException as error:
        with trio.CancelScope(shield=True):
            await (_edit(site, name, before) if name in entries else _unset(site, name))
        error.add_note("Nothing was saved.")
        raise
    return said


def _bind_where_used(site: Site, variable: str) -> None:
    """A key that is not bound yet was meant for where it goes now, and must not follow a change of URL."""
    origins = [entry.origin for entry in _entries(site).values() if entry.variable == variable]
    if any(origins):
        site.kernel.get(KeyStore).bind(variable, filter(None, origins))


async def _edit(site: Site, name: str, edits: Mapping[str, str]) -> None:
    changes = {key: text for key, text in edits.items() if text}
    blanks = [(name, key) for key, text in edits.items() if not text]
    if edits:
        await site.kernel.get(Tree).edit(PROVIDERS_ROW, config=changes and {name: changes}, unset=blanks)


async def _unset(site: Site, name: str) -> None:
    await site.kernel.get(Tree).edit(PROVIDERS_ROW, unset=[(name,)])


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


def _entry(site: Site, request: Request) -> Entry:
    if entry := _entries(site).get(name := request.path_params["name"]):
        return entry
    raise HTTPException(404, f'There is no provider named "{name}".')


async def forget_key(site: Site, request: Request) -> Response:
    """Delete a provider's stored key."""
    site.kernel.get(KeyStore).delete(_entry(site, request).variable)
    return json({"message": "The key is deleted.", "location": PAGE})


async def remove(site: Site, request: Request) -> Response:
    """Take a provider's settings out of the home patch, and delete its key unless that is borrowed."""
    entry, tree = _entry(site, request), site.kernel.get(Tree)
    name, was_default = entry.name, _default(site).partition("/")[0] == entry.name
    if not (settings := _settings(site, name)):
        raise HTTPException(404, f'There are no settings for "{name}".')
    if any(origin.source != tree.home_patch for origin in _origins(tree, name, settings)):
        raise SnaffleError(f"{name} is set up by a --patch file or an option. Change it there.")
    _bind_where_used(site, entry.variable)
    await _unset(site, name)
    others = [other for other in _entries(site).values() if other.name != name]
    its_own = entry.variable == variable_of(name) and not entry.key_is_for
    if its_own or all(other.variable != entry.variable for other in others):
        site.kernel.get(KeyStore).delete(entry.variable)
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
