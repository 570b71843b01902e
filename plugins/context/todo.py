"""The `todo_write` tool. The list lives in the call's arguments, so the log already keeps it."""

from typing import Any, Literal, TypedDict

from snaffle.services.cards import GenericCard
from snaffle.services.tools import Tools, tool

_MARKS = {"pending": "[ ]", "in_progress": "[>]", "completed": "[x]"}


class Todo(TypedDict):
    """One step of the plan."""

    content: str
    status: Literal["pending", "in_progress", "completed"]


def _card(arguments: dict[str, Any]) -> GenericCard:
    return GenericCard(
        "Plan", "\n".join(f"{_MARKS[todo['status']]} {todo['content']}" for todo in arguments["todos"])
    )


@tool(present_call=_card, parallel=True, read_only=True, idempotent=True)
async def todo_write(todos: list[Todo]) -> str:
    """Show the user your plan for a task of several steps. Each call replaces the whole list."""
    return f"{sum(todo['status'] == 'completed' for todo in todos)} of {len(todos)} done."


def apply(tools: Tools) -> None:
    tools.register(todo_write)
