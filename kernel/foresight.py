"""Tells whether a plugin that is still starting may turn out to be a policy.

A gated event must wait for such a plugin, and should not wait for any other. These two have done the same so
far, and only their code tells them apart:

    async def cache(ctx: Context):             async def policy(ctx: Context):
        await warm_up()                            await warm_up()
        ctx.provide(Cache, Cache())                ctx.on(MayRun, deny)

A plugin acts through its parameters, so `_uses` lists what `apply` does with each. It is cleared only if
every use is known to be harmless. Whatever is not understood counts as a policy, and the cost is a wait.
"""

import dis
import functools
import inspect
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from types import CodeType, ModuleType

from snaffle.kernel.events import Event, Gate
from snaffle.kernel.manifest import Key, entry_point
from snaffle.kernel.registry import Registry
from snaffle.kernel.state import Node

_HARMLESS = {
    *("name", "closed", "defer", "effect", "register", "call", "report", "fail"),
    *("spawn", "submit", "submit_blocking"),
    *("listening", "emit", "parallel", "serial", "collect", "waterfall", "pass_gate"),
}
"""The members of `Context` through which no plugin can keep a gate, provide a service or mount a child."""
_INTROSPECTION = {"locals", "vars", "eval", "exec", "f_locals"}
_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")

Use = tuple[str, str | None, type | None]
"""A parameter, the attribute that is read off it, and the class that is the first argument of that.

`ctx.on(Saved, fn)` is `("ctx", "on", Saved)`. Any other use, such as `helper(ctx)`, is `("ctx", None, None)`.
"""


def may_bring_keeper(registry: Registry, node: Node, gate: Gate) -> bool:
    """Say whether a plugin's setup may keep `gate`, or provide what lets another plugin start that may."""
    seen, stack = {node}, [node]
    while stack:
        node = stack.pop()
        if gate in node.gates or (keys := _provides_if_cleared(registry, node, gate)) is None:
            return True
        users = {user for key in keys for user in registry.watchers.get(node.slot(key), ())} - seen
        seen |= users
        stack += users
    return False


def _provides_if_cleared(registry: Registry, node: Node, gate: Gate) -> list[Key] | None:
    """Return the services that a plugin may provide, or None if it may keep the gate."""
    apply, contexts = entry_point(node.target), node.manifest.contexts
    if getattr(apply, "keeps_no_gate", False):
        return []
    risky = _risky_services(registry, node)
    provides: list[Key] = []
    for parameter, attribute, argument in _uses(apply, {*contexts, *risky}):
        if parameter in risky:
            methods = risky[parameter]
            if (
                methods is None
                or not attribute
                or attribute[0] == "_"
                or attribute in (*methods, "owner", "ctx")
            ):
                return None
        elif attribute == "provide" and argument:
            provides.append(argument)
        elif attribute == "on" and argument and issubclass(argument, Event):
            if argument.gate == gate:
                return None
        elif attribute not in _HARMLESS:
            return None
    return provides


def _risky_services(registry: Registry, node: Node) -> dict[str, Collection[str] | None]:
    """Return the parameters whose services can make their caller a policy, with their `gate_methods`."""
    found = {}
    for need in node.manifest.needs:
        provision = registry.provisions.get(node.slot(need.key))
        methods = getattr(provision.value, "gate_methods", None) if provision else None
        knows_callers = not provision or hasattr(type(provision.value), "for_plugin")
        if knows_callers and (methods is None or methods):
            found[need.parameter] = methods
    return found


def _uses(apply: object, parameters: set[str]) -> Iterator[Use]:
    """List each use of these parameters. What is no plain function may do anything with them."""
    apply = apply.func if isinstance(apply, functools.partial) else apply
    apply = apply.__func__ if inspect.ismethod(apply) else apply
    if inspect.isfunction(apply):
        code, outer = apply.__code__, {}
        for name, cell in zip(code.co_freevars, apply.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                outer[name] = cell.cell_contents
        named = parameters.intersection(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
        yield from _uses_in(code, named, apply.__globals__, outer)
        parameters = parameters - named
    yield from ((name, None, None) for name in parameters)


def _uses_in(
    code: CodeType, parameters: set[str], module: Mapping[str, object], outer: Mapping[str, object]
) -> Iterator[Use]:
    """Read the instructions of `code`, and of the functions in it. `outer` has its closure's values."""
    if _INTROSPECTION.intersection(code.co_names):
        yield from ((name, None, None) for name in parameters)
    steps = _instructions(code)
    for index, step in enumerate(steps):
        if "LOAD" not in step.opname or step.opcode not in (*dis.haslocal, *dis.hasfree):
            continue
        # From Python 3.13 one instruction may load two variables.
        *others, last = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        for name in parameters.intersection([*others, last]):
            if name in code.co_cellvars + code.co_freevars and "DEREF" not in step.opname:
                continue  # It goes into the closure of an inner function, which is read below.
            if name in others or steps[index + 1].opname not in _ATTRIBUTE:
                yield name, None, None
            else:
                yield name, steps[index + 1].argval, _class_named(steps[index + 2 :], module, outer)
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and (shared := parameters.intersection(inner.co_freevars)):
            visible = {name: value for name, value in outer.items() if name in inner.co_freevars}
            yield from _uses_in(inner, shared, module, visible)


@functools.lru_cache(maxsize=128)  # Each gated event asks again while a setup lasts.
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


def _class_named(
    steps: list[dis.Instruction], module: Mapping[str, object], outer: Mapping[str, object]
) -> type | None:
    """Return the class that the next argument names, if it is only a name like `Saved` or `events.Saved`."""
    first, *rest = steps
    value = {"LOAD_GLOBAL": module, "LOAD_DEREF": outer}.get(first.opname, {}).get(str(first.argval))
    while rest and rest[0].opname in _ATTRIBUTE and isinstance(value, ModuleType):
        value = vars(value).get(rest.pop(0).argval)
    # In `Box[int]` or `Box(name)`, a later instruction's source starts where the name does.
    in_more = any(_start(step) == _start(first) for step in rest)
    return value if isinstance(value, type) and not in_more and rest[0].opname.startswith("LOAD_") else None


def _start(step: dis.Instruction) -> object:
    return step.positions and (step.positions.lineno, step.positions.col_offset)
