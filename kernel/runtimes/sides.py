"""A side is one thread with its event loop. Other threads reach it through its mailbox."""

import abc
import collections
import contextlib
import contextvars
import math
import queue
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Protocol, TypeVar

import msgspec
import outcome
import trio

from snaffle.kernel.errors import Unloaded
from snaffle.kernel.state import thread_waiter

T = TypeVar("T")
Job = Callable[[], object]


class Flag(Protocol):
    """An event of trio's or of asyncio's."""

    def set(self) -> None: ...
    def is_set(self) -> bool: ...
    def wait(self) -> Awaitable[object]: ...


class Side(abc.ABC):
    """A thread that runs trio or asyncio. Its abstract methods, but for `wake`, are called in that thread."""

    def __init__(self) -> None:
        self.thread: int | None = None
        self.courier: Courier | None = None
        self._mail: collections.deque[Job] = collections.deque()
        self._mail_due = False
        self._calls: queue.SimpleQueue[Job] = queue.SimpleQueue()

    @abc.abstractmethod
    def wake(self, job: Job) -> None:
        """From any thread, have `job` called in this one. Raises `Unloaded` if it has ended."""

    @abc.abstractmethod
    def flag(self) -> Flag:
        """Make an event that this side's tasks can wait for."""

    @abc.abstractmethod
    def spawn(
        self,
        fn: Callable[[], Awaitable[T]],
        context: contextvars.Context,
        on_end: Callable[[outcome.Outcome[T]], object],
    ) -> Job:
        """Start a task, and return what cancels it. If it is cancelled, its outcome is an `Exception`."""

    @abc.abstractmethod
    async def see_through(self, ended: Flag, cancel: Job) -> None:
        """Wait for `ended`. If the caller is cancelled, call `cancel` and still wait."""

    def variables(self) -> contextvars.Context:
        """Return the context variables that a call from this side takes along."""
        return contextvars.copy_context()

    def is_current(self) -> bool:
        """Say whether the caller is in this side's thread."""
        return self.thread == threading.get_ident()

    def has_ended(self) -> bool:
        """Say whether it is known, without waking this side, that it takes no more jobs."""
        return False

    def post(self, job: Job) -> None:
        """Have `job`, which must not raise, called in this thread, in order. A burst costs one wake-up."""
        self._mail.append(job)
        if self.courier and self.courier.thread == threading.get_ident() and not self.has_ended():
            self.courier.wanted = True
        else:
            self.send_mail()

    def send_mail(self) -> None:
        """Wake this side for the jobs that wait, unless a wake-up is on its way."""
        if self._mail and not self._mail_due:
            self._mail_due = True
            try:
                self.wake(self._deliver)
            except Unloaded:
                self._mail_due = False
                self._mail.clear()
                raise

    def leave(self, job: Job) -> None:
        """Like `notify`, but wake nobody. The job goes with the next post."""
        self._mail.append(job)

    def notify(self, job: Job) -> None:
        """Like `post`, for news that nobody misses if this side has ended."""
        with contextlib.suppress(Unloaded):
            self.post(job)

    def call(self, fn: Callable[[], T], peer: "Side") -> T:
        """Call a plain function in this thread, and block until it returns.

        If the caller is in `peer`'s thread it serves that side's calls meanwhile, so the two never deadlock.
        """
        inbox = peer._calls if peer.is_current() else queue.SimpleQueue()
        results: list[outcome.Outcome[T]] = []

        def job() -> None:
            results.append(outcome.capture(fn))
            inbox.put(lambda: None)

        self._calls.put(job)
        self.leave(self._serve)
        self.send_mail()
        while not results:
            try:
                inbox.get(timeout=1)()
            except queue.Empty:
                self.wake(self._serve)  # It raises if this side has ended meanwhile.
        return results.pop().unwrap()

    def _deliver(self) -> None:
        self._mail_due = False
        for _ in range(len(self._mail)):
            self._mail.popleft()()

    def _serve(self) -> None:
        while not self._calls.empty():
            self._calls.get()()


class TrioSide(Side):
    """The thread that runs the kernel."""

    def __init__(self) -> None:
        super().__init__()
        self.thread = threading.get_ident()
        self._token = trio.lowlevel.current_trio_token()

    def wake(self, job: Job) -> None:
        try:
            self._token.run_sync_soon(job)
        except trio.RunFinishedError:
            raise _closed() from None

    def flag(self) -> Flag:
        return trio.Event()

    def spawn(
        self,
        fn: Callable[[], Awaitable[T]],
        context: contextvars.Context,
        on_end: Callable[[outcome.Outcome[T]], object],
    ) -> Job:
        scope = trio.CancelScope()

        async def run() -> None:
            result: outcome.Outcome[T] = outcome.Error(_closed())
            try:
                with scope:
                    result = outcome.Value(await fn())
            except trio.Cancelled:  # The whole run is ending.
                raise
            except BaseException as error:
                result = outcome.Error(error)
            finally:
                on_end(result)

        try:
            trio.lowlevel.spawn_system_task(run, name="call from asyncio", context=context)
        except RuntimeError:  # The run has ended.
            on_end(outcome.Error(_closed()))
        return scope.cancel

    async def see_through(self, ended: Flag, cancel: Job) -> None:
        try:
            await ended.wait()
        except BaseException:
            cancel()
            with trio.CancelScope(shield=True):
                await ended.wait()
            raise

    def variables(self) -> contextvars.Context:
        context = contextvars.copy_context()
        context.run(thread_waiter.set, trio.lowlevel.current_task())
        return context


class Courier(trio.abc.Instrument):
    """Holds back what trio's thread posts to a side, until trio is about to sleep.

    Two threads that run at once fight over the interpreter's lock, which costs more than most jobs do.
    """

    PATIENCE = 0.002
    """Seconds after which the jobs go although trio is still busy."""

    def __init__(self, to: Side) -> None:
        self._to = to
        self._due = math.inf
        self.thread = threading.get_ident()
        self.wanted = False
        """Something has been posted."""

    def before_run(self) -> None:
        self._to.courier = self

    def before_io_wait(self, timeout: float) -> None:
        if not self.wanted:
            return
        if timeout or (now := time.monotonic()) >= self._due:
            self._send()
        else:
            self._due = min(self._due, now + self.PATIENCE)

    def after_run(self) -> None:
        self._to.courier = None
        self._send()

    def _send(self) -> None:
        self._due, self.wanted = math.inf, False
        with contextlib.suppress(Unloaded):
            self._to.send_mail()


def _closed() -> Unloaded:
    return Unloaded("The kernel has been closed.")


class Runtimes(msgspec.Struct):
    """What the kernels of one `trio.run` share: the way to their asyncio loop, once there is one."""

    to_loop: Any = None
    """A `Crossing`, which `loop.to_loop` makes."""
    stop_loop: Callable[[], Awaitable[None]] | None = None
    """None if the loop is the host's."""
    users: int = 0

    @staticmethod
    def current() -> "Runtimes":
        """Return those of this trio run."""
        if not (runtimes := _runtimes.get()):
            _runtimes.set(runtimes := Runtimes())
        return runtimes


_runtimes = trio.lowlevel.RunVar[Runtimes | None]("runtimes", default=None)


@contextlib.asynccontextmanager
async def using_runtimes() -> AsyncIterator[None]:
    """Keep any loop that Snaffle starts running for this block. The last block to end stops it."""
    runtimes = Runtimes.current()
    runtimes.users += 1
    try:
        yield
    finally:
        runtimes.users -= 1
        if not runtimes.users and (stop := runtimes.stop_loop):
            runtimes.to_loop = runtimes.stop_loop = None
            await stop()
