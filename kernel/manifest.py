"""Reads what a plugin needs off the signature of its `apply`."""

import functools
import inspect
import os
import types
import typing
from collections.abc import Callable
from typing import Any, Literal

import msgspec
import trio

from snaffle.kernel.checking import structure_config
from snaffle.kernel.errors import PluginError

Target = Callable[..., object] | types.ModuleType
"""A module with `apply`, or that function."""

Key = Callable[..., Any]
"""A service's type. Not `type[T]`, which type checkers refuse for protocols and abstract classes."""


class Need(msgspec.Struct, frozen=True):
    """A parameter of `apply` that asks for a service."""

    parameter: str
    key: Key
    optional: bool


class Manifest(msgspec.Struct, frozen=True):
    """What a plugin asks for. `manifest_of` reads it without running the plugin."""

    name: str
    needs: tuple[Need, ...]
    contexts: tuple[str, ...]
    """The parameters that get the plugin's context."""
    nurseries: tuple[str, ...]
    """The parameters that get the plugin's nursery."""
    config_type: Any
    """None if the plugin takes no config."""
    runtime: Literal["trio", "asyncio"] = "trio"
    """What its code runs on."""


def key_name(key: object) -> str:
    """Return the name that a service goes by in messages."""
    return getattr(key, "__name__", None) or repr(key)


def entry_point(target: Target) -> Callable[..., object]:
    """Return a plugin's `apply`, or raise `PluginError`."""
    if callable(target):
        return target
    apply: Callable[..., object] | None = getattr(target, "apply", None)
    if isinstance(target, str | os.PathLike):
        raise PluginError(
            f"{target} is a name, which goes in a patch's row. Here, pass a module or a function."
        )
    if not callable(apply):
        where = getattr(target, "__file__", None) or repr(target)
        raise PluginError(f"{where} is not a plugin: it needs a function named apply.")
    return apply


def prepare(target: Target, config: object, name: str | None) -> tuple[Manifest, object]:
    """Check a plugin and its config without running it. Return its manifest and its config, converted."""
    manifest = manifest_of(target)
    return manifest, structure_config(name or manifest.name, manifest.config_type, config)


def manifest_of(target: Target) -> Manifest:
    """Read a plugin's manifest, or raise `PluginError` if its signature is wrong."""
    apply = entry_point(target)
    if not isinstance(apply, types.FunctionType):
        return _read(target)
    # Kept on the function. A table, even a weak one, would keep alive every module that was hot-reloaded,
    # as a manifest's types refer to their module. `functools.wraps` copies attributes, hence the owner.
    owner, manifest = apply.__dict__.get("_manifest", (None, None))
    if owner is not target:
        manifest = _read(target)
        apply.__dict__["_manifest"] = target, manifest
    return manifest  # type: ignore[no-any-return]


def _read(target: Target) -> Manifest:
    apply = entry_point(target)
    name = _name(target, apply)
    if inspect.isgeneratorfunction(apply) or inspect.isasyncgenfunction(apply):
        raise PluginError(f"{name}: apply cannot yield. Clean up with ctx.defer() or ctx.effect().")
    try:
        parameters = _parameters(apply)
    except (NameError, AttributeError) as error:
        raise PluginError(
            f"{name}: cannot read the types of apply's parameters: {error}."
            " Import them at the top of the module, outside `if TYPE_CHECKING`."
        ) from None
    except ValueError as error:
        raise PluginError(f"{name} is not a plugin, as its parameters cannot be read: {error}.") from None

    needs, contexts, nurseries, config_type = [], [], [], None
    for parameter in parameters:
        hint = parameter.annotation
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise PluginError(f'{name}: apply\'s parameter "{parameter}" must be one that takes a keyword.')
        if parameter.name == "config":
            config_type = dict[str, Any] if hint is parameter.empty else hint
        elif _is_context(hint):
            contexts.append(parameter.name)
        elif hint is trio.Nursery:
            nurseries.append(parameter.name)
        elif hint is not parameter.empty:
            needs.append(_need(name, parameter.name, hint))
        elif parameter.default is parameter.empty:
            raise PluginError(
                f'{name}: apply\'s parameter "{parameter.name}" has no type, and its type says what it is'
                " given. Write, for example, ctx: Context or tools: Tools."
            )
    return Manifest(name, tuple(needs), tuple(contexts), tuple(nurseries), config_type, _runtime(target))


def _runtime(target: Target) -> Literal["trio", "asyncio"]:
    """Read `runtime` off the target itself, or else off the module that it was written in."""
    apply = entry_point(target)
    apply = inspect.unwrap(apply.func if isinstance(apply, functools.partial) else apply)
    module = getattr(apply, "__globals__", {})
    declared = getattr(target, "runtime", None) or getattr(apply, "runtime", None) or module.get("runtime")
    return "asyncio" if isinstance(declared, str) and declared == "asyncio" else "trio"


def _is_context(hint: object) -> bool:
    """Know `Context` by its name, as its module is built on this one."""
    return isinstance(hint, type) and (hint.__module__, hint.__name__) == (
        "snaffle.kernel.context",
        "Context",
    )


def may_provide(target: Target, key: Key) -> bool:
    """Guess whether a plugin that has not run would provide `key`. Only error messages rely on it."""
    code = getattr(entry_point(target), "__code__", None)
    return code is not None and {"provide", key_name(key)} <= {*code.co_names, *code.co_freevars}


def _parameters(apply: Callable[..., object]) -> list[inspect.Parameter]:
    """Return the parameters that the kernel must fill, with quoted names resolved at any depth."""
    bound = apply.keywords if isinstance(apply, functools.partial) else {}
    found = [p for p in inspect.signature(apply, eval_str=True).parameters.values() if p.name not in bound]
    nested = {p.name: p.annotation for p in found if not isinstance(p.annotation, type)}
    scope = getattr(inspect.unwrap(apply), "__globals__", {})
    hints = nested and typing.get_type_hints(types.SimpleNamespace(__annotations__=nested), scope, None, True)
    return [p.replace(annotation=hints[p.name]) if p.name in hints else p for p in found]


def _name(target: Target, apply: Callable[..., object]) -> str:
    apply = apply.func if isinstance(apply, functools.partial) else apply
    own = getattr(apply, "__name__", type(apply).__name__)
    is_module_level = getattr(apply, "__qualname__", "") == "apply"
    module = getattr(apply, "__globals__", {}) if is_module_level else {}
    if isinstance(target, types.ModuleType):
        module = vars(target)
    declared = module.get("name")
    return declared if isinstance(declared, str) else str(module.get("__name__", own)).rpartition(".")[2]


def _need(plugin: str, parameter: str, hint: Any) -> Need:
    if typing.get_origin(hint) not in (typing.Union, types.UnionType):
        return Need(parameter, hint, optional=False)
    keys = [key for key in typing.get_args(hint) if key is not types.NoneType]
    if len(keys) != 1:
        raise PluginError(f'{plugin}: "{parameter}" must name one service, as X or X | None, not {hint}.')
    return Need(parameter, keys[0], optional=True)
