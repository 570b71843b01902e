"""Asks the policies: before a call whether it may run, and after it what the model may read."""

import hashlib
import time
from collections.abc import Awaitable, Callable
from typing import Any

import attrs

from snaffle.kernel import Context, PluginError, SnaffleError, Unloaded
from snaffle.plugins.core.tools.outcomes import encode, explain, returned, sanitized
from snaffle.services.approval import Answer, Approval, wording
from snaffle.services.content import Text, well_formed
from snaffle.services.host import Notice
from snaffle.services.log import Decision, Pending
from snaffle.services.tools.call import Call, Outcome
from snaffle.services.tools.pausing import Pause
from snaffle.services.tools.stages import (
    POLICY,
    AddContext,
    Allow,
    Ask,
    Block,
    Deny,
    Guard,
    PostExecute,
    PreExecute,
    Replace,
    Revision,
    Rewrite,
)
from snaffle.support.tracebacks import describe

ROUNDS = 10
"""How often the policies are asked about one call, if they keep changing meanwhile."""

_NO_REASON = "No reason was given."
_CANNOT_WAIT = "It needs approval later, and only a call that the model makes in the foreground can wait."


class Refused(Exception):
    """The call may not run. The message is for the model."""


class Policies:
    """Dispatches the events of the stages, weighs the answers, and notes each decision on the call."""

    def __init__(self, ctx: Context, approval: Approval, timeout: float) -> None:
        self._ctx = ctx
        self._approval = approval
        self._timeout = timeout

    async def stamp(self) -> object:
        """Wait until every policy is in place. What they decide holds for as long as this stays equal."""
        return await self._ctx.pass_gate(POLICY)

    def check_rejected(self, call: Call) -> None:
        """Raise `Refused` if the user said no while the call was put off, whatever the policies say now."""
        answer = call.trace.resumed.answer if call.trace.resumed else None
        if isinstance(answer, Answer) and answer.choice == "reject":
            raise self._deny(call, "approval", answer.by, answer.reason or _NO_REASON)

    async def authorize(
        self, call: Call, approved: list[Ask], asking: Callable[[], Awaitable[None]], *, guards: bool = True
    ) -> bool:
        """Raise `Refused` unless the call may run. Return False if a policy reloaded and must be asked again.

        What the user approves is added to `approved`, and is not asked a second time. `asking` is
        awaited before the user is asked. Raises `Pause` if they will answer later.
        """
        started = time.perf_counter()
        listening = self._ctx.listening(PreExecute)
        verdicts = await self._ctx.collect(PreExecute(call), timeout=self._timeout) if listening else []
        add_timing(call, "pre-execute", started)
        if verdicts:
            if await self._reloaded(verdicts):
                return False
            if asks := [ask for ask in self._weigh(call, verdicts) if ask not in approved]:
                await asking()
                await self._approve(call, asks)
                approved += asks
        if not (guards and self._ctx.listening(Guard)):
            return True
        started = time.perf_counter()
        objections = await self._ctx.collect(Guard(call), timeout=self._timeout)
        add_timing(call, "guard", started)
        if await self._reloaded(objections):
            return False
        for plugin, reason in objections:
            reason = reason if isinstance(reason, str) else self._failed(call, plugin, reason, "a reason")
            raise self._deny(call, "guard", plugin, reason)
        return True

    def _weigh(self, call: Call, verdicts: list[tuple[str, Any]]) -> list[Ask]:
        refusals = []
        for plugin, verdict in verdicts:
            if isinstance(verdict, Allow | Ask):
                word = "allow" if isinstance(verdict, Allow) else "ask"
                self._note(call, "pre-execute", plugin, word, verdict.reason)
            elif isinstance(verdict, Deny):
                refusals.append(self._deny(call, "pre-execute", plugin, verdict.reason))
            else:
                reason = self._failed(call, plugin, verdict, "Allow, Ask, Deny")
                refusals.append(self._deny(call, "pre-execute", plugin, reason))
        if refusals:
            raise refusals[0]
        allowed = any(isinstance(verdict, Allow) for _, verdict in verdicts)
        return [ask for _, ask in verdicts if isinstance(ask, Ask) and not (allowed and ask.unless_allowed)]

    async def _approve(self, call: Call, asks: list[Ask]) -> None:
        started, trace = time.perf_counter(), call.trace
        digests = [_digest(call, ask) for ask in asks]
        trace.asked += digests
        trace.answer = None
        if trace.resumed and set(digests) <= set(trace.resumed.paused.asked):
            # With no answer now, it was approved before it had to wait for something else.
            given = trace.resumed.answer
            trace.answer = given if isinstance(given, Answer) else Answer("once")
        try:
            answer = await self._approval.request(call, asks)
        except Exception as error:
            raise self._deny(
                call, "approval", "approval", self._failed(call, "approval", error, "")
            ) from None
        finally:
            add_timing(call, "approval", started)
        if answer.choice == "later":
            if trace.can_wait and not trace.runs:
                reason, covers = wording(call, asks)
                raise Pause([Pending(call.call_id, call.name, call.arguments, reason, covers, call.card)])
            answer = Answer("reject", _CANNOT_WAIT, answer.by)
        if answer.choice not in ("once", "session"):
            ways = dict.fromkeys(ask.otherwise for ask in asks if ask.otherwise)
            reason = " ".join([answer.reason or _NO_REASON, *ways])
            raise self._deny(call, "approval", answer.by, reason)
        reason = answer.reason or ("for the session" if answer.choice == "session" else "once")
        self._note(call, "approval", answer.by, "allow", reason)

    async def review(self, call: Call, outcome: Outcome) -> Outcome:
        """Return what is left of `outcome` when every `tools/post-execute` listener has seen it."""
        for _ in range(ROUNDS):
            revised, failures = await self._review_once(call, outcome)
            if not (failures and await self._reloaded(failures)):
                break
        return revised

    async def _review_once(self, call: Call, outcome: Outcome) -> tuple[Outcome, list[tuple[str, Any]]]:
        failures: list[tuple[str, Any]] = []

        def revise(plugin: str, revision: Revision | Exception) -> PostExecute:
            nonlocal outcome
            try:
                if isinstance(revision, Replace | Rewrite | AddContext):
                    outcome = _revised(call, outcome, revision)
                    self._note(call, "post-execute", plugin, "replace", getattr(revision, "reason", ""))
                    return PostExecute(call, outcome)
            except Exception as error:
                revision = error
            if isinstance(revision, Block):
                reason = revision.reason
            else:
                failures.append((plugin, revision))
                reason = self._failed(call, plugin, revision, "Replace, Rewrite, AddContext, Block")
            outcome = withheld(
                call, f" by {plugin}: {self._note(call, 'post-execute', plugin, 'deny', reason)}"
            )
            return PostExecute(call, outcome)

        await self._ctx.collect(PostExecute(call, outcome), timeout=self._timeout, revise=revise)
        return outcome, failures

    async def _reloaded(self, answers: list[tuple[str, Any]]) -> bool:
        """Say whether policies were lost in mid-answer, and all of them are back."""
        lost = {plugin for plugin, answer in answers if isinstance(answer, Unloaded)}
        if not lost:
            return False
        await self.stamp()
        return lost <= {plugin.name for plugin in self._ctx.kernel.plugins() if plugin.active}

    def _failed(self, call: Call, plugin: str, answer: object, expected: str) -> str:
        if not isinstance(answer, Exception):
            return f"It answered with {type(answer).__name__}, where {expected} or None is expected."
        warn_of(self._ctx, plugin, answer, call.trace.mask)
        return explain(answer)

    def _deny(self, call: Call, stage: str, by: str, reason: str) -> Refused:
        return Refused(f"Denied by {by}: {self._note(call, stage, by, 'deny', reason)}")

    def _note(self, call: Call, stage: Any, by: str, verdict: Any, reason: str) -> str:
        """Decisions go to the log without passing `tools/post-execute`, so they are masked here."""
        reason = call.trace.mask(well_formed(str(reason))) if reason else ""
        call.trace.decisions.append(Decision(stage, well_formed(str(by)), verdict, reason))
        return reason


