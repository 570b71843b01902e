"""Lets asyncio code use the kernel, which runs on trio in another thread, and the other way round.

Asyncio plugins, `@on_host` and `snaffle.aio` all rest on this. Imports run down this list:

    hosting      runs a plugin whose module says `runtime = "asyncio"`
    loop         the asyncio side
    crossing     carries calls and values from one side to the other
    sides        what a side can do, and the trio side

Only the first two import asyncio, and they are imported when it is first needed.
"""
