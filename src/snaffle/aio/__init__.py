"""Snaffle for asyncio programs. The kernel runs on trio, in a thread of its own.

The objects here are proxies of the trio ones, and take their types from them. So each method is written once,
and this package holds only those that differ.
"""

from snaffle.aio.agent import Agent, TurnStream
from snaffle.aio.bridge import on_host
from snaffle.aio.harness import Harness, OpeningAgent, open_harness
from snaffle.aio.kernel import Kernel, open_kernel
from snaffle.kernel import Plugin

__all__ = [
    "Agent",
    "Harness",
    "Kernel",
    "OpeningAgent",
    "Plugin",
    "TurnStream",
    "on_host",
    "open_harness",
    "open_kernel",
]
