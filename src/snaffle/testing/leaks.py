"""Takes stock of what exists, so that what a plugin left behind shows as a difference."""

import contextlib
import gc
import os
import threading
from collections import Counter
from collections.abc import Callable, Hashable

import psutil
import trio

from snaffle.kernel import Kernel

Stock = Counter[tuple[str, Hashable]]
"""Counts things by what to call them, and by what tells apart two of one name."""


def holds_nursery(task: trio.lowlevel.Task) -> bool:
    """Say whether this is the kernel's task that keeps a plugin's nursery open, from first use to unload."""
    return task.name.endswith(": nursery")


def in_kernel(kernel: Kernel) -> Stock:
    """Count trio's tasks, and all that any plugin or the host has registered."""
    stock: Stock = Counter()
    for plugin in [kernel.root, *kernel.plugins()]:
        stock[f"plugin {plugin.name}", None] += 1
        held = [entry for entry in plugin.holdings() if entry[0] != "running"]
        stock.update((f"{kind} {label} (held by {plugin.name})", None) for kind, label in held)
    tasks = [root] if (root := trio.lowlevel.current_root_task()) else []
    for task in tasks:
        if not holds_nursery(task):
            stock[f"task {task.name}", None] += 1
        tasks += [child for nursery in task.child_nurseries for child in nursery.child_tasks]
    return stock


def in_process() -> Stock:
    """Count threads, child processes and file descriptors."""
    # trio keeps idle worker threads for a while, and names them after their job only while they have one.
    busy = [thread for thread in threading.enumerate() if not thread.name.startswith("Trio thread ")]
    stock: Stock = Counter((f"thread {thread.name}", thread) for thread in busy)
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            stock["child process", child] += 1
    for name in os.listdir("/dev/fd"):
        with contextlib.suppress(OSError):  # The listing's own descriptor, for one.
            stock["file descriptor", (int(name), os.fstat(int(name)).st_ino)] += 1
    return stock


async def left_over(take_stock: Callable[[], Stock], before: Stock, grace: float) -> list[str]:
    """Name what there is more of than `before`, and is still there after `grace` seconds."""
    deadline, pause = trio.current_time() + grace, 0.001
    while (extra := take_stock() - before) and trio.current_time() < deadline:
        await trio.sleep(pause := min(pause * 2, 0.1))
    if extra:
        gc.collect()
        extra = take_stock() - before
    names = sorted(_describe(name, identity) for name, identity in extra)
    for _, identity in extra:
        if isinstance(identity, psutil.Process):  # Or every sequence would add to them.
            with contextlib.suppress(psutil.NoSuchProcess):
                identity.kill()
    return names


def _describe(name: str, identity: Hashable) -> str:
    with contextlib.suppress(OSError, psutil.Error):
        match identity:
            case psutil.Process():
                return f"{name} {' '.join(identity.cmdline()) or f'{identity.name()}, never waited for'}"
            case (int(descriptor), _):
                return f"{name} for {os.readlink(f'/dev/fd/{descriptor}')}"
    return name
