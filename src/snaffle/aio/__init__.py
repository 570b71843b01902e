"""Snaffle for asyncio programs. The kernel runs on trio, in a thread of its own."""

from snaffle.aio.bridge import on_host
from snaffle.aio.harness import Agent, Harness, open_harness
from snaffle.aio.kernel import Kernel, Plugin, open_kernel

__all__ = ["Agent", "Harness", "Kernel", "Plugin", "on_host", "open_harness", "open_kernel"]
