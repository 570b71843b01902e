"""Takes back a turn and its changes to files, with `/undo`, `/redo` and `/diff`.

A snapshot is taken before a turn's first call that may change something, and another when the turn ends.
"""

import contextlib
import os
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

import attrs
import trio

from snaffle.kernel import Context, Next, Service, SnaffleError
from snaffle.plugins.workspace.undo.activity import Activity
from snaffle.plugins.workspace.undo.restoring import restore
from snaffle.plugins.workspace.undo.snapshots import Change, Closing, Snapshots
from snaffle.plugins.workspace.undo.turns import Turn, read_turns, tools_run
from snaffle.services.agents import Agent, PreStep, TurnEnded
from snaffle.services.cards import DiffCard
from snaffle.services.commands import Commands
from snaffle.services.control import clean
from snaffle.services.host import Host, Notice
from snaffle.services.log import PluginEvent, Rewound
from snaffle.services.modes import lineage
from snaffle.services.sandbox import Sandbox
from snaffle.services.tools import Execute, Outcome, Tools
from snaffle.services.undo import WRITES, Restored, Undo
from snaffle.support.snapshot_store import refs_of
from snaffle.support.threads import in_thread

_MB = 1_000_000
_SHOWN = 20
"""Paths in each list of a command's answer."""
_MAX_DIFF = 200_000
"""Characters that `/diff` shows."""
_ALL = "the turn's files"


@attrs.frozen
class Config:
    """The settings of the `undo` row."""

    turns: int = attrs.field(default=100, validator=attrs.validators.ge(0))
    """How many turns' snapshots a workspace keeps. 0 turns undo off."""
    max_file_mb: float = attrs.field(default=10, validator=attrs.validators.gt(0))
    max_total_mb: float = attrs.field(default=2000, validator=attrs.validators.gt(0))
    """For all workspaces together."""


@attrs.frozen
class _Writing:
    """A running turn that has its first snapshot, and owes the second."""

    before: str
    after: str
    activity: Activity


