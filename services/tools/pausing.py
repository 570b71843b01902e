"""How a call is put off, and what it is told when it is taken up again."""

from collections.abc import Mapping, Sequence

import attrs

from snaffle.kernel import SnaffleError
from snaffle.services.approval import Answer
from snaffle.services.log import Pending, ToolPaused


class Pause(SnaffleError):
    """A tool raises this to wait for the user with nothing running. It is called again with their answers.

    Whatever the tool did before is done again then, unless it looks at `call.resumed`:

        if reply.pending:
            raise Pause(reply.pending, subagent=child.id)

    To put a question, use `snaffle.services.questions.ask`, which raises this for you.
    """

    def __init__(self, pending: Sequence[Pending], *, subagent: str | None = None) -> None:
        super().__init__("It needs an answer from the user, and cannot wait for one here.")
        self.pending = tuple(pending)
        self.subagent = subagent


@attrs.frozen
class Resumed:
    """A call that was put off, with what the user has said about it since."""

    paused: ToolPaused
    answer: Answer | str | None
    """To the call's own approval or question."""
    answers: Mapping[str, Answer | str]
    """To the pending calls of its subagent, by the ids that they have there."""

    @classmethod
    def of(cls, paused: ToolPaused, given: Mapping[str, Answer | str]) -> "Resumed":
        """Pick this call's share out of the answers to a whole turn."""
        own = {each.call_id: given[each.call_id] for each in paused.pending if each.call_id in given}
        answer = own.pop(paused.call_id, None)
        return cls(paused, answer, {id.removeprefix(f"{paused.call_id}/"): own[id] for id in own})

    @property
    def subagent(self) -> str | None:
        """The session that the tool named in its `Pause`."""
        return self.paused.subagent

    @property
    def unanswered(self) -> bool:
        """Whether all that it waited for is still open."""
        return bool(self.paused.pending) and self.answer is None and not self.answers
