"""The Plugins view: the live tree, the dependency graph, and changes to a row."""

import io
import re
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import attrs
import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from snaffle.kernel import ConfigError, Plugin
from snaffle.kernel.manifest import key_name
from snaffle.kernel.tree import Row, Tree
from snaffle.plugins.web import about
from snaffle.plugins.web.graph import lay_out
from snaffle.plugins.web.messages import Body, json, read
from snaffle.plugins.web.site import Routes, Site
from snaffle.services.credentials import MASK
from snaffle.support.secrets import redacted
from snaffle.support.tracebacks import describe

Keys = tuple[Hashable, ...]


@attrs.frozen
class Node:
    """A row, a row's child plugin, or a plugin that the host loaded."""

    id: str
    depth: int
    plugin: Plugin | None
    row: Row | None
    problem: str
    place: str
    """Where its code runs."""

    @property
    def summary(self) -> str:
        """What it does, as its docstring has it, or else the tools that it offers."""
        tools = ", ".join(f"`{name}`" for name in self.holdings.get("tool", ()))
        return about.summary(self.plugin, self.row) or (tools and f"Offers {tools}.")

    @property
    def is_policy(self) -> bool:
        """Whether agents are checked less without it."""
        return self.plugin is not None and about.is_policy(self.plugin, self.row)

    @property
    def state(self) -> str:
        return self.plugin.state if self.plugin else "disabled"

    @property
    def added(self) -> bool:
        return self.row is not None and isinstance(self.row.origin.source, Path)

    @property
    def holdings(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for kind, label in dict.fromkeys(self.plugin.holdings() if self.plugin else ()):
            if kind != "runs in":  # `place` says that.
                found.setdefault(kind, []).append(label)
        return found


class Action(Body, frozen=True):
    """A change to a row: new config, turning it on or off, or with neither, a reload."""

    id: str
    disabled: bool | None = None
    config: str | None = None
    shown: str = ""
    """The config as the editor first had it. Only what differs from that is saved."""


def _nodes(site: Site) -> list[Node]:
    tree = site.kernel.find(Tree)
    rows, mounted = (tree.rows, tree.plugins) if tree else ((), {})
    of_rows, depths = set(mounted.values()), dict[str | None, int]({None: -1})
    agents = {conversation.agent.ctx for conversation in site.conversations.open.values()}

    def visit(
        id: str, depth: int, plugin: Plugin | None, row: Row | None, process: str = ""
    ) -> Iterator[Node]:
        place = process or about.place(plugin, row)
        apart = "" if place.startswith(about.HERE) else place  # Its children run where it does.
        missing = ", ".join(map(key_name, plugin.missing())) if plugin else ""
        problem = (
            describe(plugin.error) if plugin and plugin.error else missing and f"It waits for {missing}."
        )
        yield Node(id, depth, plugin, row, problem and site.mask(problem), place)
        for child in plugin.children if plugin else ():
            if child not in of_rows and child.ctx not in agents:
                yield from visit(f"{id}/{child.name}", depth + 1, child, None, apart)

    yours, built_in = list[Node](), list[Node]()
    for row in rows:
        depths[row.id] = depths[row.group] + 1
        if row.group is None:
            found = yours if isinstance(row.origin.source, Path) else built_in
        found += visit(row.id, depths[row.id], mounted.get(row.id), row)
    for plugin in site.kernel.plugins():
        if plugin.parent and not plugin.parent.parent and plugin not in of_rows and plugin.ctx not in agents:
            built_in += visit(plugin.name, 0, plugin, None)
    return yours + built_in


def regions(site: Site, selected: str) -> dict[str, str]:
    """Render the parts of the view that change, by their ids."""
    nodes, tree = _nodes(site), site.kernel.find(Tree)
    ids = {node.plugin: node.id for node in nodes}
    links = [
        (node.id, key_name(need.key), need.optional, provider and ids.get(provider, ""))
        for node in nodes
        if node.plugin
        for need in node.plugin.needs
        for provider in [node.plugin.provider(need.key)]
    ]
    failure = site.mask(describe(tree.failure.error)) if tree and tree.failure else ""
    errors = [(e.plugin, e.during, site.mask(describe(e.error))) for e in site.kernel.errors[:-11:-1]]
    if node := next((node for node in nodes if node.id == selected), None):
        own = [error for error in errors if node.plugin and error[0] == node.plugin.name]
        detail = site.part("plugins.detail", node, links, own)
    else:
        drawn = {node.id: node for node in nodes if node.plugin}
        edges = {(id, to): optional for id, _, optional, to in links if to and to != id}
        layout = lay_out({id: [to for start, to in edges if start == id] for id in drawn})
        detail = site.part("plugins.graph", drawn, edges, layout, errors) + site.part(
            "plugins.catalogue", nodes
        )
    return {
        "failure": site.part("plugins.failure", failure),
        "tree": site.part("plugins.tree", nodes, selected),
        "detail": detail,
    }


def _as_yaml(site: Site, config: Mapping[str, Any]) -> str:
    from ruamel.yaml import YAML

    if not config:
        return ""
    yaml, text = YAML(), io.StringIO()
    yaml.width = 1 << 20
    yaml.dump(msgspec.to_builtins(redacted(config), enc_hook=str), text)
    return site.mask(text.getvalue())


def _from_yaml(text: str) -> Mapping[Hashable, Any]:
    from snaffle.kernel.tree.reading import parse

    config = parse(Path("config"), text.encode()).operations or {}
    if not isinstance(config, dict):
        raise ConfigError("A config is a mapping, with lines such as `greeting: Hi`.")
    return config


def _difference(
    old: Mapping[Hashable, Any], new: Mapping[Hashable, Any], path: Keys = ()
) -> tuple[dict[Any, Any], list[Keys]]:
    """Return what to merge in, and the keys to take out. A hidden secret that is left alone stays."""
    changed: dict[Hashable, Any] = {}
    removed = [(*path, key) for key in old if key not in new]
    for key, value in new.items():
        if isinstance(value, dict) and isinstance(old.get(key), dict):
            inner, gone = _difference(old[key], value, (*path, key))
            changed |= {key: inner} if inner else {}
            removed += gone
        elif key not in old or repr(old[key]) != repr(value):
            if MASK in repr(value) or value == [MASK.strip("[]")]:
                where = ".".join(map(str, (*path, key)))
                raise ConfigError(
                    f"{where} has a hidden secret in it. Type all of it, or change it in the file."
                )
            changed[key] = value
    return changed, removed


def _options(plugin: Plugin | None) -> list[tuple[str, str]]:
    """Each field of the plugin's config class, with its default."""
    kind = type(plugin.config) if plugin else object
    fields = attrs.fields(kind) if attrs.has(kind) else ()
    plain = (str, int, float, bool)
    return [
        (f.name, msgspec.json.encode(redacted({f.name: f.default})[f.name]).decode())
        if isinstance(f.default, plain)
        else (f.name, "")
        for f in fields
    ]


async def page(site: Site, request: Request) -> Response:
    """Show the tree beside one plugin, or beside the dependency graph."""
    id, nodes = request.path_params.get("id", ""), {node.id: node for node in _nodes(site)}
    if not (node := nodes.get(id)) and id:
        # A call names its plugin alone, which may be a row's child.
        if inner := next((each for each in nodes if each.endswith(f"/{id}")), None):
            return RedirectResponse(f"/plugins/{quote(inner)}", 303)
        raise HTTPException(404, f'No plugin "{id}" is loaded now.')
    takes_none = node and node.plugin and node.plugin.config is None
    config = _as_yaml(site, node.row.config) if node and node.row and not takes_none else None
    options = _options(node.plugin) if node else []
    return site.page("plugins.html", item=id, regions=regions(site, id), config=config, options=options)


async def change(site: Site, request: Request) -> Response:
    """Apply an `Action`, and save it in the home patch if it works."""
    action, tree = await read(request, Action), site.kernel.get(Tree)
    try:
        if action.config is not None:
            changed, removed = _difference(_from_yaml(action.shown), _from_yaml(action.config))
            _check_removable(tree, action.id, removed)
            await tree.edit(action.id, config=changed, unset=removed)
            said = "Saved and applied." if changed or removed else "Nothing was changed."
            if (changed or removed) and action.id not in tree.plugins:
                said = f"Saved, but not applied or checked until {action.id} is enabled."
        elif action.disabled is None:
            await tree.reload(action.id)
            said = ""
        else:
            if action.disabled:
                _check_unneeded(tree, action.id)
            await tree.edit(action.id, disabled=action.disabled)
            said = _switched(tree, action)
    except Exception as error:  # A plugin's own, from its import or its setup.
        why = describe(error) if action.config is None else without_line(describe(error), tree)
        raise HTTPException(400, why) from None
    return json({"message": said})


def _switched(tree: Tree, action: Action) -> str:
    if action.disabled:
        return f"{action.id} is off, under every command, until you enable it."
    return (
        "" if action.id in tree.plugins else f"Saved, but {action.id} stays off while its group is disabled."
    )


def without_line(message: str, tree: Tree) -> str:
    """A refused edit was never saved, so the line of the home patch that its error names is not there."""
    return re.sub(rf"^{re.escape(str(tree.home_patch))}:\d+: ", "", message)


def _check_unneeded(tree: Tree, id: str) -> None:
    """The tree would refuse too, but only after trying, which stops the turns that are running."""
    mounted = tree.plugins
    going = [mounted[id]] if id in mounted else []
    for plugin in going:
        going.extend(plugin.children)
    users = [
        other
        for other, plugin in mounted.items()
        if plugin not in going
        and any(not need.optional and plugin.provider(need.key) in going for need in plugin.needs)
    ]
    if users:
        raise ConfigError(f"{id} cannot be disabled while these rows need it: {', '.join(users)}.")


def _check_removable(tree: Tree, id: str, removed: list[Keys]) -> None:
    for row in tree.rows:
        for keys in removed if row.id == id else ():
            if (origin := row.origin.at("config", *keys)).source != tree.home_patch:
                raise ConfigError(f"{'.'.join(map(str, keys))} is set by {origin}. Take it out there.")


ROUTES: Routes = {"GET /plugins": page, "GET /plugins/{id:path}": page, "POST /ui/plugins": change}
