"""Finds the changes to the whole interpreter that outlast a plugin, and takes them back."""

import atexit
import contextlib
import logging
import os
import sqlite3
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from snaffle.kernel.errors import name_of


@contextlib.contextmanager
def watching(temp: Path) -> Iterator[list[str]]:
    """Give a list that names, after the block, what it has left. Its temporary files go in `temp`."""
    left: list[str] = []
    with contextlib.ExitStack() as stack:
        for watch in (_handlers, _environment, _search_path, _exit_hooks, _connections, _collected):
            stack.enter_context(watch(left.append))
        temp.mkdir()
        stack.enter_context(mock.patch.object(tempfile, "tempdir", str(temp)))
        yield left
        left += [f"temporary {'folder' if p.is_dir() else 'file'} {p.name}" for p in temp.iterdir()]


Report = Callable[[str], None]


@contextlib.contextmanager
def _handlers(report: Report) -> Iterator[None]:
    def attached() -> set[tuple[logging.Logger, logging.Handler]]:
        loggers = [logging.root, *logging.root.manager.loggerDict.values()]
        return {(each, h) for each in loggers if isinstance(each, logging.Logger) for h in each.handlers}

    before = attached()
    yield
    for logger, handler in attached() - before:
        if not isinstance(handler, logging.NullHandler):
            report(f"logging handler {type(handler).__name__} on the logger {logger.name}")
            logger.removeHandler(handler)


@contextlib.contextmanager
def _environment(report: Report) -> Iterator[None]:
    before = dict(os.environ)
    yield
    for name in sorted({name for name, _ in before.items() ^ os.environ.items()}):
        report(f"a change to os.environ[{name!r}]")
        os.environ.pop(name, None)
    os.environ.update(before)


@contextlib.contextmanager
def _search_path(report: Report) -> Iterator[None]:
    before = list(sys.path)
    yield
    now, then = Counter(sys.path), Counter(before)
    for entry in (now - then) + (then - now):
        report(f"a change to sys.path: {entry}")
    sys.path[:] = before


@contextlib.contextmanager
def _exit_hooks(report: Report) -> Iterator[None]:
    """Python cannot list these, so the calls are recorded."""
    register, unregister = atexit.register, atexit.unregister
    hooks: list[Any] = []

    def add(hook: Any, /, *args: Any, **kwargs: Any) -> Any:
        hooks.append(hook)
        return register(hook, *args, **kwargs)

    def remove(hook: Any, /) -> None:
        hooks[:] = [each for each in hooks if each != hook]
        unregister(hook)

    with mock.patch.multiple(atexit, register=add, unregister=remove):
        yield
    for hook in hooks:
        report(f"atexit hook {name_of(hook)}")


@contextlib.contextmanager
def _connections(report: Report) -> Iterator[None]:
    """Before Python 3.13, SQLite gives no warning when it is left to garbage collection."""
    connect = sqlite3.connect
    opened: list[tuple[object, sqlite3.Connection]] = []

    def record(database: Any, *args: Any, **kwargs: Any) -> sqlite3.Connection:
        opened.append((database, connect(database, *args, **kwargs)))
        return opened[-1][1]

    with mock.patch.object(sqlite3, "connect", record):
        yield
    while opened:
        database, connection = opened.pop()
        with contextlib.suppress(sqlite3.ProgrammingError):
            connection.interrupt()  # It raises if the connection is closed.
            report(f"SQLite connection to {database}")


@contextlib.contextmanager
def _collected(report: Report) -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ResourceWarning)
        yield
    for warning in caught:
        if issubclass(warning.category, ResourceWarning):
            report(f"what only garbage collection closed: {warning.message}")
        else:
            warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)
