"""Waiting for plugins, and knowing when there is no point."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import trio

from snaffle.kernel.errors import NotReady, Unloaded
from snaffle.kernel.events import Gate
from snaffle.kernel.manifest import Key, key_name, may_provide
from snaffle.kernel.work import lineage

if TYPE_CHECKING:
    from snaffle.kernel.context import Context
    from snaffle.kernel.lifecycle import Lifecycle
    from snaffle.kernel.plugin import Plugin

GATE_PATIENCE = 60.0
"""Seconds that a gated event waits for plugins to start."""


def with_dependents(ctx: Context) -> set[Context]:
    """Return `ctx` and every context that has to end before it can."""
    found, stack = {ctx}, [ctx]
    while stack:
        ctx = stack.pop()
        fresh = {*ctx._users, *(child._ctx for child in ctx._children if child._ctx)} - found
        found |= fresh
        stack += fresh
    return found


def inside(life: Lifecycle, contexts: Iterable[Context]) -> set[Context]:
    """Return those of `contexts` that the current task belongs to, or is making a call into."""
    tasks, owners = lineage(), _owners(life)
    return {
        ctx for ctx in contexts if ctx in owners or any(work.task in tasks for work in ctx._work.values())
    }


def _owners(life: Lifecycle) -> set[Context]:
    return {life.tasks[task]._ctx for task in lineage() if task in life.tasks}


def held_up(life: Lifecycle) -> set[Plugin]:
    """Return the plugins whose transitions are waiting for the current task."""
    contexts = _owners(life) | inside(life, life.deadlines)
    found = {ctx._plugin for ctx in contexts if ctx is ctx._plugin._ctx and ctx._plugin in life.moving}
    stack = list(found)
    while stack:
        plugin = stack.pop()
        providers = [used._ctx for used in plugin._ctx._uses if used] if plugin._ctx else []
        for support in [plugin._parent, *providers]:
            if support and support._plugin.state == "draining" and support._plugin not in found:
                found.add(support._plugin)
                stack.append(support._plugin)
    return found


def moving_elsewhere(life: Lifecycle) -> list[Plugin]:
    """Return the plugins in transition, but for those that are waiting for the current task."""
    life.advance()
    held = held_up(life) if life.moving else ()
    return [plugin for plugin in life.moving if plugin not in held]


async def wait_ready(plugin: Plugin) -> None:
    life = plugin._life
    life.advance()
    if held := held_up(life):
        await _wait_while_holding(plugin, held)
    while not _decided(plugin):
        if not life.moving:
            raise NotReady(explain(plugin))
        await (plugin._change() if plugin in life.moving else life.change())
        life.advance()
    if plugin.error:
        raise plugin.error
    if not plugin.active:
        raise Unloaded(f"{plugin.name} was unloaded before it was ready.")
    await trio.lowlevel.checkpoint()


async def _wait_while_holding(plugin: Plugin, held: set[Plugin]) -> None:
    """Wait from inside a setup or a cleanup. Give up once every transition is held up by such a wait."""
    life, token = plugin._life, object()
    life.awaited[token] = plugin, held
    life.notify()
    try:
        while not _decided(plugin):
            blocked = {p for goal, theirs in life.awaited.values() if not _decided(goal) for p in theirs}
            if all(mover in blocked for mover in life.moving):
                raise NotReady(explain(plugin))
            await life.change()
            life.advance()
    finally:
        del life.awaited[token]


def _decided(plugin: Plugin) -> bool:
    return plugin.state in ("active", "failed", "removed")


def explain(plugin: Plugin) -> str:
    """Say why a plugin waits, following the chain of likely providers to its end or into a cycle."""
    chain, steps = [plugin], []
    while missing := plugin.missing():
        steps.append(f"{plugin.name} waits for {', '.join(map(key_name, missing))}")
        if not (source := _likely_provider(plugin, missing[0])):
            others = [other for other in plugin._life.down if other not in chain and other.missing()]
            others = [other for other in others if other.missing()[0] != missing[0]]
            also = "; ".join(f"{other.name} for {key_name(other.missing()[0])}" for other in others[:5])
            hint = f" Also waiting, perhaps in a cycle: {also}." if others else ""
            if any(map(_looks_like_config, missing)):
                hint = ' A parameter is a service, unless it is called "config".'
            return f"{'; '.join(steps)}, which no active plugin provides.{hint}"
        if source in chain:
            cycle = " -> ".join(link.name for link in [*chain[chain.index(source) :], source])
            return f"{'; '.join(steps)}. This is a dependency cycle: {cycle}."
        chain.append(plugin := source)
    why = f"has failed: {plugin.error}" if plugin.error else "is waiting in its setup, in a cycle."
    return "; ".join([*steps, f"{plugin.name} {why}"])


def _looks_like_config(key: Key) -> bool:
    return getattr(key, "__module__", "") == "builtins" or key_name(key).endswith(
        ("Config", "Settings", "Options")
    )


def _likely_provider(plugin: Plugin, key: Key) -> Plugin | None:
    life, slot = plugin._life, plugin._slot(key)
    if starting := life.registry.provisions.get(slot):
        return starting._ctx._plugin
    candidates = [other for other in life.down if other._slot(key) == slot and may_provide(other.target, key)]
    return next((other for other in candidates if key not in other.missing()), None)


async def pass_gate(life: Lifecycle, gate: Gate) -> None:
    """Return when every plugin that keeps `gate` is active, and none that might is still starting."""
    deadline = trio.current_time() + GATE_PATIENCE
    while True:
        moving = moving_elsewhere(life)
        absent = [plugin for plugin in (*life.down, *life.moving) if gate in plugin._gates]
        starting = [plugin for plugin in moving if plugin.state == "starting"]
        held = any(lost is None or gate in lost for lost in life.holds.values())
        if not (absent or starting or held):
            return
        if not (moving or life.holds):
            keeper = absent[0]
            why = f"has failed ({keeper.error})" if keeper.error else f"is {keeper.state}"
            raise NotReady(f"The policy plugin {keeper.name} {why}. Reload it, or remove it.")
        if life.holds and (caller := _in_setup(life)):
            raise NotReady(
                f"{caller.name} cannot do this in its setup, as policies are still being loaded."
                " Do it in a task, with ctx.spawn()."
            )
        if trio.current_time() >= deadline:
            late = ", ".join(plugin.name for plugin in dict.fromkeys(absent + starting)) or "a config change"
            raise NotReady(f"Still waiting after {GATE_PATIENCE:g} s for {late}, which may set policy.")
        with trio.move_on_at(deadline):
            await life.change()


def _in_setup(life: Lifecycle) -> Plugin | None:
    return next((ctx._plugin for ctx in _owners(life) if ctx._setting_up()), None)
