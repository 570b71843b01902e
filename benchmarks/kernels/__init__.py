"""What the kernel drivers share. Run one as `python -m benchmarks.kernels.PEER WORKLOAD`.

A driver has one async function a workload, `(count, width, meter)`. It sets up, then does `count`
operations inside `with meter:`. Every listener, setup and cleanup calls `hit`, or is made by `listener`.

- emit: `width` plugins listen to one event.
- waterfall: `width` plugins wrap one async call.
- load: a plugin with a listener and a cleanup comes and goes. An emit at the end must reach nobody.
- task: a plugin comes, its task starts to wait, and the plugin goes. Unloading waits for the task to end.
- swap: a provider is replaced, and its `width` dependents each clean up and start again.
- memory: `count` plugins, as in load, stay. An emit at the end must reach them all.
"""

import asyncio
import contextlib
import gc
import json
import sys
import time
import tracemalloc
from collections.abc import Awaitable, Callable

from benchmarks.workloads import KERNEL

_hits = 0
started: list[Callable[[], object]] = []
"""What the next `work` calls once it runs."""


def hit() -> None:
    global _hits
    _hits += 1


def listener() -> Callable[[object], None]:
    """Return a new function each time, since some buses keep a function only once."""

    def listen(event: object) -> None:
        global _hits
        _hits += 1

    return listen


async def innermost(*event: object) -> None:
    """The call that a waterfall wraps."""
    hit()


async def work(forever: Callable[[], Awaitable[object]]) -> None:
    """Be a plugin's task: say that it has started, and wait until it is cancelled."""
    hit()
    started.pop()()
    try:
        await forever()
    finally:
        hit()


def start_on_asyncio() -> Callable[[], Awaitable[None]]:
    """Start `work` for a kernel that owns no tasks, and return the cleanup that ends it."""
    task = asyncio.create_task(work(asyncio.Future))

    async def stop() -> None:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task

    return stop


class Meter:
    def __enter__(self) -> None:
        gc.collect()
        self._start = _hits, tracemalloc.get_traced_memory()[0], time.process_time(), time.perf_counter()

    def __exit__(self, *error: object) -> None:
        hits, heap, cpu, wall = self._start
        self.cost = {"cpu": time.process_time() - cpu, "wall": time.perf_counter() - wall}
        self.cost["hits"] = _hits - hits
        if tracemalloc.is_tracing():
            gc.collect()
            self.cost["heap"] = tracemalloc.get_traced_memory()[0] - heap


async def measure(*drivers: Callable[[int, int, Meter], Awaitable[None]]) -> None:
    """Warm up, run the workload that the command line names, and print its cost as JSON."""
    name = sys.argv[1]
    workload, meter = KERNEL[name], Meter()
    driver = {driver.__name__: driver for driver in drivers}[name]
    await driver(workload.per // 3, workload.width, meter)
    if name == "memory":
        tracemalloc.start()
    await driver(workload.per, workload.width, meter)
    print(json.dumps(meter.cost))
