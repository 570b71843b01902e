"""The asyncio side: the host's loop if there is one, and otherwise one that starts when first needed."""

import asyncio
import contextlib
import contextvars
import functools
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import outcome
import trio

from snaffle.kernel.errors import SnaffleError, Unloaded
from snaffle.kernel.runtimes.crossing import Crossing, adopter
from snaffle.kernel.runtimes.sides import Flag, Job, Runtimes, Side, TrioSide
from snaffle.kernel.tasks import run_in_thread

T = TypeVar("T")


class LoopSide(Side):
    """A thread that runs an asyncio loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop, thread: int | None) -> None:
        super().__init__()
        self.loop, self.thread = loop, thread
        self._no_variables = contextvars.Context()
        self._tasks: set[asyncio.Task[Any]] = set()  # asyncio itself holds its tasks only weakly.

    def wake(self, job: Job) -> None:
        try:
            self.loop.call_soon_threadsafe(job, context=self._no_variables)
        except RuntimeError:
            raise Unloaded("The asyncio loop has been closed.") from None

    def has_ended(self) -> bool:
        return self.loop.is_closed()

    def flag(self) -> Flag:
        return asyncio.Event()

    def spawn(
        self,
        fn: Callable[[], Awaitable[T]],
        context: contextvars.Context,
        on_end: Callable[[outcome.Outcome[T]], object],
    ) -> Job:
        def ended(task: asyncio.Task[outcome.Outcome[T]]) -> None:
            self._tasks.discard(task)
            if task.cancelled() or isinstance(getattr(task.result(), "error", None), asyncio.CancelledError):
                on_end(outcome.Error(SnaffleError("Its asyncio task was cancelled.")))
            else:
                on_end(task.result())

        # Captured, because a `SystemExit` that left the task would end the whole loop.
        self._tasks.add(task := self.loop.create_task(outcome.acapture(fn), context=context))
        task.add_done_callback(ended)
        return task.cancel

    async def see_through(self, ended: Flag, cancel: Job) -> None:
        try:
            await ended.wait()
        except asyncio.CancelledError:
            cancel()
            while not ended.is_set():
                with contextlib.suppress(asyncio.CancelledError):
                    await ended.wait()
            raise


def to_loop() -> Crossing:
    """From trio, inside `using_runtimes`, return the way to the asyncio loop. Start one if there is none."""
    runtimes = Runtimes.current()
    if runtimes.to_loop is None:
        stopping = threading.Event()
        loop = asyncio.new_event_loop()
        runner = asyncio.Runner(loop_factory=lambda: loop)

        def serve() -> None:
            with runner:
                while not stopping.is_set():
                    with contextlib.suppress(SystemExit, KeyboardInterrupt):  # From a plugin's own task.
                        loop.run_forever()

        async def stop() -> None:
            loop.call_soon_threadsafe(stopping.set)
            loop.call_soon_threadsafe(loop.stop)
            with trio.CancelScope(shield=True):  # A task that has been named as stuck is not waited for.
                await run_in_thread(functools.partial(thread.join, 1))

        (thread := threading.Thread(target=serve, name="snaffle asyncio", daemon=True)).start()
        runtimes.to_loop, runtimes.stop_loop = Crossing(LoopSide(loop, thread.ident), TrioSide()), stop
    return runtimes.to_loop  # type: ignore[no-any-return]


class TaskTracker:
    """A loop's task factory while asyncio plugins run on it. It notes each task in the current `adopter`."""

    def __init__(self, inner: Any) -> None:
        self._inner, self._users = inner, 0

    def __call__(self, loop: asyncio.AbstractEventLoop, coro: Any, **options: Any) -> asyncio.Future[Any]:
        inner = self._inner
        task = inner(loop, coro, **options) if inner else asyncio.Task(coro, loop=loop, **options)
        if (tasks := adopter.get()) is not None:
            tasks[task] = None
            task.add_done_callback(tasks.pop)
        return task

    @classmethod
    def install(cls) -> Job:
        """Track the tasks of the running loop, until the function that this returns is called."""
        loop = asyncio.get_running_loop()
        tracker = factory if isinstance(factory := loop.get_task_factory(), cls) else cls(factory)
        tracker._users += 1
        loop.set_task_factory(tracker)

        def remove() -> None:
            tracker._users -= 1
            if not tracker._users and loop.get_task_factory() is tracker:
                loop.set_task_factory(tracker._inner)

        return remove


async def cancel_all(tasks: dict[Any, None]) -> None:
    """Cancel these tasks, and any that they start, and wait until all have ended."""
    while batch := list(tasks):
        for task in batch:
            # A parent goes first and gets a turn. If it cancels its child, a second cancellation from here
            # would interrupt the child's cleanup.
            await asyncio.sleep(0)
            if not task.cancelling():
                task.cancel()
        await asyncio.wait(batch)