class SnapshotUndo(Service):
    """Implements `Undo`."""

    def __init__(self, ctx: Context, config: Config, home: Path, sandbox: Sandbox) -> None:
        super().__init__(ctx)
        self._own, self._config, self._home, self._sandbox = ctx, config, home, sandbox
        self._snapshots: dict[Path, Snapshots] = {}
        self._order = trio.StrictFIFOLock()
        self._writing: dict[str, _Writing | None] = {}
        """By session, its running turn if that may write. It is None if the first snapshot failed."""
        self._ending: dict[str, trio.Event] = {}
        """By session, set once its files are stored after a turn, or put back by an undo."""
        ctx.on(Execute, self._before_call)
        ctx.on(TurnEnded, self._after_turn)
        ctx.on(PreStep, lambda event: self._settled(event.agent))

    async def undo(self, agent: Agent) -> Restored:
        """Take back the last turn that still stands."""
        return await self._move(agent, redo=False)

    async def redo(self, agent: Agent) -> Restored:
        """Bring back the turn that was undone last."""
        return await self._move(agent, redo=True)

    async def diff(self, agent: Agent, turn: int | None = None) -> str:
        """Return what a turn changed, and then what is not covered."""
        async with self._between_turns(agent) as snapshots:
            turns = read_turns(agent.session.events)
            every = turns.standing + turns.redoable + turns.abandoned
            if not (found := turns.standing if turn is None else [t for t in every if t.number == turn]):
                raise SnaffleError(f"There is no turn {'yet' if turn is None else turn} to show.")
            pairs, left = await self._pairs(agent, found[-1], snapshots)
            text = ""
            for pair in pairs:
                left |= (await snapshots.compare(*pair))[1]
                text += await snapshots.patch(*pair, left)
        text = text or f"Turn {found[-1].number} changed no file{' that is covered' if left else ''}.\n"
        return (text + _listed("Not covered", _with_reasons(left))).rstrip("\n")

    async def redo_file(self, agent: Agent, name: str) -> str:
        """Bring back one file from the latest undone turn that changed it, and say what was done."""
        path = os.path.relpath(agent.workspace / name, agent.workspace)
        async with self._between_turns(agent) as snapshots:
            turns = read_turns(agent.session.events)
            for turn in sorted(turns.redoable + turns.abandoned, key=lambda turn: -turn.number):
                steps, _ = await self._steps(agent, turn, snapshots, redo=True)
                if any(steps := [[change for change in step if change.path == path] for step in steps]):
                    if why := (await _restore(agent, steps, await _contents(snapshots, steps))).get(path):
                        raise SnaffleError(
                            f"{_shown(path)} is left as it is ({why}). /diff {turn.number} shows the change."
                        )
                    return f"{_shown(path)} is back as it was after turn {turn.number}."
        raise SnaffleError(
            f"No turn that was undone changed {_shown(path)}. For a whole turn, type /redo alone."
        )

    async def _move(self, agent: Agent, *, redo: bool) -> Restored:
        session = agent.session
        async with self._between_turns(agent) as snapshots:
            if session.history.paused:
                raise SnaffleError("The turn is paused. Answer its calls or send a message first.")
            turns = read_turns(session.events)
            if not (choices := turns.redoable if redo else turns.standing):
                raise SnaffleError(f"There is no turn to {'redo' if redo else 'undo'}.")
            steps, left = await self._steps(agent, turn := choices[-1], snapshots, redo=redo)
            contents = await _contents(snapshots, steps)
            self._check_idle(agent)
            session.append(Rewound(turn.undone_at if redo else turn.message), "user")
            with trio.CancelScope(shield=True):
                kept = await _restore(agent, steps, contents)
                await session.flush(sync=True)
        paths = sorted({change.path for step in steps for change in step} - kept.keys())
        restored = Restored(agent, turn.number, redo, (*map(_shown, paths),), _with_reasons(kept | left))
        self._own.emit(restored)
        return restored

    @contextlib.asynccontextmanager
    async def _between_turns(self, agent: Agent) -> AsyncIterator[Snapshots]:
        await self._settled(agent)
        self._check_idle(agent)
        done = self._ending[agent.id] = trio.Event()
        try:
            async with self._order, self._of(agent).store.locked():
                yield self._of(agent)
        finally:
            self._release(agent, done)

    def _check_idle(self, agent: Agent) -> None:
        if agent.busy:
            raise SnaffleError("A turn is under way. Stop it, or wait for it to end.")

    async def _settled(self, agent: Agent) -> None:
        while agent.id in self._ending:
            await self._ending[agent.id].wait()

    def _release(self, agent: Agent, done: trio.Event) -> None:
        if self._ending.get(agent.id) is done:
            del self._ending[agent.id]
        done.set()

    async def _steps(
        self, agent: Agent, turn: Turn, snapshots: Snapshots, *, redo: bool
    ) -> tuple[list[list[Change]], dict[str, str]]:
        """Return the changes to take back, for each part of a turn, and why the rest is not covered."""
        pairs, left = await self._pairs(agent, turn, snapshots)
        steps = []
        for pair in [(after, before) for before, after in pairs] if redo else reversed(pairs):
            changes, uncovered = await snapshots.compare(*pair)
            steps.append(changes)
            left |= uncovered
        return steps, left

    async def _pairs(
        self, agent: Agent, turn: Turn, snapshots: Snapshots
    ) -> tuple[list[tuple[str, str]], dict[str, str]]:
        """Return the snapshots before and after each part of a turn, and why any are missing."""
        refs = await snapshots.store.refs() if turn.writes and snapshots.exists else []
        pairs, left = [], {}
        for start, failure in turn.writes.items():
            before, after = _refs(agent, start)
            if before in refs and after in refs:
                pairs.append((before, after))
            elif before in refs:
                left[_ALL] = "no snapshot was taken at its end"
            else:
                left[_ALL] = failure or "its snapshots are no longer kept"
        if not turn.writes and not self._readers().issuperset(tools_run(agent.session.events, turn)):
            left[_ALL] = "it ran while undo was off"
        return pairs, left

    def _readers(self) -> set[str]:
        tools = self._own.find(Tools)
        return {each.tool.name for each in tools.list() if each.tool.read_only} if tools else set()

    async def _before_call(self, event: Execute, next: Next[Execute, Outcome]) -> Outcome:
        call = event.call
        if call.agent and call.tool and not call.tool.read_only:
            *_, agent = lineage(call.agent)
            await self._settled(agent)
            if agent.id not in self._writing:
                async with self._order:
                    await self._begin(agent)
            if writing := self._writing.get(agent.id):
                with writing.activity.running(call.card.path if isinstance(call.card, DiffCard) else None):
                    return await next(event)
        return await next(event)

    async def _begin(self, agent: Agent) -> None:
        history = agent.session.history
        if agent.id in self._writing or not (history.in_turn and history.turn_start):
            return
        before, after = _refs(agent, history.turn_start.seq)
        activity = Activity(agent.workspace.resolve())
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._explain_wait)
            failure = await self._take(agent, before)
            nursery.cancel_scope.cancel()
        if history.in_turn:  # A background job can outlast its turn.
            self._writing[agent.id] = None if failure else _Writing(before, after, activity)
            agent.session.append(PluginEvent(WRITES, failure), self._own.name)
            await agent.session.flush()

    async def _explain_wait(self) -> None:
        await trio.sleep(2)
        self._own.emit(Notice("Taking a snapshot of the workspace, for /undo. The first takes longest."))

    def _after_turn(self, event: TurnEnded) -> None:
        agent = event.agent
        if not (writing := self._writing.pop(agent.id, None)):
            return

        async def finish() -> None:
            try:
                with trio.CancelScope(shield=True):  # The program may be about to exit.
                    await self._take(
                        agent, writing.after, Closing(writing.before, writing.activity.changed_by_others)
                    )
            finally:
                self._release(agent, done)
            with contextlib.suppress(SnaffleError, OSError):  # The next turn tries again.
                async with self._of(agent).store.locked():
                    await self._of(agent).tidy(self._config.turns)

        done = self._ending[agent.id] = trio.Event()
        self._own.spawn(finish)

    async def _take(self, agent: Agent, ref: str, closing: Closing | None = None) -> str | None:
        """Take a snapshot, or warn and return why that failed. The turn goes on either way."""
        snapshots = self._of(agent)
        try:
            async with snapshots.store.locked():
                await snapshots.take(ref, self._sandbox.secrets(agent.workspace), closing)
        except (SnaffleError, OSError) as error:
            self._own.emit(Notice(f"/undo will not cover this turn's files: {error}.", "warning"))
            return _shown(str(error))
        return None

    def _of(self, agent: Agent) -> Snapshots:
        if (workspace := agent.workspace) not in self._snapshots:
            limits = int(self._config.max_file_mb * _MB), int(self._config.max_total_mb * _MB)
            self._snapshots[workspace] = Snapshots(self._home, workspace.resolve(), *limits)
        return self._snapshots[workspace]


