"""Tells from a plugin's bytecode which gates it can come to keep, and which services it can provide.

A gated event waits for a plugin that is starting only if that may turn out to be a policy. A plugin acts
through its parameters alone, so it is enough to look at each use of those. The answer errs on the safe side:
a parameter that is stored, or handed to other code, may be used for anything. A plugin that
knows better sets `apply.keeps_no_gate = True`, for itself and for all that its services could let start.
"""

import dis
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from types import CodeType, ModuleType
from typing import Any

from snaffle.kernel.events import Event, Gate
from snaffle.kernel.manifest import entry_point
from snaffle.kernel.registry import Registry
from snaffle.kernel.state import Node

_ANYTHING = object()
_HARMLESS = {
    *("name", "closed", "defer", "effect", "register", "call", "report", "fail"),
    *("spawn", "submit", "submit_blocking"),
    *("listening", "emit", "parallel", "serial", "collect", "waterfall", "pass_gate"),
}
"""The members of `Context` through which no plugin can keep a gate, provide a service or mount a child."""
_INTROSPECTION = {"locals", "vars", "eval", "exec", "f_locals"}
_VARIABLE_OPCODES = {*dis.haslocal, *dis.hasfree}

Judge = Callable[[str | None, object], object]
"""Says what one use of a parameter leads to: None, a gate, a key or `_ANYTHING`. It is given the attribute
that is read, or None if the parameter is handed on, and the class that follows as the first argument."""


def may_bring_keeper(registry: Registry, node: Node, gate: Gate) -> bool:
    """Say whether a plugin's setup may keep `gate`, or provide what lets another plugin start that may."""
    seen, stack = {node}, [node]
    while stack:
        node = stack.pop()
        outcomes: set[Any] = set(_foresee(registry, node))
        if gate in node.gates or gate in outcomes or _ANYTHING in outcomes:
            return True
        users = {user for key in outcomes for user in registry.watchers.get(node.slot(key), ())} - seen
        seen |= users
        stack += users
    return False


def _foresee(registry: Registry, node: Node) -> Iterator[object]:
    if getattr(entry_point(node.target), "keeps_no_gate", False):
        return
    judges: dict[str, Judge] = dict.fromkeys(node.manifest.contexts, _judge_context)
    for need in node.manifest.needs:
        provision = registry.provisions.get(node.slot(need.key))
        methods = getattr(provision.value, "gate_methods", None) if provision else None
        is_plain = provision and not hasattr(type(provision.value), "for_plugin")
        if not is_plain and (methods is None or methods):
            judges[need.parameter] = functools.partial(_judge_service, methods)
    if not judges:
        return
    apply = entry_point(node.target)
    apply = apply.func if isinstance(apply, functools.partial) else apply
    apply = apply.__func__ if inspect.ismethod(apply) else apply
    if not inspect.isfunction(apply) or not judges.keys() <= {*_named_parameters(apply.__code__)}:
        yield _ANYTHING
        return
    cells = dict(zip(apply.__code__.co_freevars, apply.__closure__ or (), strict=True))
    yield from _scan(apply.__code__, judges, apply.__globals__, cells)


def _named_parameters(code: CodeType) -> tuple[str, ...]:
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def _judge_context(attribute: str | None, argument: object) -> object:
    if attribute == "on" and isinstance(argument, type) and issubclass(argument, Event):
        return argument.gate
    if attribute == "provide" and argument is not None:
        return argument
    return None if attribute in _HARMLESS else _ANYTHING


def _judge_service(gate_methods: Collection[str] | None, attribute: str | None, _: object) -> object:
    if gate_methods is None or attribute is None or attribute.startswith("_"):
        return _ANYTHING
    return _ANYTHING if attribute in (*gate_methods, "owner") else None


def _scan(
    code: CodeType, judges: Mapping[str, Judge], module: Mapping[str, Any], cells: Mapping[str, Any]
) -> Iterator[object]:
    """Judge each use of the parameters, in `code` and in the functions that it defines."""
    if _INTROSPECTION.intersection(code.co_names):
        yield _ANYTHING
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for index, step in enumerate(steps):
        if step.opcode not in _VARIABLE_OPCODES or "LOAD" not in step.opname:
            continue
        # From Python 3.13 one instruction may load two variables.
        *others, last = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        for name in judges.keys() & {*others, last}:
            if name in code.co_cellvars + code.co_freevars and "DEREF" not in step.opname:
                continue  # It goes into the closure of an inner function, which is scanned below.
            if name in others or steps[index + 1].opname not in ("LOAD_ATTR", "LOAD_METHOD"):
                yield judges[name](None, None)
            else:
                yield judges[name](steps[index + 1].argval, _class_loaded(steps[index + 2 :], module, cells))
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            shared = {name: judge for name, judge in judges.items() if name in inner.co_freevars}
            if shared:
                visible = {name: cell for name, cell in cells.items() if name in inner.co_freevars}
                yield from _scan(inner, shared, module, visible)


def _class_loaded(
    steps: list[dis.Instruction], module: Mapping[str, Any], cells: Mapping[str, Any]
) -> type | None:
    """Return the class that these instructions load as a whole argument, like `Saved` or `events.Saved`."""
    first, value = steps[0], None
    if first.opname == "LOAD_GLOBAL":
        value = module.get(first.argval)
    elif first.opname == "LOAD_DEREF" and first.argval in cells:
        try:
            value = cells[first.argval].cell_contents
        except ValueError:  # The variable has no value yet.
            return None
    for step in steps[1:]:
        if step.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
            return value if isinstance(value, type) and step.opname.startswith("LOAD_") else None
        value = vars(value).get(step.argval) if isinstance(value, ModuleType) else None
    return None
