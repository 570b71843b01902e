"""The checker finds what a plugin leaves in the interpreter, and passes one that tidies up."""

import atexit
import logging
import os
import signal
import socket
import sqlite3
import sys
import tempfile
import threading

import pytest
import trio

from snaffle import Context
from snaffle.testing import CheckFailed, check_plugin

LEAKS = {
    "logging handler StreamHandler": lambda: logging.getLogger("acme").addHandler(logging.StreamHandler()),
    "os.environ..ACME": lambda: os.environ.update(ACME="1"),
    "sys.path: /acme": lambda: sys.path.append("/acme"),
    "atexit hook int": lambda: atexit.register(int),
    "temporary folder acme": lambda: tempfile.mkdtemp(prefix="acme"),
    "garbage collection closed: unclosed <socket": socket.socket,
    "SQLite connection": lambda: sqlite3.connect(":memory:"),
}


@pytest.mark.parametrize("message", LEAKS)
def test_it_names_the_leak(message):
    def plugin():
        LEAKS[message]()

    with pytest.raises(CheckFailed, match=message):
        check_plugin(plugin, profile=None, sequences=0, grace=0.1)
    assert "ACME" not in os.environ and "/acme" not in sys.path


def test_it_passes_a_plugin_that_tidies_up_and_receives_signals():
    received = []

    async def plugin(ctx: Context):
        await ctx.effect(tempfile.TemporaryDirectory())
        ctx.defer(sqlite3.connect(":memory:").close)
        atexit.register(float)
        ctx.defer(lambda: atexit.unregister(float))
        signals = await ctx.effect(trio.open_signal_receiver(signal.SIGURG))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGURG)
        received.append(await anext(signals))

    check_plugin(plugin, profile=None, sequences=2)
    assert signal.SIGURG in received
