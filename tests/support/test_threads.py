import signal

import pytest
import trio

from snaffle.support.threads import in_bare_thread


def test_ctrl_c_as_a_bare_thread_starts_is_raised_once_the_thread_has_ended(monkeypatch):
    start, results = trio.lowlevel.start_thread_soon, []

    def start_and_interrupt(fn, deliver):
        start(fn, deliver)
        signal.raise_signal(signal.SIGINT)

    async def main():
        results.append(await in_bare_thread(lambda: "synced"))
        await trio.lowlevel.checkpoint()

    monkeypatch.setattr(trio.lowlevel, "start_thread_soon", start_and_interrupt)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    try:
        with pytest.raises(KeyboardInterrupt):
            trio.run(main)
    finally:
        signal.signal(signal.SIGINT, before)
    assert results == ["synced"]
