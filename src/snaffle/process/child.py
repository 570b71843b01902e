"""The inside of a plugin's process: a small kernel that imports, sets up and unloads the plugin as told."""

import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import trio

from snaffle.kernel import (
    Context,
    Event,
    Failure,
    FieldError,
    Handle,
    Kernel,
    Plugin,
    Service,
    State,
    StateChanged,
    Target,
    manifest_of,
    open_kernel,
    structure_config,
)
from snaffle.kernel.tree.files import Files
from snaffle.kernel.tree.rows import Origin
from snaffle.kernel.tree.sources import Sources
from snaffle.kernel.tree.targets import load
from snaffle.process import policies, services
from snaffle.process.crossings import HOST, crossing_for
from snaffle.process.ends import Imported, Need, Outlet, Start, refusal, remember_source
from snaffle.process.link import Link
from snaffle.process.names import Name, Raised
from snaffle.services.host import Folders, Notice
from snaffle.services.tools import Progress

TIMEOUT = 4.0
"""Seconds for each cleanup. It is less than the host's, so that one which hangs does not cost the rest."""

_STAYS_INSIDE = "One that only this plugin uses can stay inside: start the name of its class with _."


class _Child:
    _row: str
    _target: Target
    _config: object

    def __init__(self, kernel: Kernel, link: Link) -> None:
        self._kernel, self._link, self._outlet = kernel, link, Outlet(link)
        self._plugin: Plugin | None = None
        self._provided: list[Handle] = []
        self._setting_up = False
        link.serve("import", self._import, Start)
        link.serve("setup", self._set_up, dict[int, Any])
        link.serve("cleanup", self._clean_up, None)
        kernel.mirror(self._mirror)
        kernel.on(Notice, lambda notice: link.tell("notice", notice))
        kernel.on(Progress, self._on_progress)
        kernel.on(Failure, self._on_failure)
        kernel.on(StateChanged, self._on_move)

    def _import(self, start: Start) -> Imported:
        texts = {Path(path): text for path, text in start.texts.items()}

        def read(path: Path) -> bytes:
            if path not in texts:
                texts[path] = path.read_bytes()
                self._link.tell("file", (str(path), texts[path]))
            remember_source(path, texts[path])
            return texts[path]

        sources, self._row = Sources(Files(), read, texts), start.row
        module, self._target = load(
            start.source, start.attribute, str(start.source), Origin(*start.written), sources
        )
        if (file := getattr(module, "__file__", None)) and file.endswith(".py"):
            read(Path(file))
        _refuse_own_events(module)
        manifest = manifest_of(self._target)
        needs = []
        for need in manifest.needs:
            name = Name.of(need.key) if isinstance(need.key, type) else None
            if not (name and (crossing_for(name) or name.full == HOST)):
                services.methods_of(need.key)
            needs.append(Need(Name.of(need.key), need.optional))
        imported = Imported(needs, manifest.runtime)
        try:
            self._config = structure_config(start.row, manifest.config_type, start.config)
        except FieldError as error:
            imported.wrong_config = [key for key in error.keys if isinstance(key, str | int)], str(error)
        return imported

    async def _set_up(self, present: dict[int, Any]) -> None:
        """`present` has the services that the host could give, by their place among the plugin's needs."""
        kernel, needs = self._kernel, manifest_of(self._target).needs
        for key, index in {needs[index].key: index for index in present}.items():
            self._provided.append(kernel.provide(key, self._service(key, index, present[index])))
        self._setting_up, self._outlet.failing = True, False
        try:
            self._plugin = await kernel.load(self._target, self._config, name=self._row)
        finally:
            self._setting_up = False
        for plugin in self._plugin.descendants():
            if plugin.error:
                raise plugin.error
            for key in plugin.missing():
                advice = f"Add it to the parameters of {self._row}'s own apply."
                raise refusal(
                    f"{Name.of(key).short}, which only the child plugin {plugin.name} needs,", advice
                )

    async def _clean_up(self, _: None) -> None:
        plugin, self._plugin = self._plugin, None
        if plugin:
            await plugin.unload()
        await self._kernel.settle()
        while self._provided:
            self._provided.pop().undo()

    def _service(self, key: Any, index: int, data: Any) -> Any:
        name = Name.of(key)
        if name.full == HOST:
            return Folders(*data)
        if not ((crossing := crossing_for(name)) and crossing.in_child):
            return services.proxy(key, f"need {index}", self._link.ask)

        def refuse(member: str) -> property:
            def read(_: Service) -> None:
                raise refusal(f"{name.short}.{member}")

            return property(read)

        kind: Any = crossing.in_child
        lacking = [each for each in dir(key) if not (each.startswith("_") or hasattr(kind, each))]
        return type(name.short, (kind,), {each: refuse(each) for each in lacking})(self._kernel, self._outlet)

    def _mirror(self, owner: Context, key: Any, value: Any) -> Handle | None:
        if getattr(key, "__name__", "").startswith("_"):
            return None
        if key in policies.EVENTS.values():
            return policies.offer_listener(self._outlet, owner, key, value)
        if isinstance(key, type) and issubclass(key, Event):
            raise refusal(f"The event {key.__name__}", f"These can: {', '.join(policies.EVENTS)}.")
        return services.offer_service(self._outlet, owner, key, value)

    def _on_progress(self, event: Progress) -> None:
        if number := self._outlet.calls.get(event.call):
            self._link.tell("progress", (number, event.text))

    def _on_failure(self, failure: Failure) -> None:
        if failure.during == "setup" and self._setting_up:
            return  # The host's call raises it.
        fatal = any(plugin.error is failure.error for plugin in self._kernel.plugins())
        self._link.tell("failure", (Raised.of(failure.error), failure.during, fatal))

    def _on_move(self, event: StateChanged) -> None:
        self._outlet.failing |= event.plugin.error is not None
        if event.plugin is self._plugin and event.state is State.DRAINING and not event.plugin.error:
            self._link.tell("leaving", None)  # It has unloaded itself.


def _refuse_own_events(module: ModuleType) -> None:
    """What the plugin emits would not reach the host, and nothing else would say so."""
    for value in vars(module).values():
        is_event = isinstance(value, type) and issubclass(value, Event)
        if is_event and not (value.__name__.startswith("_") or value.__module__.startswith("snaffle.")):
            raise refusal(f"The event {value.__name__}", _STAYS_INSIDE)


async def _serve(socket: int) -> None:
    async with open_kernel(timeout=TIMEOUT) as kernel:
        _Child(kernel, link := Link(socket))
        await link.run()
        link.close("The host has gone.")


def main(socket: int) -> None:
    """Serve the host until it closes the socket."""
    sys.argv[1:] = []
    trio.run(_serve, socket)
