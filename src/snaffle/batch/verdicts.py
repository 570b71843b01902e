"""Judges a task that has ended, by its `expected` answer and its `check` command."""

import contextlib
import json
from typing import Any

import trio

from snaffle.batch.results import Result
from snaffle.batch.tasks import Task
from snaffle.harness import Harness
from snaffle.kernel import SnaffleError
from snaffle.services.cards import TerminalCard
from snaffle.services.content import text_of
from snaffle.services.store import NoSession

_SHOWN = 2000
"""Characters of a check's output, from its end."""


async def judge(task: Task, result: Result, harness: Harness | None) -> dict[str, Any]:
    """Return the keys of a row that hold its verdict. A task that a rerun goes on with has none yet."""
    verdict, why = None, ""
    if task.criteria and result.final:
        try:
            why = _wrong_answer(task, result) or await _failed_check(task, result, harness)
            verdict = "fail" if why else "pass"
        except SnaffleError as error:
            verdict, why = "error", f"The check could not run. {error}"
    return {"verdict": verdict, "verdict_detail": why, "criteria": task.criteria}


def is_expected(answer: str, expected: Any) -> bool:
    """Compare a text apart from its case and spacing, or else compare the answer as JSON."""
    if isinstance(expected, str):
        return answer.casefold().split() == expected.casefold().split()
    try:
        return _same(json.loads(answer), expected)
    except (ValueError, RecursionError):
        return False


def _same(one: Any, other: Any) -> bool:
    """In Python `True == 1`, which is not so in JSON."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_same, one, other))
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)


def _wrong_answer(task: Task, result: Result) -> str:
    if result.reason != "completed":
        return f"It ended in {result.reason}."
    answer = result.output if isinstance(result.output, str) else result.text
    if task.expected is None or is_expected(answer, task.expected):
        return ""
    return f"The expected answer is {json.dumps(task.expected, ensure_ascii=False)}."


async def _failed_check(task: Task, result: Result, harness: Harness | None) -> str:
    """The check runs code that the model wrote, so it goes through `bash`, with its sandbox and rules."""
    if not (task.check and harness):
        return ""
    # In the task's own session, the shell would start in whichever folder the model had left it.
    agent = await harness.agent(workspace=result.workspace, model=result.model)
    try:
        limit = {"timeout": task.timeout} if task.timeout else {}
        ran = await harness.tools.call("bash", {"command": task.check, **limit}, agent)
    finally:
        with trio.CancelScope(shield=True):
            await agent.aclose()
            with contextlib.suppress(NoSession):  # It is stored only if the check left something in it.
                await harness.sessions.delete(agent.id)
    if isinstance(card := ran.card, TerminalCard) and card.exit_code is not None:
        output = card.output[-_SHOWN:]
        return f"The check exited with {card.exit_code}.\n{output}".strip() if card.exit_code else ""
    if "execute" in ran.timings:  # It started and did not end, as when the model's code loops.
        return f"The check did not end. {text_of(ran.content)[:_SHOWN]}"
    raise SnaffleError(text_of(ran.content))
