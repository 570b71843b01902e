"""`snaffle doctor`: checks the set-up and, with --model, that the model does what an agent needs."""

import secrets
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import click
import trio

from snaffle.cli.options import Options, common_options
from snaffle.cli.runner import DONE, FAILED, run_command
from snaffle.cli.terminal import keep_stdout, one_line, show
from snaffle.harness import Harness
from snaffle.kernel import SnaffleError
from snaffle.services.agents import Agent, Reply
from snaffle.services.control import clean
from snaffle.services.credentials import Credentials
from snaffle.services.host import Host
from snaffle.services.llm import Llm, TextDelta
from snaffle.services.shell import Command, NotInstalled, Shell
from snaffle.support.tracebacks import describe

T = TypeVar("T")
Check = Callable[[], Awaitable[str]]
"""Returns what it found, or raises what is wrong."""


class _Wrong(SnaffleError):
    """Says what a check found wrong, and what to do about it."""


class _Skipped(Exception):
    """Says why a check does not apply."""


@click.command("doctor")
@common_options
def command(options: Options) -> None:
    """Check the plugins, the sandbox, ripgrep and the keys.

    With --model, also send that model a few short requests: streaming, a call, a follow-up and a typed
    answer. Without it, no model is asked anything.
    """

    async def body() -> int:
        async with AsyncExitStack() as stack:
            try:
                harness = await stack.enter_async_context(options.open())
            except Exception as error:
                _print("FAILED", "plugins", describe(error))
                return FAILED
            passed = [await _run(harness, name, partial(check, harness)) for name, check in _SET_UP.items()]
            if options.model and passed[-1]:
                passed += await _try_model(harness)
            return DONE if all(passed) else FAILED

    keep_stdout()
    run_command(body)


async def _run(harness: Harness, name: str, check: Check) -> bool:
    try:
        verdict, text = "ok", await check()
    except _Skipped as why:
        verdict, text = "skipped", str(why)
    except Exception as error:
        verdict, text = "FAILED", describe(error)
    _print(verdict, name, harness.mask(text))
    return verdict != "FAILED"


def _print(verdict: str, name: str, text: str) -> None:
    colour = {"ok": "green", "FAILED": "red"}.get(verdict)
    show(click.style(f"{verdict:8}", fg=colour) + f"{name:14}" + clean(text).replace("\n", "\n" + " " * 22))


async def _plugins(harness: Harness) -> str:
    return f"{len(harness.tree.plugins)} are active."


def _shell(harness: Harness) -> Shell:
    if (shell := harness.kernel.find(Shell)) is None:
        raise _Skipped("This profile runs no commands.")
    return shell


async def _sandbox(harness: Harness) -> str:
    shell = _shell(harness)
    if any(row.id == "sandbox" and row.config.get("mode") == "full" for row in harness.tree.rows):
        raise _Skipped("The mode is full, so commands are not confined.")
    if why := await shell.cannot_confine():
        raise _Wrong(f"Each command will need your approval, as {why}.")
    return "Commands can be confined."


async def _ripgrep(harness: Harness) -> str:
    output, workspace = bytearray(), harness.kernel.get(Host).workspace
    try:
        status = await _shell(harness).run(Command(["rg", "--version"], workspace), output.extend)
    except NotInstalled as error:
        raise _Wrong(f"{error} The grep and glob tools need it: install the package ripgrep.") from None
    said = output.decode(errors="replace").partition("\n")[0]
    if status:
        raise _Wrong(f"rg ended with status {status}. Install the package ripgrep again. {said}")
    return said


async def _keys(harness: Harness) -> str:
    credentials, providers = harness.kernel.get(Credentials), harness.kernel.get(Llm).providers()
    keyed = [each for each in providers if each.key_variable and credentials.get(each.key_variable)]
    if not keyed:
        raise _Skipped("None is set. A hosted model needs one: snaffle auth set PROVIDER")
    for each in keyed:
        if each.url and (advice := credentials.withheld(each.key_variable or "", each.url)):
            raise _Wrong(f"The key for {each.name} is for another server: {advice}")
    return f"Set for {', '.join(each.name for each in keyed)}. Only --model shows that one is valid."


