"""How a tool puts a question to the user, whichever front end they are at."""

import attrs

from snaffle.kernel import Context, Serial
from snaffle.services.approval import Answer
from snaffle.services.log import Pending
from snaffle.services.tools import Call, Pause


@attrs.frozen
class Question(Serial[str | Answer], name="user/question"):
    """A listener that can reach the user for this call returns their answer. Any other returns None.

    If `can_wait` is set, `Answer("later")` pauses the turn until `agent.resume` brings the answer.
    """

    call: Call
    text: str
    options: tuple[str, ...] = ()
    """Suggestions. The user may answer something else."""
    can_wait: bool = False
    """The tool asks through `ask`, in a turn that can pause."""


async def ask(ctx: Context, call: Call, text: str, options: tuple[str, ...] = ()) -> str | None:
    """Put a tool's one question to the user. Returns None if there is nobody to ask.

        size = await ask(ctx, call, "Which size?", ("S", "M", "L"))

    If the answer comes later, the tool is run again from its start. So ask before it changes anything.
    """
    if (was := call.resumed) and isinstance(was.answer, str):
        return was.answer
    answer = await ctx.serial(Question(call, text, options, call.trace.can_wait))
    if not isinstance(answer, Answer):
        return answer
    if answer.choice != "later":
        return None
    mask = call.trace.mask
    waits = Pending(
        call.call_id, call.name, call.arguments, question=mask(text), options=(*map(mask, options),)
    )
    raise Pause([waits])
