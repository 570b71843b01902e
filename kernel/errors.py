"""
SnaffleError            anything whose message is written for the user
├── ConfigError         a patch, a row or a plugin's config is wrong
├── PluginError         a plugin is malformed, or misuses the kernel
├── NotReady            a plugin waits for what cannot come, or a policy is down
├── Unloaded            the plugin went away before or during the call
└── Stuck               something did not end by its deadline
"""

import contextlib
import functools
from collections.abc import Iterable

USED_ASYNCIO = (
    'It used asyncio, but it runs on trio. Add the line `runtime = "asyncio"` to the plugin\'s module, or'
    " mark the one function with @snaffle.aio.on_host."
)
_ASYNCIO_SIGNS = ("no running event loop", "no current event loop", "unrecognized yield message")


class SnaffleError(Exception):
    """An error whose message is written for the user."""


class ConfigError(SnaffleError):
    """A patch, a row or a plugin's config is wrong."""


class PluginError(SnaffleError):
    """A plugin is malformed, or misuses the kernel."""


class NotReady(SnaffleError):
    """A plugin waits for what cannot come, or a policy is down."""


class Unloaded(SnaffleError):
    """The plugin went away before or during the call."""


class Stuck(SnaffleError):
    """Something did not end by its deadline."""


def suggest(word: object, choices: Iterable[str]) -> str:
    """Return a sentence, with a leading space, that points to the choice that was probably meant."""
    import difflib

    choices = list(choices)
    if close := difflib.get_close_matches(str(word), choices, n=1):
        return f' Did you mean "{close[0]}"?'
    return f" Expected one of: {', '.join(choices)}." if 0 < len(choices) <= 40 else ""


def ungroup(error: BaseException) -> BaseException:
    """Return the one exception that happened, without the groups that nurseries put around it."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def message_of(error: BaseException) -> str:
    """Return `str(error)`, or the name of its class if even that raises."""
    try:
        return str(error)
    except BaseException:
        return type(error).__name__


def used_asyncio(error: BaseException) -> bool:
    """Say whether an exception comes of calling asyncio under trio."""
    return type(error) in (RuntimeError, TypeError) and any(
        sign in message_of(error) for sign in _ASYNCIO_SIGNS
    )


def as_exception(error: BaseException) -> Exception:
    """Return what a plugin raised as an ordinary exception, with advice if there is any. It never raises."""
    if not isinstance(error, Exception):
        wrapped = PluginError(f"The plugin raised {type(error).__name__}({message_of(error)}).")
        wrapped.__cause__ = error
        return wrapped
    with contextlib.suppress(TypeError):  # Its notes may be anything.
        if used_asyncio(error) and USED_ASYNCIO not in getattr(error, "__notes__", ()):
            error.add_note(USED_ASYNCIO)
    return error


def name_of(fn: object) -> str:
    """Return a function's name, for a message."""
    fn = fn.func if isinstance(fn, functools.partial) else fn
    return str(getattr(fn, "__qualname__", type(fn).__name__)).rpartition("<locals>.")[2]
