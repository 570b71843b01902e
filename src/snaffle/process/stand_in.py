"""The host's side of a plugin in a process. It keeps the process going, and registers what that offers.

There are two plugins in the host. The outer one owns the process. Only that can say which services the real
plugin needs, so the inner one, which needs those and holds the registrations, is mounted afterwards. The
registrations outlast a crash: a tool stays on offer, and a policy goes on being asked.
"""

import inspect
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

import trio

from snaffle.kernel import Context, Handle, NotReady, PluginError, Stuck
from snaffle.kernel.tree import Program
from snaffle.process import services
from snaffle.process.crossings import CROSSINGS, HOST, crossing_for
from snaffle.process.ends import Imported, Need, Offer, Start
from snaffle.process.link import MAX_MESSAGE, Link, Lost, decode
from snaffle.process.names import Raised
from snaffle.process.running import Running, is_read_only, launcher, on_new_rights
from snaffle.services.agents import Agent
from snaffle.services.commands import Commands
from snaffle.services.host import Host, Notice
from snaffle.services.processes import Kind
from snaffle.services.prompt import Prompt
from snaffle.services.tools import Tools
from snaffle.support.tracebacks import describe

DELAYS = (0, 0, 0.5, 1, 2, 4, 8, 15, 30)
"""Seconds before each restart in a row. A call that gets its answer starts them over, as does a long life."""
PATIENCE = 2.0
"""The longest of those that a call waits through."""
BRIEFLY = 2.0
"""Seconds that a step or a call waits for a plain function, such as `present_call`."""
MAX_OFFERS = 10_000

_BUILT_IN = {f"{key.__module__}.{key.__name__}": key for key in (Tools, Prompt, Commands, Host)}


def keeps_no_gate(kinds: Collection[Kind] | None) -> bool:
    """Say whether a plugin that is held to these kinds can neither be a policy nor let one start."""
    return kinds is not None and {"policy", "service"}.isdisjoint(kinds)


