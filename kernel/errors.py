"""
SnaffleError            anything whose message is written for the user
├── ConfigError         a patch, a row or a plugin's config is wrong
├── PluginError         a plugin is malformed, or misuses the kernel
├── NotReady            a plugin waits for what cannot come, or a policy is down
├── Unloaded            the plugin went away before or during the call
└── Stuck               something did not end by its deadline
"""

from collections.abc import Iterable

USED_ASYNCIO = (
    "It used asyncio, but plugins run on trio. Use trio or anyio, or asyncio.run() in a thread, such as a"
    " tool's plain def. In an asyncio program, use snaffle.aio and mark the function with @on_host."
)
_ASYNCIO_SIGNS = ("no running event loop", "no current event loop", "unrecognized yield message")


class SnaffleError(Exception):
    pass


class ConfigError(SnaffleError):
    pass


class PluginError(SnaffleError):
    pass


class NotReady(SnaffleError):
    pass


class Unloaded(SnaffleError):
    pass


class Stuck(SnaffleError):
    pass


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


def used_asyncio(error: BaseException) -> bool:
    return type(error) in (RuntimeError, TypeError) and any(
        sign in str(error.args) for sign in _ASYNCIO_SIGNS
    )
