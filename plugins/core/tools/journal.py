"""Law 20: a call's start is on disk before its tool runs, and each call gets exactly one result."""

from collections.abc import Collection, Sequence
from typing import Literal

import msgspec
import trio

from snaffle.services.content import Text, well_formed
from snaffle.services.lines import BadEvent
from snaffle.services.log import ToolCalled, ToolResult, ToolStarted
from snaffle.services.sessions import Session
from snaffle.services.tools import Call
from snaffle.services.tools.call import BACKGROUND


class _Place(msgspec.Struct):
    """How far one call has got, in the log and in the pipeline."""

    call: Call
    logged: Literal["nothing", "waiting", "started"]
    ended: bool = False
    result: ToolResult | None = None
    """Set once it is in the log."""


class Journal:
    """Logs the calls of one reply as the pipeline reports on them.

    If the log cannot be stored, no further tool may start: `scope` is cancelled and `failure` says why.
    """

    def __init__(self, session: Session, count: int) -> None:
        self.scope = trio.CancelScope()
        self.failure: Exception | None = None
        self.holding = False
        """A call has been put off, so those that must run after it wait too."""
        self._session = session
        self._count = count
        self._places: dict[Call, _Place] = {}
        self._unanswered: dict[Call, _Place] = {}
        self._syncing = trio.Lock()
        self._synced = 0
        """How many of the session's events are known to be on disk."""

    @property
    def calls(self) -> Collection[Call]:
        """The calls that have been added, in order."""
        return self._places.keys()

    def add(self, calls: Sequence[Call]) -> None:
        """Give these calls the next places in the order of results."""
        for call in calls:
            waiting = call.call_id in self._session.history.waiting
            self._places[call] = self._unanswered[call] = _Place(call, "waiting" if waiting else "nothing")

    async def waiting(self, call: Call) -> None:
        """Show in the log that the call has not started, before the user is asked about it."""
        self._log_waiting(self._places[call])
        self._log_results()
        await self._store(sync=False)

    async def starting(self, call: Call) -> None:
        """Return once the disk says that the call may have run. Calls that start together share one sync."""
        place = self._places[call]
        if place.logged == "waiting":
            self._session.append(ToolStarted(call.call_id), "tool")
        else:
            self._log_call(call, waiting=False)
        place.logged = "started"
        if len(self._unanswered) == 1:
            return await self._store(sync=True)
        needed = len(self._session.events)
        async with self._syncing:
            if self._synced < needed:
                appended = len(self._session.events)
                await self._store(sync=True)
                self._synced = appended

    async def ended(self, call: Call) -> None:
        """Log the call's result when its turn comes, and store it if other calls may take a while yet."""
        (place := self._places[call]).ended = True
        self._log_waiting(place)
        if self._log_results() and (self._unanswered or len(self._places) < self._count):
            await self._store(sync=False)

    def close(self) -> list[ToolResult]:
        """Give each call that has no result yet the one that is true of it now, and return all results."""
        for place in self._unanswered.values():
            place.ended = True
            self._log_waiting(place)
        self._log_results()
        return [place.result for place in self._places.values() if place.result]

    def _log_waiting(self, place: _Place) -> None:
        if place.logged == "nothing":
            self._log_call(place.call, waiting=True)
            place.logged = "waiting"

    def _log_call(self, call: Call, waiting: bool) -> None:
        arguments = call.arguments | {BACKGROUND: True} if call.background else call.arguments
        owner = call.owner.name if call.owner else ""
        parent = call.parent.call_id if call.parent else None
        event = ToolCalled(call.call_id, call.name, arguments, owner, call.card, waiting, parent)
        try:
            self._session.append(event, "model")
        except BadEvent:
            self._session.append(msgspec.structs.replace(event, card=None), "model")

    def _log_results(self) -> bool:
        """Log results in the order of the calls, but hold none back for an approval, which may take days."""
        due = []
        for place in self._unanswered.values():
            if place.ended:
                due.append(place)
            elif place.logged != "waiting":
                break
        for place in due:
            del self._unanswered[call := place.call]
            if call.parent and call.call_id not in self._session.history.nested:
                continue  # It has outlived its turn, whose end gave it a result.
            try:
                if not (pause := call.trace.pause):
                    place.result = self._session.append(call.result(), "tool")
                elif pause is not self._session.history.paused.get(call.call_id):
                    self._session.append(pause, "tool")
            except BadEvent as error:
                text = Text(well_formed(f"The call ended, but its result is lost. {error}"))
                lost = ToolResult(call.call_id, call.name, True, (text,), parent=call.result().parent)
                place.result = self._session.append(lost, "tool")
        return bool(due)

    async def _store(self, sync: bool) -> None:
        try:
            await self._session.flush(sync=sync)
        except Exception as error:
            self.failure = self.failure or error
            self.scope.cancel()
        await trio.lowlevel.checkpoint_if_cancelled()
