"""A plugin whose tool leaves a trace in the current folder."""

import os

import trio

from snaffle import Tools, tool


def note(text):
    with open("effects", "a") as file:
        file.write(f"{text}\n")


@tool
async def act(name: str) -> str:
    """Leave a trace. A name that starts with `held` then waits until there is a file `go`."""
    note(name)
    try:
        while name.startswith("held") and not os.path.exists("go"):
            await trio.sleep(0.05)
    except trio.Cancelled:
        note(f"cancelled {name}")
        raise
    return f"did {name}"


def apply(tools: Tools) -> None:
    tools.register(act)
