"""Tells a user what went wrong, with the lines of their own code and none of ours."""

import traceback

from snaffle.kernel import PluginError, SnaffleError, ungroup

_MACHINERY = {"snaffle", "trio", "outcome", "importlib", "contextlib", "click"}


def describe(error: BaseException) -> str:
    error = ungroup(error)
    if isinstance(error, BaseExceptionGroup):
        return "\n".join(map(describe, error.exceptions))
    if isinstance(error, SnaffleError):
        message = "\n".join([str(error), *getattr(error, "__notes__", ())])
    else:
        message = "".join(traceback.format_exception_only(error)).strip()
    frames = list(traceback.walk_tb(error.__traceback__))
    theirs = [
        entry for entry in frames if entry[0].f_globals.get("__name__", "").split(".")[0] not in _MACHINERY
    ]
    # Our own errors are complete without a place, but for those about how a plugin used us.
    shown = [] if isinstance(error, SnaffleError) and not isinstance(error, PluginError) else theirs
    places = [
        f"  {place.filename}:{place.lineno}: {place.line}"
        for place in traceback.StackSummary.extract(iter(shown))
    ]
    return "\n".join([message, *places])