def _digest(call: Call, ask: Ask) -> str:
    """Stand for all that the user is shown, so that an approval does not pass to a call that has changed."""
    shown = [call.trace.mask(f"{ask.reason}\n{ask.covers}"), call.json, call.card]
    return hashlib.sha256(encode(shown)).hexdigest()[:32]


def _revised(call: Call, outcome: Outcome, revision: Replace | Rewrite | AddContext) -> Outcome:
    match revision:
        case Replace(value):
            refused = outcome.is_error and not call.trace.runs  # That must not be made to look like success.
            return outcome if refused else returned(call, value)
        case Rewrite(content, card, _, value):
            return sanitized(Outcome(content, outcome.is_error, value, card))
        case AddContext(text):
            return attrs.evolve(outcome, content=(*outcome.content, Text(f"\n\n{well_formed(text)}")))


def withheld(call: Call, why: str) -> Outcome:
    """The model must know whether the tool ran, or it may repeat what is already done."""
    start = "The tool ran, but its" if call.trace.runs else "The tool did not run, and its"
    return Outcome.error(f"{start} result was withheld{why}")


def warn_of(ctx: Context, who: str, error: Exception, mask: Callable[[str], str]) -> None:
    """Show the user the file and line of an exception that was not raised for the model to read."""
    if isinstance(error, PluginError) or not isinstance(error, SnaffleError):
        ctx.emit(Notice(mask(well_formed(f"{who} raised {describe(error)}")), "warning"))


def add_timing(call: Call, stage: str, started: float) -> None:
    """Add the time since `started`, a reading of `time.perf_counter`, to the call's timing of a stage."""
    timings = call.trace.timings
    timings[stage] = (timings.get(stage, 0) + time.perf_counter() - started) // 1e-6 / 1e6
