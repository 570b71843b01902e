"""Tells a user what went wrong, with the lines of their own code and none of ours."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from importlib.util import decode_source
from types import FrameType

from snaffle.kernel import PluginError, SnaffleError, ungroup

_MACHINERY = {"snaffle", "trio", "outcome", "importlib", "contextlib", "click"}
_MAX_CAUSES = 8
_PRINTED_FIELDS = ("strerror", "filename", "filename2", "msg", "text")
"""What `OSError`, `ImportError` and `SyntaxError` print in place of their arguments."""


_mask: ContextVar[Callable[[str], str]] = ContextVar("mask", default=str)


@contextlib.contextmanager
def masking_errors(mask: Callable[[str], str]) -> Iterator[None]:
    """Have `describe` hide secrets within this block, and in the tasks that are started from it."""
    before = _mask.get()
    _mask.set(mask)
    try:
        yield
    finally:
        _mask.set(before)


def describe(error: BaseException, *, causes: bool = False) -> str:
    """Return an error's message, and the lines of the user's code that it passed through.

    With `causes`, the errors that led to it follow, the nearest first.
    """
    error = ungroup(error)
    if causes:
        return "\n".join([describe(error), *_causes(error)])
    if isinstance(error, BaseExceptionGroup):
        return "\n".join(map(describe, error.exceptions))
    if isinstance(error, SnaffleError):
        message = "\n".join([str(error), *getattr(error, "__notes__", ())])
    else:
        message = "".join(traceback.format_exception_only(error)).strip()
    return _mask.get()("\n".join([message, *places(error)]))


def places(error: BaseException) -> list[str]:
    """Return the file, the number and the text of each line of the user's code that an error passed."""
    frames = list(traceback.walk_tb(error.__traceback__))
    theirs = [
        entry for entry in frames if entry[0].f_globals.get("__name__", "").split(".")[0] not in _MACHINERY
    ]
    # Our own errors are complete without a place, but for those about how a plugin used us.
    shown = [] if isinstance(error, SnaffleError) and not isinstance(error, PluginError) else theirs
    return [
        f"  {place.filename}:{place.lineno}: {_as_it_ran(frame, number) or place.line}"
        for (frame, number), place in zip(shown, traceback.StackSummary.extract(iter(shown)), strict=False)
    ]


def _as_it_ran(frame: FrameType, number: int) -> str:
    """Quote a line from the source that the tree ran, since a plugin's file may have been saved since."""
    source = frame.f_globals.get("__source__")
    if not isinstance(source, bytes) or frame.f_globals.get("__file__") != frame.f_code.co_filename:
        return ""
    return "".join(decode_source(source).split("\n")[number - 1 : number]).strip()


def _causes(error: BaseException) -> Iterator[str]:
    for _ in range(_MAX_CAUSES):
        if (cause := error.__cause__ if error.__suppress_context__ else error.__context__) is None:
            return
        yield f"{'Caused by' if cause is error.__cause__ else 'While handling'} {describe(cause)}"
        error = cause


def mask_error(error: BaseException, mask: Callable[[str], str]) -> BaseException:
    """Mask, in place, all that a traceback would print of an error and its causes, and return it.

    One whose message cannot be changed is left as it is, and a `PluginError` is returned to stand for it.
    """
    done: dict[int, BaseException] = {}

    def masked(value: object) -> object:
        if isinstance(value, str):
            return mask(value)
        if isinstance(value, BaseException):
            return visit(value)
        text = _text(repr, value)
        return value if mask(text) == text else mask(text)

    def visit(error: BaseException) -> BaseException:
        if id(error) in done:
            return done[id(error)]
        done[id(error)] = safe = error
        if isinstance(error, BaseExceptionGroup):
            members = tuple(map(visit, error.exceptions))
            safe = error if members == error.exceptions else error.derive(members)
        else:
            change(error, "args", tuple(map(masked, error.args)))
        for name in _PRINTED_FIELDS:
            if isinstance(value := getattr(error, name, None), str) and mask(value) != value:
                change(error, name, mask(value))
        if mask(message := _text(str, safe)) != message:
            safe = PluginError(f"{type(error).__name__}: {mask(message)}")
        done[id(error)] = safe.with_traceback(error.__traceback__)
        if notes := getattr(error, "__notes__", None):
            change(safe, "__notes__", list(map(masked, notes)))
        for name in ("__cause__", "__context__", "__suppress_context__"):
            value = getattr(error, name)
            change(safe, name, visit(value) if isinstance(value, BaseException) else value)
        return safe

    def change(error: BaseException, name: str, value: object) -> None:
        with contextlib.suppress(AttributeError):  # A frozen class, or a field that is computed.
            setattr(error, name, value)

    return visit(error)


def _text(show: Callable[[object], str], value: object) -> str:
    try:
        return show(value)
    except Exception:  # What cannot be printed gives nothing away.
        return ""
