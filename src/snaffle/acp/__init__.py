"""Serves the Agent Client Protocol, through which an editor uses Snaffle.

`server` answers the editor on asyncio, as the SDK needs. `conversation` is one session, on its harness's
trio thread. `prompts` and `updates` translate what comes in and what goes out.
"""
