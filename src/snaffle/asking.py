"""`snaffle.ask`: one question from code that is not async."""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypedDict, Unpack

from typing_extensions import TypeForm

from snaffle import aio
from snaffle.harness import StrPath
from snaffle.kernel import Target, suggest
from snaffle.services.agents import AgentOptions, Input, OnEvent, Reply, T
from snaffle.services.approval import Approver
from snaffle.services.host import Notice


class HarnessOptions(TypedDict, total=False):
    """The keywords of `open_harness`, but for `model` and `workspace`, which an agent takes too."""

    profile: str
    plugins: Iterable[Target]
    patches: Iterable[StrPath]
    base_url: str | None
    sandbox: str | None
    home: StrPath | None
    overrides: Sequence[Mapping[str, Any]]
    on_notice: Callable[[Notice], None]
    approve: Approver | None
    hot_reload: bool
    enable: Collection[str]
    allow_waiting: bool


class AskOptions(HarnessOptions, AgentOptions, total=False):
    """The keywords of `ask` that are those of the harness or of the agent."""


def ask(
    prompt: Input,
    *,
    output: TypeForm[T] = str,  # type: ignore[assignment]
    on_event: OnEvent | None = None,
    key: str | None = None,
    **options: Unpack[AskOptions],
) -> Reply[T]:
    """Open a harness, run one turn, close the harness and return the reply.

        print(snaffle.ask("Name a prime.", output=int).output)

    It blocks, and works inside a running event loop too, as in a notebook. The profile is `minimal` unless
    you name another. Async tools and callbacks run on an asyncio loop of this call's own.
    """
    given: dict[str, Any] = dict(options)
    if "api_key" in given:  # The nearest name is `key`, which is no secret and is logged.
        raise TypeError(
            "ask() takes no API key. Set the provider's variable, or run: snaffle auth set PROVIDER"
        )
    for name in given.keys() - (known := AskOptions.__optional_keys__):
        raise TypeError(
            f'ask() has no option "{name}".{suggest(name, [*known, "output", "on_event", "key"])}'
        )
    for_harness = {name: given.pop(name) for name in HarnessOptions.__optional_keys__ & given.keys()}
    for_harness |= {name: given[name] for name in ("model", "workspace") if given.get(name)}
    for_harness.setdefault("profile", "minimal")

    async def main() -> Reply[T]:
        async with aio.open_harness(**for_harness) as harness, harness.agent(**given) as agent:
            return await agent.run(prompt, output=output, on_event=on_event, key=key)

    loop, ended = asyncio.new_event_loop(), threading.Event()
    task = loop.create_task(main())

    def run() -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(asyncio.wait([task]))
        finally:
            ended.set()

    # The caller's thread may have a loop already, and is the one that Ctrl-C reaches.
    threading.Thread(
        target=contextvars.copy_context().run, args=[run], name="snaffle ask", daemon=True
    ).start()
    try:
        ended.wait()
    except BaseException:
        with contextlib.suppress(RuntimeError):  # The loop has just closed.
            loop.call_soon_threadsafe(task.cancel)
        ended.wait()
        raise
    return task.result()
