"""Calls in both directions over one socket. A message is its length, and then MessagePack.

The host trusts nothing that arrives: each message is bounded, and is decoded as the type that is expected.
"""

import contextlib
import functools
import inspect
import itertools
import os
import select
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import attrs
import msgspec
import trio

from snaffle.kernel import ConfigText, PluginError, SnaffleError, Unloaded
from snaffle.process.names import Raised
from snaffle.services.tools.values import to_json

MAX_MESSAGE = 64 * 2**20
"""Bytes."""
MAX_CALLS = 1000
"""Calls that a plugin's process may have under way in the host."""
GRACE = 0.75
"""Seconds that a cancelled call gets to end in. It is less than the pipeline gives a tool."""

_TEXT, _PATH = 1, 2


class Lost(SnaffleError):
    """A plugin's process ended during the call, or was not there for it."""


class _Message(msgspec.Struct, array_like=True):
    kind: Literal["call", "cancel", "value", "error"]
    id: int
    """0 for a call that wants no answer."""
    name: str
    body: msgspec.Raw


@attrs.define
class _Awaited:
    done: trio.Event = attrs.Factory(trio.Event)
    answer: _Message | None = None


def _extend(value: Any) -> Any:
    if isinstance(value, ConfigText):
        return msgspec.msgpack.Ext(_TEXT, encode([str(value), os.fspath(value.folder), value.template]))
    if isinstance(value, Path):
        return msgspec.msgpack.Ext(_PATH, os.fsencode(value))
    return to_json(value)


def _restore(code: int, data: memoryview) -> Any:
    if code == _PATH:
        return Path(os.fsdecode(bytes(data)))
    text, folder, template = msgspec.msgpack.decode(data, type=tuple[str, str, str | None])
    return ConfigText(text, Path(folder), template)


def _build(kind: Any, value: Any) -> Any:
    if hasattr(kind, "model_validate"):
        return kind.model_validate(value)
    if not (isinstance(kind, type) and issubclass(kind, Path)):
        return value  # msgspec checks that it is an instance.
    return Path(value)


encode = msgspec.msgpack.Encoder(enc_hook=_extend).encode


@functools.lru_cache(maxsize=256)
def _decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind, dec_hook=_build, ext_hook=_restore)


def decode(data: Any, kind: Any, what: str = "What came from the other process") -> Any:
    """Return MessagePack as an instance of `kind`, or raise `PluginError`."""
    try:
        return _decoder(kind).decode(data)
    except (ValueError, RecursionError) as error:
        raise PluginError(f"{what} is not what was expected: {error}.") from None


