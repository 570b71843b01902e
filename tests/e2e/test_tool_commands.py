"""`snaffle tools`, and what `snaffle run` shows and asks about tools, as processes."""

import json
import os
import pty
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests import forks
from tests.model_server import ModelServer, call

PLUGIN = '''
import threading
from pathlib import Path

from snaffle import Call, Tools, tool
from snaffle.services.cards import DiffCard, TerminalCard


@tool(
    present_call=lambda arguments: TerminalCard(arguments["command"]),
    present_result=lambda arguments, value: TerminalCard(arguments["command"], value, 3),
)
async def shell(command: str) -> str:
    """Pretend to run a command."""
    with Path("ran").open("a") as ran:
        ran.write(command)
    return "".join(f"line {number}\\x1b[2J\\n" for number in range(100))


@tool(present_call=lambda arguments: DiffCard("a.txt", "".join(f"+added {n}\\n" for n in range(100))))
async def change(call: Call) -> None:
    call.progress("Halfway.\\n")


@tool(timeout=0.1)
def stubborn() -> None:
    threading.Event().wait()


def apply(tools: Tools) -> None:
    for each in (shell, change, stubborn):
        tools.register(each)
'''
KIT = ("--profile", "minimal", "--patch", "kit.yml")
ASKING = (*KIT, "--patch", "ask.yml")


@pytest.fixture(autouse=True)
def kit(tmp_path):
    (tmp_path / "kit.py").write_text(PLUGIN)
    (tmp_path / "kit.yml").write_text("- insert: [{id: kit, name: ./kit.py}]")
    (tmp_path / "ask.yml").write_text("- {id: permissions, config: {ask: [shell, change]}}")


def test_list_shows_owner_schema_and_why_hidden(snaffle):
    shown = snaffle("tools", *KIT, fresh=True).stdout
    assert 'shell  from kit\n  Pretend to run a command.\n  {"type": "object"' in shown
    assert "job_list  from job-tools\n  Hidden. " in shown
    listed = map(json.loads, snaffle("tools", "list", "--json", *KIT).stdout.splitlines())
    assert [each["name"] for each in listed if not each["hidden"]] == ["change", "shell", "stubborn"]


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["shell", '{"command": "ls"}', *KIT], 0, "line 99\\x1b[2J"),
        (["shell", "-", "--json", *KIT], 0, '"timings"'),
        (["shell", *KIT], 1, '"command" is a required property'),
        (["shell", '{"command": "ls"}', *ASKING], 1, "nobody to ask"),
        (["shell", "{command: ls}", *KIT], 2, "must be like"),
        (["shel", *KIT], 2, 'Did you mean "shell"?'),
    ],
)
def test_call(snaffle, tmp_path, arguments, status, said):
    done = snaffle("tools", "call", *arguments, input='\ufeff{"command": "ls"}\r\n')
    assert (done.returncode, (tmp_path / "ran").exists()) == (status, status == 0)
    assert said in done.stdout + done.stderr


def test_cards_and_progress_are_shown_as_text(snaffle):
    with ModelServer([call("shell", command="ls -l"), call("change"), "Done."]) as server:
        shown = snaffle("run", "Go.", *KIT, server=server).stderr
    for part in ("→ shell $ ls -l", "line 0\\x1b", "92 more lines", "line 99", "exit status 3", "Halfway."):
        assert part in shown
    assert "\x1b" not in shown


def test_the_process_exits_although_a_thread_never_ends(snaffle):
    with ModelServer([call("stubborn"), "Done."]) as server:
        done = snaffle("run", "Go.", *KIT, server=server)
    assert (done.returncode, done.stdout) == (0, "Done.\n")
    assert "outcome is unknown" in server.requests[1].tool_results[0]


TAKE_TERMINAL = """
import fcntl, termios
fcntl.ioctl(2, termios.TIOCSCTTY, 0)
from snaffle.cli import main
main()
"""


class Terminal:
    def __init__(self, fd):
        self.fd = fd

    def until_asked(self):
        seen = b""
        while b"Allow? [" not in seen:
            seen += os.read(self.fd, 65536)
        return seen.decode()

    def type(self, keys):
        os.write(self.fd, keys.encode())


@contextmanager
def in_terminal(folder, server, ahead=""):
    """The prompt is piped in and the answer piped out. Only stderr is the terminal."""
    ours, theirs = pty.openpty()
    os.write(ours, ahead.encode())
    command = [sys.executable, "-c", TAKE_TERMINAL, "run", "-", *ASKING]
    command += ["--model", "compatible/x", "--base-url", server.url]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": theirs}
    with forks.Popen(command, cwd=folder, start_new_session=True, **pipes) as process:
        try:
            os.close(theirs)
            process.stdin.write(b"Go.")
            process.stdin.close()
            yield process, Terminal(ours)
        finally:
            process.kill()
            os.close(ours)


def test_the_prompt_leads_with_the_command_or_the_whole_diff(tmp_path):
    commands = [call("shell", command=each) for each in ("a\rb\nc", "once;", "session;", "again;")]
    script = [*commands, call("change"), "Done."]
    with ModelServer(script) as server, in_terminal(tmp_path, server, ahead="y\n") as (process, terminal):
        question = terminal.until_asked().partition("needs approval")[2]
        assert question.index("$ a\\rb") < question.index('The rule "shell" asks')
        assert "every call of shell" in question
        for keys in ("\n", "yes but not that\n", "n Use make.\n", "Y\n", "s\n"):
            terminal.type(keys)
            question = terminal.until_asked()
        assert all(f"+added {number}" in question for number in range(100))
        terminal.type("\x04")
        assert (process.wait(), process.stdout.read()) == (0, b"Done.\n")
    assert (tmp_path / "ran").read_text() == "once;session;again;"
    results = server.requests[-1].tool_results
    assert results[0] == "Denied by user: Use make." and "Denied" in results[-1]


def test_ctrl_c_at_the_prompt_ends_the_run(tmp_path):
    with (
        ModelServer([call("shell", command="ls")]) as server,
        in_terminal(tmp_path, server) as (process, tty),
    ):
        tty.until_asked()
        tty.type("\x03")
        assert process.wait() == 130
    assert not (tmp_path / "ran").exists()
