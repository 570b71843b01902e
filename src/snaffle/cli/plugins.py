"""`snaffle plugins`: what each row needs, provides and has registered, as text or as a graph."""

from collections.abc import Iterator, Sequence

import click

from snaffle.cli.groups import ListByDefault, stand_ins
from snaffle.cli.options import Options, common_options
from snaffle.cli.runner import run_command
from snaffle.cli.terminal import keep_stdout, show
from snaffle.kernel import Plugin, key_name, manifest_of
from snaffle.kernel.tree import Row, Tree
from snaffle.services.control import clean

_SUBCOMMANDS = {
    "check": "Property-test a plugin's cleanup.",
    "new": "Write a plugin, its patch and its test.",
}
_COLOURS = {"active": "green", "waiting": "yellow", "failed": "red"}
_LABELS = {"service": "provides", "listener": "listens to", "running": "runs", "cleanup": "cleans up"}


@click.group("plugins", cls=ListByDefault, commands=stand_ins(_SUBCOMMANDS))
def command() -> None:
    """List, check or start plugins. With no command, list them; --mermaid draws them."""


@command.command("list", short_help="List each row's state, needs and registrations.")
@click.option("--mermaid", is_flag=True, help="Draw the dependency graph, as a Mermaid flowchart.")
@common_options
def list_plugins(options: Options, mermaid: bool) -> None:
    """List each row's state, and what it needs, provides and has registered."""

    async def body() -> None:
        async with options.open(allow_waiting=True) as harness:
            for line in _graph(harness.tree) if mermaid else _listing(harness.tree):
                show(harness.mask(line))
            await harness.tree.ready()

    keep_stdout()
    run_command(body)


def _listing(tree: Tree) -> Iterator[str]:
    plugins = tree.plugins
    depths: dict[str | None, int] = {None: -1}
    for row in tree.rows:
        depths[row.id] = depths[row.group] + 1
        yield from _entry(row.id, row.name or "a group", plugins.get(row.id), depths[row.id], row)


def _entry(title: str, source: str, plugin: Plugin | None, depth: int, row: Row | None) -> Iterator[str]:
    indent, state = "    " * depth, plugin.state if plugin else "disabled"
    heading = click.style(clean(title), bold=True), click.style(state, fg=_COLOURS.get(state)), clean(source)
    yield indent + "  ".join(heading).rstrip()
    if plugin is None:
        return
    facts: dict[str, list[str]] = {
        "waits for": [key_name(key) for key in plugin.missing()],
        "error": [str(plugin.error)] if plugin.error else [],
        "runs on": ["asyncio"] if manifest_of(plugin.target).runtime == "asyncio" else [],
        "isolates": list(row.isolate) if row else [],
        "needs": [
            f"{key_name(need.key)} ({provider.name if provider else 'optional, absent'})"
            for need in plugin.needs
            if (provider := plugin.provider(need.key)) or need.optional
        ],
        "provides": [],
    }
    for kind, label in plugin.holdings():
        facts.setdefault(_LABELS.get(kind, kind), []).append(label)
    for label, items in facts.items():
        if items:
            yield clean(f"{indent}    {label}: {', '.join(dict.fromkeys(items))}")
    if row is None or row.name:  # A group's children are rows, and have their own turn.
        for child in plugin.children:
            yield from _entry(child.name, "", child, depth + 1, None)


def _graph(tree: Tree) -> Iterator[str]:
    """An arrow goes from a plugin to the provider of what it needs, and is dotted if that is optional."""
    plugins = tree.plugins
    nodes = {plugin: f"n{index}" for index, plugin in enumerate(plugins.values())}
    rows = [row for row in tree.rows if row.id in plugins]

    def declare(members: Sequence[Row], indent: str) -> Iterator[str]:
        for row in members:
            plugin = plugins[row.id]
            node = f"{nodes[plugin]}[{_label(row.id if plugin.active else f'{row.id} ({plugin.state})')}]"
            if row.name:
                yield indent + node
            else:
                yield f"{indent}subgraph {node}"
                yield from declare([other for other in rows if other.group == row.id], indent + "  ")
                yield f"{indent}end"

    def node_of(plugin: Plugin | None) -> str:
        """A child plugin is drawn as part of its row."""
        return "host" if plugin is None else nodes.get(plugin) or node_of(plugin.parent)

    yield "flowchart LR"
    yield from declare([row for row in rows if row.group is None], "  ")
    edges: dict[str, None] = {}
    for plugin in [*nodes, *(child for parent in nodes for child in parent.descendants())]:
        for need in plugin.needs:
            provider = plugin.provider(need.key)
            start, end = node_of(plugin), node_of(provider) if provider else 'missing(["missing"])'
            if start != end and (provider or not need.optional):
                arrow = "-.->" if need.optional else "-->"
                edges[f"  {start} {arrow}|{_label(key_name(need.key))}| {end}"] = None
    yield from edges


def _label(text: str) -> str:
    """Quote a label, with whatever Mermaid or HTML could read as markup written as an entity."""
    return '"' + "".join(c if c.isalnum() or c in " -_.()" else f"#{ord(c)};" for c in text) + '"'
