"""Waiting for plugins and at gates, and knowing when there is no point."""

import trio

from snaffle.kernel.errors import NotReady, Unloaded, message_of
from snaffle.kernel.events import Gate
from snaffle.kernel.foresight import may_bring_keeper
from snaffle.kernel.lifecycle import Lifecycle
from snaffle.kernel.manifest import Key, key_name, may_provide
from snaffle.kernel.state import ACTIVE, DRAINING, FAILED, REMOVED, STARTING, Node, Scope, lineage

GATE_TIMEOUT = 60.0
"""Seconds that a gated event waits for plugins to start."""


def moving_elsewhere(life: Lifecycle) -> list[Node]:
    """Return the plugins in transition, but for those that are waiting for the current task."""
    life.advance()
    held = _held_up(life) if life.moving else ()
    return [node for node in life.moving if node not in held]


def _own_scopes(life: Lifecycle) -> set[Scope]:
    return {life.owners[task] for task in lineage() if task in life.owners}


def _held_up(life: Lifecycle) -> set[Node]:
    """Return the plugins whose transitions are waiting for the current task."""
    tasks = lineage()
    scopes = _own_scopes(life) | {scope for scope in life.deadlines if scope.runs(tasks)}
    found = {scope.node for scope in scopes if scope is scope.node.scope and scope.node in life.moving}
    stack = list(found)
    while stack:
        node = stack.pop()
        providers = [used.scope for used in node.scope.uses if used] if node.scope else []
        for support in [node.parent, *providers]:
            if support and support.node.state is DRAINING and support.node not in found:
                found.add(support.node)
                stack.append(support.node)
    return found


async def wait_at_rest(life: Lifecycle, top: Node) -> None:
    """Wait until a plugin and those under it are neither starting nor stopping. Raise if it has failed."""
    pending = [top]
    while pending:
        node = pending.pop()
        while node in life.moving:
            await node.wait()
        pending += node.scope.children if node.scope else ()
    if top.error is not None and top.state is FAILED:
        raise top.error
    await trio.lowlevel.checkpoint()


async def wait_ready(life: Lifecycle, node: Node) -> None:
    """Wait until a plugin is active, or raise why it cannot be."""
    life.advance()
    if held := _held_up(life):
        await _wait_while_holding(life, node, held)
    while not _decided(node):
        if not life.moving:
            raise NotReady(explain(life, node))
        await (node if node in life.moving else life.changed).wait()
        life.advance()
    if node.error is not None:
        raise node.error
    if node.state is not ACTIVE:
        raise Unloaded(f"{node.name} was unloaded before it was ready.")
    await trio.lowlevel.checkpoint()


async def _wait_while_holding(life: Lifecycle, node: Node, held: set[Node]) -> None:
    """Wait from inside a setup or a cleanup. Give up once every transition is held up by such a wait."""
    life.ready_waits[token := object()] = node, held
    life.changed.notify()
    try:
        while not _decided(node):
            waits = life.ready_waits.values()
            if life.moving.keys() <= {
                each for goal, theirs in waits if not _decided(goal) for each in theirs
            }:
                raise NotReady(explain(life, node))
            await life.changed.wait()
            life.advance()
    finally:
        del life.ready_waits[token]


def _decided(node: Node) -> bool:
    return node.state in (ACTIVE, FAILED, REMOVED)


def explain(life: Lifecycle, node: Node) -> str:
    """Say why a plugin waits, following the chain of likely providers to its end or into a cycle."""
    chain, steps, lacks = [node], [], life.registry.missing
    while missing := lacks(node):
        steps.append(f"{node.name} waits for {', '.join(map(key_name, missing))}")
        if not (source := _likely_provider(life, node, missing[0])):
            others = [
                each for each in life.down if each not in chain and lacks(each)[:1] not in ([], missing[:1])
            ]
            also = "; ".join(f"{other.name} for {key_name(lacks(other)[0])}" for other in others[:5])
            hint = f" Also waiting, perhaps in a cycle: {also}." if others else ""
            if any(map(_looks_like_config, missing)):
                hint = ' A parameter is a service, unless it is called "config".'
            return f"{'; '.join(steps)}, which no active plugin provides.{hint}"
        if source in chain:
            cycle = " -> ".join(link.name for link in [*chain[chain.index(source) :], source])
            return f"{'; '.join(steps)}. This is a dependency cycle: {cycle}."
        chain.append(node := source)
    why = (
        "is waiting in its setup, in a cycle."
        if node.error is None
        else f"has failed: {message_of(node.error)}"
    )
    return "; ".join([*steps, f"{node.name} {why}"])


def _looks_like_config(key: Key) -> bool:
    is_builtin = getattr(key, "__module__", "") == "builtins"
    return is_builtin or key_name(key).endswith(("Config", "Settings", "Options"))


def _likely_provider(life: Lifecycle, node: Node, key: Key) -> Node | None:
    slot = node.slot(key)
    if starting := life.registry.provisions.get(slot):
        return starting.scope.node
    candidates = [other for other in life.down if other.slot(key) == slot and may_provide(other.target, key)]
    return next((other for other in candidates if key not in life.registry.missing(other)), None)


async def wait_at_gate(life: Lifecycle, gate: Gate) -> None:
    """Return when every plugin that keeps `gate` is active, and none that may come to is still starting."""
    deadline, token = trio.current_time() + GATE_TIMEOUT, object()
    try:
        while awaited := _awaited_at(life, gate, token):
            if life.holds and (callers := [scope.node for scope in _own_scopes(life) if scope.in_setup()]):
                raise NotReady(
                    f"{callers[0].name} cannot do this in its setup, as policies are still being loaded."
                    " Do it in a task, with ctx.spawn()."
                )
            if trio.current_time() >= deadline:
                raise NotReady(f"Still waiting after {GATE_TIMEOUT:g} s for {awaited}, which may set policy.")
            with trio.move_on_at(deadline):
                await life.changed.wait()
    finally:
        life.gate_waits.pop(token, None)


def _awaited_at(life: Lifecycle, gate: Gate, token: object) -> str | None:
    """Name what keeps a gate shut, if anything does. Raise if waiting cannot open it."""
    moving = moving_elsewhere(life)
    absent = [node for node in (*life.down, *life.moving) if gate in node.gates]
    starting = (node for node in moving if node.state is STARTING)
    arriving = next((node for node in starting if may_bring_keeper(life.registry, node, gate)), None)
    held = any(gates is None or gate in gates or absent for gates in life.holds.values())
    if not (absent or arriving or held):
        return None
    held_up = life.moving.keys() - moving
    if held and (going := [node.name for node in held_up if node.state is not STARTING]):
        raise NotReady(
            f"{min(going)} is being unloaded, and cannot wait for policies that are being changed."
        )
    # A plugin that is stopping may make way for a keeper, but not while it waits at this gate itself.
    if held_up:  # Most waits hold up nothing, and are not worth the others' looking at.
        life.gate_waits[token] = gate, held_up
    blocked = {node for other, nodes in life.gate_waits.values() if other == gate for node in nodes}
    if not (arriving or held or any(node.state is not STARTING and node not in blocked for node in moving)):
        keeper = absent[0]
        why = f"is {keeper.state}" if keeper.error is None else f"has failed ({message_of(keeper.error)})"
        raise NotReady(f"The policy plugin {keeper.name} {why}. Reload it, or remove it.")
    return ", ".join(node.name for node in dict.fromkeys([*absent, arriving]) if node) or "a config change"
