"""Checks the answers to a paused turn, and gives up the subagents of calls that will never go on."""

from collections.abc import Iterable

import trio

from snaffle.kernel import SnaffleError
from snaffle.plugins.core.agents.tally import Tally
from snaffle.services.agents import Agent
from snaffle.services.approval import Answer, Answers, NotPending
from snaffle.services.content import well_formed
from snaffle.services.log import Pending, SessionEvent, ToolPaused
from snaffle.services.sessions import Session, Sessions
from snaffle.services.store import StoreError
from snaffle.services.tools import Tools


def checked(answers: Answers, agent: Agent) -> dict[str, Answer | str]:
    """Return the answers that settle something. One bad answer refuses them all, and changes nothing."""
    session = agent.session
    if session.header.parent and not agent.parent:
        raise SnaffleError(f"Session {agent.id} is a subagent's. Resume {session.header.parent} instead.")
    if not session.history.paused and (answers or not _cut_short(session)):
        raise NotPending(f"No call of session {agent.id} waits for an answer. It may have had one already.")
    pending = {call.call_id: call for call in session.history.pending}
    settled = {}
    for id, given in answers.items():
        if id not in pending:
            raise NotPending(f'No call "{id}" waits in session {agent.id}. These do: {", ".join(pending)}.')
        answer = _fitting(pending[id], given)
        if isinstance(answer, str) or answer.choice != "later":
            settled[id] = answer
    tools = agent.ctx.find(Tools)
    offered = {schema.name for schema in tools.schemas(agent)} if tools else set()
    for id, call in session.history.unanswered.items():
        paused = session.history.paused.get(id)
        said = [settled[each.call_id] for each in paused.pending if each.call_id in settled] if paused else []
        rejected = isinstance(own := settled.get(id), Answer) and own.choice == "reject"
        if said and not rejected and call.name not in offered:
            raise SnaffleError(
                f'This agent has no tool "{call.name}", so the call {id} still waits. Open the session'
                " with the tools and plugins that it had, or reject the call."
            )
    return settled


def _cut_short(session: Session) -> bool:
    history = session.history
    return bool(history.turn and history.messages) and not Tally.paused_in(session).finished


def _fitting(call: Pending, given: object) -> Answer | str:
    answer = Answer("once" if given else "reject") if isinstance(given, bool) else given
    if call.question is None:
        if isinstance(answer, Answer):
            return answer
        raise SnaffleError(f"The call {call.call_id} needs approval. Answer True, False or an Answer.")
    if isinstance(answer, str):
        return well_formed(answer)
    if isinstance(answer, Answer) and answer.choice in ("reject", "later"):
        return answer
    raise SnaffleError(f"The call {call.call_id} asks a question. Answer it with a text, or reject it.")


async def give_up_subagents(events: Iterable[SessionEvent], agent: Agent) -> None:
    """Law 20 below the pauses among `events` that have ended: what still waits there gets its result."""
    waiting = {call.subagent for call in agent.session.history.paused.values()}
    children = {event.subagent for event in events if type(event) is ToolPaused} - waiting
    left = [child for child in children if child]
    while left and (sessions := agent.ctx.find(Sessions)):
        child = left.pop()
        try:
            with trio.CancelScope(shield=True):
                session = await sessions.open(child)
                left += [call.subagent for call in session.history.paused.values() if call.subagent]
                session.answer_open_calls("The task ended")
                await session.aclose()
        except StoreError as error:
            agent.ctx.report(error, f"giving up of session {child}")
