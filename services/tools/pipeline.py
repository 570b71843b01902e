"""One call's way through the stages. Whatever happens on it, the call ends with exactly one outcome."""

import inspect
import time
from typing import Any

import attrs
import msgspec

from snaffle.kernel import Context, SnaffleError, ungroup
from snaffle.services.approval import Approval
from snaffle.services.content import Content, Text, well_formed
from snaffle.services.log import Decision
from snaffle.services.tools.call import Call, Outcome, running
from snaffle.services.tools.schemas import Invalid
from snaffle.services.tools.stages import (
    AddContext,
    Allow,
    Ask,
    Block,
    Execute,
    Finished,
    Guard,
    PostExecute,
    PreExecute,
    Replace,
    Revision,
    Rewrite,
)

GRACE = 1.0
"""Seconds that a cancelled tool gets to end in, before the session goes on without it."""


class _Refused(Exception):
    pass


class Pipeline:
    def __init__(self, ctx: Context, approval: Approval) -> None:
        self._ctx = ctx
        self._approval = approval

    async def run(self, call: Call) -> None:
        trace = call.trace
        try:
            try:
                outcome = await self._check_and_execute(call)
            except _Refused as refusal:
                outcome = Outcome.error(str(refusal))
            except Exception as error:
                outcome = Outcome.error(_describe(error))
            started = time.perf_counter()
            trace.outcome = await self._post_execute(call, outcome)
            trace.timings["post-execute"] = round(time.perf_counter() - started, 6)
        finally:
            if self._ctx.listening(Finished):
                self._ctx.emit(Finished(call, call.result()))

    async def _check_and_execute(self, call: Call) -> Outcome:
        if call.fault or not call.tool:
            raise _Refused(call.fault)
        try:
            call.tool.input.parse(call.json)
        except Invalid as error:
            raise _Refused(f"Invalid arguments for {call.name}: {error}") from None
        started = time.perf_counter()
        asks = await self._pre_execute(call)
        call.trace.timings["pre-execute"] = round(time.perf_counter() - started, 6)
        for ask in asks:
            answer = await self._approval.request(call, ask)
            if answer.choice == "reject":
                raise _deny(call, "approval", answer.by, answer.reason)
            call.trace.decisions.append(Decision("approval", answer.by, "allow", answer.reason))
        for plugin, reason in await self._ctx.poll(Guard(call)):
            raise _deny(
                call, "guard", plugin, _describe(reason) if isinstance(reason, Exception) else str(reason)
            )
        started = time.perf_counter()
        try:
            return await self._ctx.waterfall(Execute(call), lambda _: _execute(call))
        finally:
            call.trace.timings["execute"] = round(time.perf_counter() - started, 6)

    async def _pre_execute(self, call: Call) -> list[Ask]:
        verdicts = await self._ctx.poll(PreExecute(call))
        for plugin, verdict in verdicts:
            if not isinstance(verdict, Allow | Ask):
                reason = _describe(verdict) if isinstance(verdict, Exception) else verdict.reason
                raise _deny(call, "pre-execute", plugin, reason)
            word = "allow" if isinstance(verdict, Allow) else "ask"
            call.trace.decisions.append(Decision("pre-execute", plugin, word, verdict.reason))  # type: ignore[arg-type]
        allowed = any(isinstance(verdict, Allow) for _, verdict in verdicts)
        return [ask for _, ask in verdicts if isinstance(ask, Ask) and not (allowed and ask.unless_allowed)]

    async def _post_execute(self, call: Call, outcome: Outcome) -> Outcome:
        def revise(plugin: str, revision: Revision | Exception) -> PostExecute:
            nonlocal outcome
            match revision:
                case Replace(value):
                    outcome = _returned(call, value)
                case Rewrite(content, card):
                    outcome = Outcome(content, outcome.is_error, card=card)
                case AddContext(text):
                    outcome = attrs.evolve(outcome, content=(*outcome.content, Text(well_formed(text))))
                case _:
                    reason = revision.reason if isinstance(revision, Block) else _describe(revision)
                    outcome = Outcome.error(f"The result was withheld by {plugin}: {reason}")
                    call.trace.decisions.append(Decision("post-execute", plugin, "deny", reason))
                    return PostExecute(call, outcome)
            call.trace.decisions.append(Decision("post-execute", plugin, "replace"))
            return PostExecute(call, outcome)

        try:
            await self._ctx.fold(PostExecute(call, outcome), revise)
        except SnaffleError as error:
            return Outcome.error(str(error))
        return outcome


async def _execute(call: Call) -> Outcome:
    """Run the tool as a task of its plugin, so that one which ignores cancellation can be left behind."""
    tool, owner = call.tool, call.owner
    assert tool and owner
    submit = owner.submit_blocking if tool.blocking else owner.submit
    token = running.set(call)
    try:
        task = submit(f"tool {call.name}", tool.execute, tool.input.parse(call.json))
    finally:
        running.reset(token)
    call.trace.outcome = Outcome.error("The turn ended while this call was running. Its outcome is unknown.")
    try:
        value = await task.result()
        if tool.blocking and inspect.isawaitable(value):
            task = owner.submit(f"tool {call.name}", lambda: value)
            value = await task.result()
    except Exception as error:
        return Outcome.error(_describe(error))
    except BaseException:
        call.trace.abandoned = not await task.stop(GRACE)
        raise
    return _returned(call, value)


def _returned(call: Call, value: Any) -> Outcome:
    tool = call.tool
    assert tool
    try:
        encoded = msgspec.json.encode(well_formed(value) if isinstance(value, str) else value)
        tool.output.parse(encoded)
    except (Invalid, TypeError) as error:
        return Outcome.error(f"{call.name} returned a value that breaks its output schema: {error}")
    plain = msgspec.json.decode(encoded)
    try:
        shown = tool.render(call.arguments, value) if tool.render else None
    except Exception as error:
        return Outcome.error(f"{call.name} ran, but its result could not be rendered: {_describe(error)}")
    if shown is None:
        shown = plain if isinstance(plain, str) else encoded.decode()
    content = (
        (Text(shown),) if isinstance(shown, str) else (shown,) if isinstance(shown, Content) else tuple(shown)
    )
    try:
        card = tool.present_result(call.arguments, value) if tool.present_result else None
    except Exception:
        card = None
    return Outcome(content, False, plain, card)


def _deny(call: Call, stage: Any, by: str, reason: str) -> _Refused:
    call.trace.decisions.append(Decision(stage, by, "deny", reason))
    return _Refused(f"Denied by {by}: {reason}")


def _describe(error: BaseException) -> str:
    error = ungroup(error)
    return str(error) if isinstance(error, SnaffleError) else f"{type(error).__name__}: {error}"
