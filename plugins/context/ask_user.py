"""The `ask_user` tool, with which the model puts a question to the user."""

import math

from snaffle.kernel import Context
from snaffle.services.cards import GenericCard
from snaffle.services.questions import ask
from snaffle.services.tools import Call, ToolError, Tools, tool


def apply(ctx: Context, tools: Tools) -> None:
    @tool(timeout=math.inf, read_only=True, present_call=lambda arguments: GenericCard(arguments["question"]))
    async def ask_user(call: Call, question: str, options: tuple[str, ...] = ()) -> str:
        """Ask the user what only they can tell you, and wait for the answer.

        Args:
            options: Answers to suggest.
        """
        answer = await ask(ctx, call, question, options)
        if answer is None:
            raise ToolError(
                "There is nobody to ask. Go on with your best judgement, and say what you assumed."
            )
        return answer or "The user gave no answer."

    tools.register(ask_user)