class Link:
    """One end of the socket. The host's end is given `kill`, which it calls with a reason.

    That end never blocks to send, and waits for a call that it cancels. The child's end does the opposite.
    """

    def __init__(self, descriptor: int, kill: Callable[[str], None] | None = None) -> None:
        os.set_blocking(descriptor, False)
        self._descriptor, self._kill = descriptor, kill
        self._functions: dict[str, tuple[Callable[[Any], Any], Any, trio.Nursery | None]] = {}
        self._ids = itertools.count(1)
        self._awaited: dict[int, _Awaited] = {}
        self._serving: dict[int, trio.CancelScope] = {}
        self._incoming, self._outgoing = bytearray(), bytearray()
        self._arrived: deque[_Message] = deque()
        self._writing = False
        self._overdue: int | None = None
        """The `ask_briefly` that was given up on, until its answer comes."""
        self._nursery: trio.Nursery | None = None
        self._lost: str | None = None

    def serve(
        self, name: str, function: Callable[[Any], Any], kind: Any, nursery: trio.Nursery | None = None
    ) -> None:
        """Let the other end call `function` with one `kind`. An async one runs in `nursery`, if given."""
        self._functions[name] = function, kind, nursery

    def withdraw(self, name: str) -> None:
        """Stop serving a function."""
        self._functions.pop(name, None)

    def tell(self, name: str, argument: object) -> None:
        """Call a plain function at the other end, and do not wait."""
        self._send("call", 0, name, argument)

    async def ask(self, name: str, argument: object, kind: Any) -> Any:
        """Call a function at the other end, and return its value as a `kind`, or raise what it raised."""
        await trio.lowlevel.checkpoint_if_cancelled()
        self._awaited[id := next(self._ids)] = awaited = _Awaited()
        try:
            self._send("call", id, name, argument)
            if not self._lost:
                await awaited.done.wait()
        except trio.Cancelled:
            self._send("cancel", id, "", None)
            if self._kill:
                with trio.move_on_after(GRACE, shield=True):
                    await awaited.done.wait()
                if not awaited.done.is_set():
                    self._kill(f"was killed, as its {name} did not stop when it was cancelled")
                    with trio.CancelScope(shield=True):
                        await awaited.done.wait()
            raise
        finally:
            del self._awaited[id]
        return self._value(awaited.answer, kind)

    async def ask_briefly(self, name: str, argument: object, kind: Any, seconds: float) -> Any:
        """Like `ask`, but raise `TimeoutError` after `seconds`, and leave the other end to its work.

        Until a late answer has come, it raises that at once, so a process that hangs is waited for only once.
        """
        if self._overdue or self._lost:
            raise TimeoutError
        self._awaited[id := next(self._ids)] = awaited = _Awaited()
        try:
            self._send("call", id, name, argument)
            with trio.move_on_after(seconds):
                await awaited.done.wait()
        finally:
            del self._awaited[id]
        if not awaited.answer:
            self._overdue = id
            raise TimeoutError
        return self._value(awaited.answer, kind)

    async def run(self) -> None:
        """Serve the other end until it has closed the socket."""
        async with trio.open_nursery() as self._nursery:
            if self._outgoing:
                self._flush_later()
            while self._read():
                self._handle_arrived()
                await trio.lowlevel.wait_readable(self._descriptor)
            self._nursery.cancel_scope.cancel()

    def close(self, reason: str) -> None:
        """Fail each call that is waiting, and each later one, with `Lost`."""
        self._lost, self._nursery = reason, None
        self._functions.clear()
        for awaited in self._awaited.values():
            awaited.done.set()

    def _value(self, answer: _Message | None, kind: Any) -> Any:
        if answer is None:
            raise Lost(self._lost)
        if answer.kind == "error":
            raise decode(answer.body, Raised).rebuild()
        return decode(answer.body, kind)

    def _send(self, kind: Any, id: int, name: str, body: object) -> None:
        try:
            data = encode(_Message(kind, id, name, msgspec.Raw(encode(body))))
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            raise PluginError(f"Only plain data can cross to another process: {error}.") from None
        if len(data) > MAX_MESSAGE:
            raise PluginError(f"At most {MAX_MESSAGE >> 20} MiB can cross to another process at once.")
        if self._lost:
            return
        if self._kill and len(self._outgoing) > 4 * MAX_MESSAGE:
            return self._kill("was killed, as it stopped reading its messages")
        self._outgoing += len(data).to_bytes(4) + data
        self._write()
        while self._outgoing and not self._kill:
            (poll := select.poll()).register(self._descriptor, select.POLLOUT)
            poll.poll()
            self._write()
        if self._outgoing:
            self._flush_later()

    def _write(self) -> None:
        try:
            while self._outgoing:
                del self._outgoing[: os.write(self._descriptor, self._outgoing)]
        except BlockingIOError:
            pass
        except OSError:  # The other end has gone, which the reader finds out too.
            self._outgoing.clear()

    def _flush_later(self) -> None:
        async def flush() -> None:
            while self._outgoing:
                await trio.lowlevel.wait_writable(self._descriptor)
                self._write()
            self._writing = False

        if self._nursery and not self._writing:
            self._writing = True
            with contextlib.suppress(RuntimeError):  # The nursery has closed, as the process has ended.
                self._nursery.start_soon(flush)

    def _read(self) -> bool:
        """Take in what has come, and say whether more can."""
        try:
            if not (chunk := os.read(self._descriptor, 2**16)):
                return False
        except OSError as error:
            return isinstance(error, BlockingIOError)
        incoming = self._incoming
        incoming += chunk
        try:
            while len(incoming) >= 4:
                if (size := int.from_bytes(incoming[:4])) > MAX_MESSAGE:
                    raise PluginError(f"A message is over the limit of {MAX_MESSAGE >> 20} MiB.")
                if len(incoming) < 4 + size:
                    break
                self._arrived.append(decode(incoming[4 : 4 + size], _Message))
                del incoming[: 4 + size]
        except PluginError as error:
            self._refuse(error)
            return False
        return True

    def _refuse(self, error: Exception) -> None:
        self._incoming.clear()
        self._arrived.clear()
        if not self._kill:
            raise error
        self._kill(f"was killed for a bad message ({str(error).removesuffix('.')})")

    def _handle_arrived(self) -> None:
        while self._arrived and not self._lost:
            message = self._arrived.popleft()
            if message.kind == "call":
                self._call(message)
            elif message.kind == "cancel":
                self._serving.get(message.id, trio.CancelScope()).cancel()
            elif awaited := self._awaited.get(message.id):
                awaited.answer = message
                awaited.done.set()
            elif message.id == self._overdue:
                self._overdue = None

    def _call(self, message: _Message) -> None:
        id = message.id
        try:
            if message.name not in self._functions:
                raise Unloaded(f"The {message.name} is no longer there.")
            function, kind, nursery = self._functions[message.name]
            argument = decode(message.body, kind)
            if not inspect.iscoroutinefunction(function):
                value = function(argument)
                return self._send("value", id, "", value) if id else None
            if id in self._serving or (self._kill and len(self._serving) >= MAX_CALLS):
                raise PluginError(f"A plugin's process can make at most {MAX_CALLS} calls at once.")
            scope = trio.CancelScope()
            if nursery := nursery or self._nursery:
                nursery.start_soon(self._answer, id, scope, function, argument)
                self._serving[id] = scope
        except Exception as error:
            if id:
                self._send("error", id, "", Raised.of(error))
            elif self._kill:
                self._refuse(error)

    async def _answer(
        self, id: int, scope: trio.CancelScope, function: Callable[[Any], Any], argument: object
    ) -> None:
        failure: BaseException = Unloaded("The call was cancelled.")
        answered = False
        try:
            with scope:
                self._send("value", id, "", await function(argument))
                answered = True
        except (Exception, SystemExit) as error:
            failure = error
        finally:
            del self._serving[id]
            if not answered:
                self._send("error", id, "", Raised.of(failure))
