"""The calls that wait for the user's word: approvals, and tools' questions."""

import contextvars
import secrets
from collections.abc import Sequence

import attrs
import trio
from starlette.exceptions import HTTPException

from snaffle.kernel import Context
from snaffle.plugins.web.activity import Activity, RunningTurn
from snaffle.services.approval import Answer, ApprovalRequest
from snaffle.services.questions import Question

from_browser = contextvars.ContextVar("from_browser", default=False)
"""True in the tasks that the UI started. A host's own agents are not ours to ask about."""


@attrs.define(eq=False)
class Pending:
    """An approval or a question that no page has answered yet."""

    id: str
    request: ApprovalRequest | Question
    sessions: tuple[str, ...]
    """The caller's, then its parents'. Empty for a tool that is tried from a form."""
    answer: Answer | str | None = None
    answered: trio.Event = attrs.Factory(trio.Event)

    @property
    def kind(self) -> str:
        return "question" if isinstance(self.request, Question) else "approval"

    def as_json(self) -> dict[str, object]:
        request, call = self.request, self.request.call
        common: dict[str, object] = {
            "type": f"{self.kind}/request",
            "id": self.id,
            "session": next(iter(self.sessions), None),
        }
        about: dict[str, object] = common | {
            "call_id": call.call_id,
            "name": call.name,
            "arguments": call.arguments,
        }
        about["can_wait"] = request.can_wait
        if isinstance(request, Question):
            return about | {"text": request.text, "options": request.options}
        return about | {
            "reason": request.reason,
            "covers": request.covers,
            "rule": request.rule,
            "card": request.card,
        }


class Approvals:
    """Holds each approval or question of the UI's agents until a page or the API answers it."""

    def __init__(self, ctx: Context, activity: Activity) -> None:
        self.pending: dict[str, Pending] = {}
        self._activity = activity
        ctx.on(ApprovalRequest, self._approve)
        ctx.on(Question, self._question)

    def of(self, session: str) -> list[Pending]:
        return [pending for pending in self.pending.values() if session in pending.sessions]

    def answer(self, id: str, answer: Answer | str) -> None:
        """Give a call its answer. `later` pauses the turn, so it goes for the turn's other calls too."""
        pending = self.pending.get(id)
        later = isinstance(answer, Answer) and answer.choice == "later"
        if not pending or (not later and isinstance(answer, str) != isinstance(pending.request, Question)):
            raise HTTPException(404, "No call waits for this answer. It may have had one already.")
        if later and not pending.request.can_wait:
            raise HTTPException(409, "This call cannot be put off. Answer it now.")
        always = isinstance(answer, Answer) and answer.choice == "always"
        if always and isinstance(pending.request, ApprovalRequest) and not pending.request.rule:
            raise HTTPException(409, "No rule is on offer for this call. Allow it once or for the session.")
        settled = [pending]
        if later and (turn := self._turn(pending.sessions)):
            turn.put_off = True
            settled = [each for each in self.of(pending.sessions[-1]) if each.request.can_wait]
        for each in settled:
            del self.pending[each.id]
            each.answer = answer
            each.answered.set()

    def _turn(self, sessions: Sequence[str]) -> RunningTurn | None:
        return self._activity.turns.get(sessions[-1]) if sessions else None

    async def _approve(self, request: ApprovalRequest) -> Answer | None:
        return answer if isinstance(answer := await self._ask(request), Answer) else None

    async def _question(self, request: Question) -> Answer | str | None:
        return await self._ask(request)

    async def _ask(self, request: ApprovalRequest | Question) -> Answer | str | None:
        if not from_browser.get():
            return None
        sessions, agent = [], request.call.agent
        while agent:
            sessions.append(agent.id)
            agent = agent.parent
        if request.can_wait and (turn := self._turn(sessions)) and turn.put_off:
            return Answer("later")
        pending = Pending(secrets.token_hex(8), request, tuple(sessions))
        self.pending[pending.id] = pending
        self._activity.touch()
        try:
            await pending.answered.wait()
        finally:
            self.pending.pop(pending.id, None)
            self._activity.touch()
        return pending.answer
