"""A plugin that the user has kept: its text is in Snaffle's home, and its row in the home patch."""

import hashlib
from pathlib import Path

import attrs

from snaffle.kernel import Context, SnaffleError
from snaffle.kernel.atomic import write_atomically
from snaffle.kernel.tree import Tree
from snaffle.plugins.plugin_tools.running import Loaded, Running
from snaffle.plugins.plugin_tools.source import NAME
from snaffle.services.host import Host, Notice
from snaffle.services.processes import Processes
from snaffle.services.sandbox import Sandbox
from snaffle.services.tools import ToolExpected
from snaffle.support.threads import in_thread


@attrs.frozen
class Kept:
    """The config of a kept plugin's row."""

    name: str = attrs.field(validator=attrs.validators.matches_re(NAME))
    sha256: str
    """Of the text that the user approved. No other is run."""
    tools: tuple[str, ...] = ()
    """Its tools, which permission rules may name before it has started."""

    def file(self, host: Host) -> Path:
        """Each version has a file of its own, so that a save which fails leaves the last one whole."""
        return host.home / "plugins" / f"{self.name}-{self.sha256[:12]}.py"


async def keep(tree: Tree, host: Host, name: str, source: str, tools: list[str]) -> Path:
    """Save a plugin, add its row or bring that up to date, and return its file."""
    config = Kept(name, hashlib.sha256(data := source.encode()).hexdigest(), tuple(tools))
    file = config.file(host)
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        await in_thread(write_atomically, file, data)
    except OSError as error:
        raise SnaffleError(f"Cannot save {file}: {error.strerror}.") from None
    await tree.edit(f"kept-{name}", name=f"{__package__}:kept", disabled=False, config=attrs.asdict(config))
    return file


def kept(ctx: Context, host: Host, processes: Processes, sandbox: Sandbox | None, config: Kept) -> None:
    """Starts a plugin that was kept with `/keep`. Each session gets it in a sandboxed process of its own.

    Where agents have no shell, it does nothing.
    """
    ctx.on(ToolExpected, lambda event: event.name in config.tools or None)
    if not sandbox:
        return
    file, loaded = config.file(host), Loaded()
    data = file.read_bytes() if file.is_file() else b""
    if hashlib.sha256(data).hexdigest() != config.sha256:
        advice = f'Load and keep it again, or remove the row "{ctx.name}" from the home patch.'
        ctx.emit(Notice(f"{file} is not the text that you kept, so it does not run. {advice}", "warning"))
        return
    sources = {config.name: data.decode()}
    Running(ctx, processes, lambda agent: {} if config.name in loaded(agent) else sources)