async def _model(harness: Harness) -> str:
    return harness.kernel.get(Llm).resolve()


_SET_UP = {"plugins": _plugins, "sandbox": _sandbox, "ripgrep": _ripgrep, "keys": _keys, "model": _model}


async def _try_model(harness: Harness) -> list[bool]:
    """Run the live checks. Their sessions are deleted, so that --continue never picks one."""
    trial = _Trial(harness)
    try:
        if not await _run(harness, "streaming", trial.streaming) and not trial.answered:
            return [False]
        checks = {"call": trial.call, "follow-up": trial.follow_up, "typed answer": trial.typed_answer}
        return [trial.streamed, *[await _run(harness, name, check) for name, check in checks.items()]]
    finally:
        with trio.CancelScope(shield=True):
            for agent in trial.agents:
                await agent.aclose()
                await harness.sessions.delete(agent.id)


@dataclass
class Person:
    """Someone's name and age."""

    name: str
    age: int


class _Trial:
    """The live checks, with none of the user's tools. Each can pass only if the model has done its part."""

    def __init__(self, harness: Harness) -> None:
        self._harness = harness
        self._code = str(1000 + secrets.randbelow(9000))
        self._asked: list[str] = []
        self._after_call: Reply | Exception = Reply("")
        self.agents: list[Agent] = []
        self.answered = self.streamed = False

    async def streaming(self) -> str:
        events: list[object] = []
        reply = await (await self._agent()).run("Count from one to ten, in words.", on_event=events.append)
        self.answered = True
        _completed(reply)
        if (pieces := sum(isinstance(event, TextDelta) for event in events)) < 2:
            raise _Wrong("The reply came in one piece. The server, or a proxy before it, does not stream.")
        self.streamed = True
        return f"The reply came in {pieces} pieces."

    async def call(self) -> str:
        async def door_code(room: str) -> str:
            """Look up the door code of a room."""
            self._asked.append(room)
            return self._code

        agent = await self._agent(door_code)
        try:
            self._after_call = await agent.run("Use the door_code tool to get the code of the room Kestrel.")
        except Exception as error:
            if not self._asked:
                raise
            self._after_call = error
        if not self._asked:
            raise _Wrong(f"The model made no valid call, so it may not support tools. {self._words()}")
        if not any("kestrel" in room.lower() for room in self._asked):
            raise _Wrong(f'The model asked for the room "{self._quoted(self._asked[0])}" and not Kestrel.')
        return "The model called a tool with the right argument."

    async def follow_up(self) -> str:
        if not self._asked:
            raise _Skipped("It needs a call.")
        if isinstance(self._after_call, Exception):
            raise self._after_call
        if self._code not in _completed(self._after_call).text.replace(",", ""):
            raise _Wrong(f"The answer lacks the tool's result, {self._code}. {self._words()}")
        return "The model answered from the tool's result."

    async def typed_answer(self) -> str:
        reply = await (await self._agent()).run("Ada is 36 years old. Give her name and age.", output=Person)
        if _completed(reply).output != Person("Ada", 36):
            raise _Wrong(f"The answer fits the type, but is wrong: {self._quoted(str(reply.output))}")
        return "The answer fits the type that was asked for."

    async def _agent(self, *tools: Callable[..., object]) -> Agent:
        self.agents.append(
            agent := await self._harness.agent(instructions="Be brief.", tools=tools, max_steps=4)
        )
        return agent

    def _words(self) -> str:
        reply = self._after_call
        return f"It said: {self._quoted(reply.text or reply.detail)}" if isinstance(reply, Reply) else ""

    def _quoted(self, text: str) -> str:
        return one_line(self._harness.mask(text))


def _completed(reply: Reply[T]) -> Reply[T]:
    if reply.reason != "completed":
        raise _Wrong(reply.detail or f"The turn ended with the reason {reply.reason}.")
    return reply
