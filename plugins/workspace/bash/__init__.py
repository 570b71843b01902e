"""The `bash` tool."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, TypedDict

from snaffle.plugins.workspace.bash.transcript import Transcript
from snaffle.services.cards import TerminalCard
from snaffle.services.sandbox import Runs, Sandbox
from snaffle.services.shell import Command, Shell
from snaffle.services.tools import Call, Match, Tools, tool

_BLOCKED = re.compile(
    "Read-only file system|Device or resource busy|Operation not permitted|Network is unreachable"
    "|name resolution|Could not resolve|EAI_AGAIN|EROFS"
)


class Result(TypedDict):
    output: str
    exit_code: int
    sandboxed: bool


def apply(tools: Tools, shell: Shell, sandbox: Sandbox) -> None:
    @tool(
        timeout=lambda arguments: arguments.get("timeout"),
        background=True,
        render=_render,
        matchers={"command": _match},
        present_call=lambda arguments: TerminalCard(arguments["command"]),
        present_result=lambda arguments, ran: TerminalCard(
            arguments["command"], ran["output"], ran["exit_code"]
        ),
    )
    async def bash(
        call: Call,
        command: str,
        timeout: Annotated[float | None, "In seconds. By default 120."] = None,
        unsandboxed: Annotated[bool, "Ask the user to let it run outside the sandbox."] = False,
    ) -> Result:
        """Run a command in a new shell in the workspace. What it leaves running is killed when it exits."""
        transcript = Transcript(call.progress)
        async with sandbox.confined(call, Runs(unsandboxed)) as confinement:
            wanted = Command(["bash", "-c", "--", command], sandbox.workspace(call), confinement=confinement)
            status = await shell.run(wanted, transcript.feed)
        return Result(output=transcript.text(), exit_code=status, sandboxed=confinement is not None)

    sandbox.watch(bash, lambda call: Runs(call.arguments.get("unsandboxed", False)))
    tools.register(bash)


def _match(call: Call, patterns: Sequence[str]) -> Match:
    from snaffle.plugins.workspace.bash.rules import match

    return match(call.arguments["command"], patterns)


def _render(_: dict[str, Any], ran: Result) -> str:
    if not ran["exit_code"]:
        return ran["output"] or "[No output.]"
    blocked = ran["sandboxed"] and _BLOCKED.search(ran["output"])
    hint = " If the sandbox is the cause, ask to leave it with unsandboxed=true." if blocked else ""
    return f"{ran['output'].rstrip()}\n[Exit status {ran['exit_code']}.{hint}]".lstrip("\n")
