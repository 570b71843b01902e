"""How a user's own service crosses, in either direction: a protocol of async methods on plain data."""

import inspect
import typing
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

import msgspec

from snaffle.kernel import Context, Handle
from snaffle.process.ends import Outlet, Remote, refusal
from snaffle.process.link import decode, encode
from snaffle.process.names import Name

Arguments = dict[str, msgspec.Raw]
Ask = Callable[[str, object, Any], Awaitable[Any]]

_SHAPE = "A service crosses if its key is a Protocol of async methods on plain data."
_unseen: dict[tuple[str | None, str], type] = {}
"""Keys that stand for protocols which only child processes have imported."""


class _Unseen:
    """The base of those keys. The host passes their calls on as they are."""


def methods_of(key: Any) -> dict[str, tuple[inspect.Signature, dict[str, Any]]]:
    """Return each method's signature and types, or raise an error that names what cannot cross."""
    title = getattr(key, "__name__", repr(key))
    if getattr(key, "__module__", "").partition(".")[0] == "snaffle":
        raise refusal(f"The service {title}")
    if Protocol not in getattr(key, "__bases__", ()):
        raise refusal(f"The service {title}", _SHAPE)
    methods = {}
    for name in sorted({*dir(key), *typing.get_type_hints(key)}):
        if name.startswith("_"):
            continue
        if not inspect.iscoroutinefunction(method := getattr(key, name, None)):
            raise refusal(f"{title}.{name}, which is not an async method,", _SHAPE)
        signature, hints = inspect.signature(method), typing.get_type_hints(method, include_extras=True)
        for parameter in signature.parameters.values():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise refusal(f'"{parameter}" of {title}.{name}', "Name each parameter.")
        for part, hint in hints.items():
            try:
                msgspec.json.schema(hint, schema_hook=_describe)
            except TypeError:
                raise refusal(f'The type of "{part}" in {title}.{name}', _SHAPE) from None
        methods[name] = signature, hints
    return methods


def _describe(kind: type) -> dict[str, Any]:
    if kind is object or hasattr(kind, "model_validate") or hasattr(kind, "__fspath__"):
        return {}
    raise TypeError(kind)


def host_key(ctx: Context, name: Name) -> type:
    """Return the key in the host that a child means by this name."""
    known = [*name.classes()]
    needed = {need.key for plugin in ctx.kernel.plugins() for need in plugin.needs}
    if key := next((key for key in known if key in needed or ctx.find(key)), known[0] if known else None):
        return key
    if name.module.partition(".")[0] == "snaffle":
        raise refusal(f"The service {name.short}")
    place = name.module or name.file, name.qualname
    return _unseen.setdefault(place, type(name.short, (_Unseen,), {}))


def functions_of(
    owner: Context, key: Any, service: Any
) -> dict[str, tuple[Callable[[Any], Awaitable[Any]], Any]]:
    """Return the functions by which the other process calls a service, as `Link.serve` takes them."""

    async def pass_on(call: tuple[str, Arguments]) -> Any:
        return await service(*call)

    if issubclass(key, _Unseen):
        return {"": (pass_on, tuple[str, Arguments])}
    methods = methods_of(key)

    async def serve(call: tuple[str, Arguments]) -> Any:
        signature, hints = methods[name := call[0]]
        values = {
            each: decode(raw, hints.get(each, Any), f'The argument "{each}" of {key.__name__}.{name}')
            for each, raw in call[1].items()
        }
        parameters = [*signature.parameters.values()][1:]
        # An implementation may give other names to the parameters that come first.
        leading = []
        for parameter in parameters:
            if parameter.kind is parameter.KEYWORD_ONLY or parameter.name not in values:
                break
            leading.append(values.pop(parameter.name))
        with owner.call(f"{key.__name__}.{name}"):
            return await getattr(service, name)(*leading, **values)

    return {"": (serve, tuple[str, Arguments])}


def proxy(key: Any, id: str, ask: Ask) -> Any:
    """Return an implementation of `key` whose methods run in the other process."""

    async def pass_on(name: str, arguments: Arguments) -> Any:
        return await ask(id, (name, arguments), msgspec.Raw)

    if issubclass(key, _Unseen):
        return pass_on

    def method(name: str, signature: inspect.Signature, returns: Any) -> Callable[..., Any]:
        async def call(*args: object, **kwargs: object) -> Any:
            _, *given = signature.bind(*args, **kwargs).arguments.items()
            arguments = {each: msgspec.Raw(encode(value)) for each, value in given}
            return decode(await pass_on(name, arguments), returns, f"The result of {key.__name__}.{name}")

        return call

    members = {
        name: method(name, sign, hints.get("return", Any)) for name, (sign, hints) in methods_of(key).items()
    }
    return type(key.__name__, (), members)()


def offer_service(outlet: Outlet, owner: Context, key: Any, service: object) -> Handle:
    """In the child: have the host provide a service of the plugin's."""
    methods_of(key)
    return outlet.offer(owner, "service", key.__name__, Name.of(key), functions_of(owner, key, service))


def mount_service(remote: Remote, ctx: Context, _: None, id: str, name: Name) -> Handle:
    """Provide a service that runs in the child."""

    async def ask(id: str, argument: object, kind: Any) -> Any:
        with ctx.call(id):
            return await remote.ask(id, argument, kind)

    key = host_key(ctx, name)
    return ctx.provide(key, proxy(key, id, ask))
