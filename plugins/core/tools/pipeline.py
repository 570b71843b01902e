"""One call's way through the stages. Whatever happens on it, the call has one outcome or is put off."""

import inspect
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import attrs
import msgspec
import trio

from snaffle.kernel import Context, PluginError, Unloaded, ungroup
from snaffle.plugins.core.tools.journal import Journal
from snaffle.plugins.core.tools.outcomes import explain, returned, sanitized
from snaffle.plugins.core.tools.policies import ROUNDS, Policies, Refused, add_timing, warn_of, withheld
from snaffle.services.content import Text
from snaffle.services.jobs import Jobs
from snaffle.services.log import ToolPaused
from snaffle.services.tools.call import Call, Outcome, Trace
from snaffle.services.tools.pausing import Pause
from snaffle.services.tools.schemas import Invalid
from snaffle.services.tools.stages import Ask, Execute, Finished

GRACE = 1.0
"""Seconds that a cancelled tool gets to end in, before the session goes on without it."""
REVIEW_GRACE = 5.0
"""Seconds that the policies get to review the output of a call that was stopped."""

UNKNOWN = "Its outcome is unknown: check before repeating it."
_UNSETTLED = "The policies kept changing while this call was checked. It did not run."
_STOPPED = f"The turn ended while this call was running. {UNKNOWN}"
_RUNNING = Outcome.error(_STOPPED)
_UNREVIEWED = Outcome.error("The tool ran, but the turn ended before its result could be checked.")


class _Stale(Exception):
    """The policies have changed since they allowed the call."""


class _Permit(msgspec.Struct):
    """What the checks before a call leave for its execution."""

    parsed: Any
    approved: list[Ask] = []
    stamp: object = None
    """Stands for the policies that allowed it."""
    produced: Outcome | None = None
    pause: Pause | None = None
    """What the tool raised to wait. It is kept from the middleware, which would take it for a failure."""
    journal: Journal | None = None
    """Where to log that the call waits for approval, until it is logged as started."""


