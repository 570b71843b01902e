"""Puts off every approval and question that can wait, so that its turn pauses and nobody need be there."""

from snaffle.kernel import Context
from snaffle.services.approval import Answer, ApprovalRequest
from snaffle.services.questions import Question


def apply(ctx: Context) -> None:
    """Answer `later`. What cannot wait is left to whoever else can answer."""

    def put_off(request: ApprovalRequest | Question) -> Answer | None:
        return Answer("later", by=ctx.name) if request.can_wait else None

    ctx.on(ApprovalRequest, put_off)
    ctx.on(Question, put_off)