class StandIn:
    """Runs one program for as long as `ctx` lasts. It is the `Remote` of the crossings."""

    _process: Running

    def __init__(
        self,
        ctx: Context,
        program: Program,
        kinds: Collection[Kind] | None,
        agent: Agent | None,
        timeout: float,
    ) -> None:
        self.agent = agent
        self.reporting: dict[int, Callable[[str], None]] = {}
        self._ctx, self._program, self._timeout = ctx, program, timeout
        self._launch = launcher(ctx, program, agent, "snaffle.process.child")
        self._kinds = get_args(Kind) if kinds is None else kinds
        self._keys: list[Any] = []
        """The host's key for each of the plugin's needs."""
        self._inner: Context | None = None
        self._services: dict[int, Any] = {}
        """What the inner plugin was given, by the index of the need."""
        self._mounted: dict[str, tuple[Offer, Handle]] = {}
        self._unconfirmed: set[str] = set()
        """The offers that a restarted process has yet to make again."""
        self._deaths = 0
        self._next_start, self._restarted = 0.0, trio.Event()

    async def mount(self) -> None:
        """Start the process, and return when the plugin is set up or is waiting for a service."""
        with trio.move_on_after(self._timeout):
            return await self._mount()
        late = f"{self._ctx.name} did not start within {self._timeout:g} s."
        raise Stuck(f"{late} Give work that goes on to ctx.spawn().")

    async def _mount(self) -> None:
        ctx, source, texts = self._ctx, self._program.source, self._program.texts
        if isinstance(source, Path) and source not in texts:  # The sandbox may hide it from the child.
            self._program.files.note(source)
            texts[source] = source.read_bytes()
        if self.agent and self._program.process.sandbox:
            on_new_rights(ctx, self.agent, self._start_afresh)
        imported = await self._start()
        self._process.started = True
        if self._program.import_only:
            return
        self._keys = [self._key(need) for need in imported.needs]
        box = "sandboxed " if self._program.process.sandbox else ""
        ctx.register(lambda: None, "runs in", f"a {box}process of its own (on {imported.runtime[:20]})")
        ctx.spawn(self._restart_forever)

        async def apply(ctx: Context, **given: Any) -> None:
            await self._hold(ctx, {int(name[1:]): each for name, each in given.items() if each is not None})

        hints = {
            f"_{index}": key | None if need.optional else key
            for index, (key, need) in enumerate(zip(self._keys, imported.needs, strict=True))
        }
        apply.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=hint)
                for name, hint in {"ctx": Context, **hints}.items()
            ]
        )
        apply.keeps_no_gate = keeps_no_gate(self._kinds)  # type: ignore[attr-defined]
        with suppress(NotReady):
            await ctx.plugin(apply, name=ctx.name).ready()

    def is_harmless(self) -> bool:
        return self._program.process.sandbox and is_read_only(self._ctx, self.agent)

    async def link(self) -> Link:
        if not self._process.ready:
            restarted = self._restarted
            await trio.lowlevel.checkpoint()
            if self._next_start - trio.current_time() <= PATIENCE:
                await restarted.wait()
        if not self._process.ready:
            wait = max(self._next_start - trio.current_time(), 0)
            raise Lost(
                f"{self._process.fate} This did not run. It keeps ending, and restarts in {wait:.0f} s."
            )
        return self._process.link

    async def ask(self, name: str, argument: object, kind: Any) -> Any:
        link, process = await self.link(), self._process
        try:
            value = await link.ask(name, argument, kind)
        except MemoryError as error:
            process.out_of_memory()
            raise Lost("\n".join([process.fate, *error.__notes__])) from None
        self._deaths = 0
        return value

    async def ask_briefly(self, name: str, argument: object, kind: Any, otherwise: Any) -> Any:
        with suppress(TimeoutError):
            if self._process.ready:
                return await self._process.link.ask_briefly(name, argument, kind, BRIEFLY)
        return otherwise

    def tell(self, name: str, argument: object) -> None:
        if self._process.ready:
            self._process.link.tell(name, argument)

    def _start_afresh(self, why: str) -> None:
        self._deaths = 0
        self._process.kill(why)
        for offer, _ in [*self._mounted.values()]:  # Each tool's `read_only` follows the sandbox.
            self._on_withdraw(offer.id)
            self._on_offer(offer)

    async def _start(self) -> Imported:
        program = self._program
        self._process = process = Running(self._ctx, self._launch, program.process.memory)
        self._ctx.spawn(process.run)
        for name, function, kind in (
            ("offer", self._on_offer, Offer),
            ("withdraw", self._on_withdraw, str),
            ("progress", self._on_progress, tuple[int, str]),
            ("notice", self._ctx.emit, Notice),
            ("failure", self._on_failure, tuple[Raised, str, bool]),
            ("leaving", self._on_leaving, None),
            ("file", self._on_file, tuple[str, bytes]),
        ):
            process.link.serve(name, function, kind)
        start = Start.of(self._ctx.name, program)
        imported: Imported = await self._ask_to_start("import", start, Imported)
        if imported.wrong_config:
            keys, message = imported.wrong_config
            raise program.origin.at("config", *keys).error(message)
        return imported

    async def _ask_to_start(self, name: str, argument: object, kind: Any) -> Any:
        process = self._process
        try:
            return await process.link.ask(name, argument, kind)
        except (Lost, MemoryError) as error:
            if isinstance(error, MemoryError):
                process.out_of_memory()
            raise process.refusal or Lost(process.fate or error) from None

    def _key(self, need: Need) -> Any:
        crossing = crossing_for(need.key)
        if need.key.full != HOST:
            self._allow(crossing.kind if crossing else "service", f"use {need.key.short}")
        return _BUILT_IN.get(need.key.full) or services.host_key(self._ctx, need.key)

    def _allow(self, kind: Kind, what: str) -> None:
        # A guard comes through `Tools`, and is judged when it is offered.
        if kind not in self._kinds and not (what == "use Tools" and "policy" in self._kinds):
            raise PluginError(f"{self._ctx.name} may not {what}. It may add only: {', '.join(self._kinds)}.")

    async def _hold(self, ctx: Context, given: dict[int, Any]) -> None:
        """The inner plugin's setup. Its failure is the outer one's, which is the row."""
        try:
            await self.link()
            self._inner, self._services, self._mounted = ctx, given, {}
            ctx.defer(self._clean_up)
            await self._set_up()
        except Exception as error:
            self._ctx.fail(error, "setup")
            await trio.sleep_forever()

    async def _set_up(self) -> None:
        present: dict[int, object] = dict.fromkeys(self._services)
        for index, service in self._services.items():
            if (key := self._keys[index]) is Host:
                present[index] = service.home, (self.agent or service).workspace
            elif key not in _BUILT_IN.values():
                function, kind = services.functions_of(self._ctx, key, service)[""]
                self._process.link.serve(f"need {index}", function, kind)
        self._unconfirmed = set(self._mounted)
        await self._ask_to_start("setup", present, None)
        # A listener that has not come back stays, and denies: a task of the plugin's may be about to add it.
        for id in [id for id in self._unconfirmed if self._mounted[id][0].crossing != "listener"]:
            self._on_withdraw(id)

    async def _clean_up(self) -> None:
        process, self._inner = self._process, None
        try:
            if not process.ready:
                return process.kill("was killed, as the plugin was unloaded while it restarted")
            with suppress(Lost):
                await process.link.ask("cleanup", None, None)
        except Stuck:  # The child has reported it.
            process.kill("was killed, as some of the plugin's work did not end")
        finally:
            for index in self._services:
                process.link.withdraw(f"need {index}")
            self._services = {}

    async def _restart_forever(self) -> None:
        while True:
            began = trio.current_time()
            await self._process.ended.wait()
            self._deaths = 0 if trio.current_time() - began > DELAYS[-1] else self._deaths
            delay, self._deaths = DELAYS[min(self._deaths, len(DELAYS) - 1)], self._deaths + 1
            self._next_start = trio.current_time() + delay
            self._ctx.emit(
                Notice(
                    f"{self._process.fate} It restarts {f'in {delay:g} s' if delay else 'now'}.", "warning"
                )
            )
            await trio.sleep(delay)
            try:
                with trio.fail_after(self._timeout):
                    await self._start()
                    if self._inner and not self._inner.closed:
                        await self._set_up()
                self._process.started = True
            except Exception as error:
                self._process.kill(f"could not restart ({describe(error)})")
            self._restarted.set()
            self._restarted = trio.Event()

    def _on_offer(self, offer: Offer) -> None:
        ctx = self._inner
        if not ctx or ctx.closed:
            return
        self._unconfirmed.discard(offer.id)
        if offer.id in self._mounted and self._mounted[offer.id][0] == offer:
            return
        try:
            self._on_withdraw(offer.id)
            crossing = CROSSINGS[offer.crossing]
            self._allow(crossing.kind, f"add the {offer.id}")
            if len(self._mounted) >= MAX_OFFERS:
                raise PluginError(f"{ctx.name} can register at most {MAX_OFFERS} things.")
            key = _BUILT_IN.get(crossing.service or "")
            service = self._services[self._keys.index(key)] if key else None
            handle = crossing.mount(self, ctx, service, offer.id, decode(offer.body, crossing.body))
            self._mounted[offer.id] = offer, handle
        except Exception as error:
            self._ctx.fail(error, "setup")

    def _on_withdraw(self, id: str) -> None:
        self._unconfirmed.discard(id)
        if id in self._mounted:
            self._mounted.pop(id)[1].undo()

    def _on_progress(self, progress: tuple[int, str]) -> None:
        if report := self.reporting.get(progress[0]):
            report(progress[1])

    def _on_failure(self, failure: tuple[Raised, str, bool]) -> None:
        raised, during, fatal = failure
        (self._ctx.fail if fatal else self._ctx.report)(raised.rebuild(), during)

    def _on_leaving(self, _: None) -> None:
        for plugin in self._ctx.kernel.plugins():
            if plugin.ctx is self._ctx:
                plugin.undo()

    def _on_file(self, file: tuple[str, bytes]) -> None:
        """Keep what the child says it has read. The file is not read here, as it may be a hidden one."""
        program, path = self._program, Path(file[0])
        beside = isinstance(program.source, Path) and program.source.parent in path.parents
        room = MAX_MESSAGE // 2 - sum(map(len, program.texts.values())) - len(file[1])
        wanted = path.suffix == ".py" and ".." not in path.parts and (beside or not program.process.sandbox)
        if wanted and room > 0 and len(program.texts) < MAX_OFFERS:
            program.texts.setdefault(path, file[1])
            program.files.note(path)
