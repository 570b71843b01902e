"""A type checker knows the type of a run's answer."""

import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
from dataclasses import dataclass
from typing import Any, Literal, assert_type

from snaffle import Agent, Harness, Reply, output_of


@dataclass
class Ticket:
    title: str


async def main(harness: Harness) -> None:
    assert_type(await harness.agent(instructions="Hi.", tools=[len, "read"]), Agent)
    async with harness.agent(metadata={"tenant": "acme"}) as agent:
        assert_type((await agent.run("Go.")).output, str)
        assert_type((await agent.run("Go.", output=Ticket)).output, Ticket)
        assert_type((await agent.run("Go.", output=list[Ticket])).output, list[Ticket])
        assert_type((await agent.run("Go.", output=Ticket | int)).output, Ticket | int)
        assert_type((await agent.run("Go.", output=Literal["a", "b"])).output, Literal["a", "b"])
        assert_type((await agent.run("Go.", output=output_of(Ticket, retries=1))).output, Ticket)
        assert_type((await agent.run("Go.", output=output_of({"type": "integer"}))).output, Any)
        assert_type((await agent.resume({"a": True}, output=Ticket)).output, Ticket)
        async with agent.stream("Go.", output=Ticket) as events:
            assert_type(events.reply, Reply[Ticket] | None)
    await harness.agent(instruction="Hi.")  # type: ignore[call-arg]
"""


def test_mypy_knows_the_answers_type(tmp_path):
    pytest.importorskip("mypy")
    (program := tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", program]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