class Pipeline(msgspec.Struct, frozen=True):
    """Checks a call, runs its tool inside the middleware, and has the outcome reviewed."""

    _ctx: Context
    _policies: Policies
    _jobs: Jobs | None
    _new_trace: Callable[[], Trace]
    _withdrawn: Callable[[Call], str | None]
    """Says why a call's tool is no longer there for its agent."""

    async def run(self, call: Call, journal: Journal | None = None) -> None:
        """Leave the outcome in `call.trace`, also when cancelled. Without a journal, nothing is logged."""
        try:
            await self._conclude(call, partial(self._admit, journal))
        finally:
            self.finish(call)

    def finish(self, call: Call) -> None:
        """Tell the observers that a call has its result."""
        if self._ctx.listening(Finished) and not call.trace.pause:
            self._ctx.emit(Finished(call, call.result()))

    async def _conclude(self, call: Call, produce: Callable[[Call], Any]) -> None:
        trace = call.trace
        try:
            try:
                outcome = await produce(call)
            except Pause as pause:
                trace.pause = _paused(call, pause)
                return
            except Refused as refusal:
                outcome = Outcome.error(str(refusal))
            except Exception as error:
                warn_of(self._ctx, f"A stage of {call.name}", error, call.trace.mask)
                state = f"The call failed around the tool. {UNKNOWN}" if trace.runs else "It did not run."
                outcome = Outcome.error(f"{explain(error).removesuffix('.')}. {state}{trace.output.so_far()}")
            except trio.Cancelled:
                if output := trace.output.so_far():
                    await self._review_stopped(call, Outcome.error(_STOPPED + output))
                raise
            if outcome.cause:
                warn_of(self._ctx, f"The tool {call.name}", outcome.cause, call.trace.mask)
            if trace.runs and not trace.cancelled:
                trace.outcome = _UNREVIEWED
            try:
                await self._review(call, outcome)
            except trio.Cancelled:
                await self._review_stopped(call, outcome)
                raise
        finally:
            call.end()

    async def _review(self, call: Call, outcome: Outcome) -> None:
        started = time.perf_counter()
        try:
            call.trace.outcome = await self._policies.review(call, outcome)
        except Exception as error:
            call.trace.outcome = withheld(call, f": {call.trace.mask(explain(error))}")
        add_timing(call, "post-execute", started)

    async def _review_stopped(self, call: Call, outcome: Outcome) -> None:
        """Keep what the tool of a stopped call has given, if the policies can review it in good time."""
        if call.trace.runs and not call.background:
            with trio.move_on_after(REVIEW_GRACE, shield=True):
                await self._review(call, outcome)

    async def _admit(self, journal: Journal | None, call: Call) -> Outcome:
        self._policies.check_rejected(call)
        if call.fault or not call.tool:
            raise Refused(call.fault)
        try:
            permit = _Permit(call.tool.input.parse(call.json), journal=journal)
        except Invalid as error:
            raise Refused(f"Invalid arguments for {call.name}: {error.brief(call.trace.mask)}") from None
        if journal and journal.holding:
            # It keeps its place behind a call that was put off, but the user can answer both at once.
            await self._authorize(call, permit, guards=False)
            raise Pause(())
        await self._authorize(call, permit)
        if journal:
            # Before the middleware too, which may do the tool's work in its place.
            await journal.starting(call)
            permit.journal = None
        if not call.background:
            return await self._execute(permit, call)
        assert self._jobs
        await trio.lowlevel.checkpoint_if_cancelled()
        own = attrs.evolve(call, trace=self._new_trace())
        job = self._jobs.start(own, partial(self._conclude, own, partial(self._execute, permit)))
        call.trace.outcome = Outcome((Text(f"Started {job.id}. Read its output with job_output."),))
        return call.trace.outcome

    async def _authorize(self, call: Call, permit: _Permit, *, guards: bool = True) -> None:
        async def asking() -> None:
            if permit.journal:
                await permit.journal.waiting(call)

        for _ in range(ROUNDS):
            stamp = await self._policies.stamp()
            self._still_there(call)
            allowed = await self._policies.authorize(call, permit.approved, asking, guards=guards)
            if allowed and not (permit.approved and await self._policies.stamp() != stamp):
                permit.stamp = stamp
                return
        raise Refused(_UNSETTLED)

    async def _execute(self, permit: _Permit, call: Call) -> Outcome:
        for _ in range(ROUNDS):
            started = time.perf_counter()
            try:
                answer = await self._ctx.waterfall(Execute(call), partial(self._run_tool, call, permit))
                break
            except _Stale:
                pass
            finally:
                add_timing(call, "execute", started)
            await self._authorize(call, permit)
        else:
            raise Refused(_UNSETTLED)
        if permit.pause:
            raise permit.pause
        if answer is None:
            raise PluginError("A tools/execute middleware returned None. Write `return await next(event)`.")
        if answer is permit.produced:
            return answer
        if not isinstance(answer, Outcome):
            return returned(call, answer)
        if answer.value is not None and (checked := returned(call, answer.value)).is_error:
            return checked
        return sanitized(answer)

    async def _run_tool(self, call: Call, permit: _Permit, _: Execute) -> Outcome:
        """Run the tool as a task of its plugin, so that one which ignores cancellation can be left behind."""
        tool, owner, trace = call.tool, call.owner, call.trace
        assert tool and owner
        # Approval and middleware take time. From this check to the tool's start, nothing else runs.
        await trio.lowlevel.checkpoint_if_cancelled()
        if await self._policies.stamp() != permit.stamp:
            raise _Stale
        self._still_there(call)
        if trace.ended or (trace.runs and not tool.idempotent):
            raise PluginError(f"A middleware tried to run {call.name} again, which it is not safe to do.")
        # The first run may have changed what it was given.
        parsed = tool.input.parse(call.json) if trace.runs else permit.parsed
        label = f"tool {call.name}"
        task = call.within(
            owner.submit_blocking if tool.blocking else owner.submit, label, tool.execute, parsed
        )
        trace.runs += 1
        trace.outcome, trace.cancelled = _RUNNING, False
        try:
            value = await task.result()
            if tool.blocking and inspect.isawaitable(value):
                task = call.within(owner.submit, label, lambda: value)
                value = await task.result()
        except Exception as error:
            if isinstance(error, Unloaded) and owner.closed:
                return Outcome.error(f"{error} {UNKNOWN}{trace.output.so_far()}")
            if trace.can_wait and isinstance(pause := ungroup(error), Pause):
                permit.pause = pause
                return Outcome((Text("The call waits for the user."),))
            permit.produced = Outcome.error(explain(error), error)
        except BaseException:
            trace.cancelled = True
            trace.abandoned = not await task.stop(GRACE)
            raise
        else:
            permit.produced = returned(call, value)
        return permit.produced

    def _still_there(self, call: Call) -> None:
        if why := self._withdrawn(call):
            raise Refused(f"{call.name} did not run: {why}")


def _paused(call: Call, pause: Pause) -> ToolPaused:
    pending, was = pause.pending, call.resumed
    if pause.subagent:
        pending = tuple(
            msgspec.structs.replace(each, call_id=f"{call.call_id}/{each.call_id}") for each in pending
        )
    subagent = pause.subagent or (was.subagent if was else None)
    return ToolPaused(call.call_id, pending, tuple(call.trace.asked), bool(call.trace.runs or was), subagent)