def apply(ctx: Context, config: Config, host: Host, sandbox: Sandbox, commands: Commands) -> None:
    """Provide `Undo`, and register its commands."""
    if not config.turns:
        return
    ctx.provide(Undo, service := SnapshotUndo(ctx, config, host.home, sandbox))

    async def undo(agent: Agent, argument: str) -> str:
        if argument:
            raise SnaffleError("/undo takes back one turn. Type it alone, and again for earlier ones.")
        return _report(await service.undo(agent))

    async def redo(agent: Agent, argument: str) -> str:
        return await service.redo_file(agent, argument) if argument else _report(await service.redo(agent))

    async def diff(agent: Agent, argument: str) -> str:
        if argument and not (argument.isdecimal() and len(argument) < 10):
            raise SnaffleError("Type /diff alone, or with a turn's number, as in /diff 2.")
        text = await service.diff(agent, int(argument) if argument else None)
        return text if len(text) <= _MAX_DIFF else f"{text[:_MAX_DIFF]}\n[The rest is too long to show.]"

    commands.register(
        "undo", "Put the files and the conversation back to before the last turn.", undo, fallback=True
    )
    commands.register(
        "redo", "Bring back the turn that was undone, or one file of it: /redo [FILE]", redo, fallback=True
    )
    commands.register(
        "diff", "Show what the last turn changed, or another: /diff NUMBER", diff, fallback=True
    )


async def _contents(snapshots: Snapshots, steps: list[list[Change]]) -> dict[str, bytes]:
    wanted = [change.before for step in steps for change in step if change.before]
    return await snapshots.read(wanted) if wanted else {}


async def _restore(agent: Agent, steps: list[list[Change]], contents: dict[str, bytes]) -> dict[str, str]:
    kept: dict[str, str] = {}
    for step in steps:
        kept |= await in_thread(restore, agent.workspace.resolve(), step, contents)
    return kept


def _refs(agent: Agent, start: int) -> tuple[str, str]:
    """The names sort in the order of time, which settles it for snapshots of the same second."""
    name = f"{refs_of(agent.id)}{start:09}"
    return f"{name}-1-before", f"{name}-2-after"


def _report(restored: Restored) -> str:
    head = f"Turn {restored.turn} is {'back' if restored.redone else 'undone. /redo brings it back'}.\n"
    text = head + _listed("Restored", restored.paths) + _listed("Left as it is", restored.left)
    if restored.paths and not restored.redone:
        text += "If you changed one of the restored files while a command ran, /redo FILE brings it back."
    return text.rstrip("\n")


def _listed(title: str, items: Sequence[str]) -> str:
    more = [f"and {len(items) - _SHOWN} more"] if len(items) > _SHOWN else []
    return f"{title}:\n" + "".join(f"  {item}\n" for item in [*items[:_SHOWN], *more]) if items else ""


def _with_reasons(left: dict[str, str]) -> tuple[str, ...]:
    """The ignored paths come last, as they are many and would push the others out of a short list."""
    ordered = sorted(left.items(), key=lambda item: item[1] == "ignored")
    return tuple(f"{_shown(path)} ({why})" for path, why in ordered)


def _shown(path: str) -> str:
    return clean(path.encode(errors="backslashreplace").decode()).replace("\n", "\\n")
