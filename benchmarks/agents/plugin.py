"""The tools as a Snaffle plugin, for `snaffle run`."""

from benchmarks.agents import FUNCTIONS
from snaffle import Tools, tool


def apply(tools: Tools) -> None:
    for function in FUNCTIONS:
        tools.register(tool(function))
