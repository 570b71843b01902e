"""One run of the model's code: makes the calls that it asks for, and puts its result together."""

import collections
import io
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, Literal

import attrs
import pydantic_monty as monty
import trio

from snaffle.kernel import ungroup
from snaffle.plugins.code_mode.worker import CodeFailed, Limits, Worker
from snaffle.services.content import Content, Image, Text, text_of
from snaffle.services.log import ToolResult
from snaffle.services.tools import Call, ToolEntry, ToolError, Tools
from snaffle.services.tools.call import MAX_OUTPUT
from snaffle.support.threads import in_thread

MAX_VALUE = 32 * 2**20
"""Bytes, roughly, of a call's arguments or of the last expression."""
_ITEM = 16
"""What each item of a value counts towards that."""

Settled = monty.ExternalSettledResult
Step = Callable[[], monty.SyncSnapshot]


@attrs.define
class _Made:
    """A call that the code has made, and what has become of it."""

    function: str
    awaited_at_once: bool
    """If not, the code may never have looked at the outcome."""
    state: Literal["not run", "cancelled", "failed", "succeeded"] = "not run"


class Script:
    """Answers the code each time that it stops. A call starts once the code waits, in the order written."""

    def __init__(self, tools: Tools, call: Call, functions: Mapping[str, ToolEntry], limits: Limits) -> None:
        self._tools, self._call, self._functions, self._limits = tools, call, functions, limits
        self._made: list[_Made] = []
        self._unstarted: dict[int, Callable[[], Awaitable[Settled]]] = {}
        self._settled: dict[int, Settled] = {}
        """The answers that the code has yet to be given."""
        self._news = trio.Event()
        self._slept = 0.0
        self._printed = io.StringIO()
        self._dropped = 0
        self._images: dict[str, Image] = {}
        """By the text that stands for each in the code."""

    async def run(self, code: str) -> str | list[Content]:
        """Return what the code printed and its last expression, or raise `ToolError` with the line."""
        worker = Worker(self._limits)
        try:
            async with worker.open() as session, trio.open_nursery() as calls:
                # These only make the names known. Each call of one comes back here as a snapshot.
                names = dict.fromkeys(self._functions, lambda: None)
                step: Step = partial(
                    session.feed_start, code, external_lookup=names, print_callback=self._print
                )
                while not isinstance(stop := await worker.step(step), monty.MontyComplete):
                    step = await self._answer(stop, code, calls)
                last = await in_thread(_show, stop)
        except Exception as raised:
            if isinstance(error := ungroup(raised), CodeFailed):
                raise ToolError(self._report(str(error), self._tally())) from None
            raise
        overlooked = any(made.state != "succeeded" and not made.awaited_at_once for made in self._made)
        text = self._report(last, self._tally() if overlooked else "")
        images = [image for mark, image in self._images.items() if mark in text]
        return [Text(text), *images] if images else text

    async def _answer(
        self,
        stop: monty.FunctionSnapshot | monty.NameLookupSnapshot | monty.FutureSnapshot,
        code: str,
        calls: trio.Nursery,
    ) -> Step:
        if isinstance(stop, monty.FutureSnapshot):
            return partial(stop.resume, await self._wait(stop.pending_call_ids, calls))
        if isinstance(stop, monty.NameLookupSnapshot):
            return stop.resume_auto
        try:
            if stop.function_name in ("time.sleep", "asyncio.sleep"):
                return partial(stop.resume, await self._sleep(stop))
            if not stop.is_os_function and stop.function_name in self._functions:
                return partial(stop.resume, await self._accept(stop))
        except CodeFailed as failure:
            line = code.encode().count(b"\n", 0, stop.position.start) + 1
            raise CodeFailed(f"The code was stopped at line {line}: {failure}") from None
        return stop.resume_auto  # With no mount and no handler, this refuses files and the environment.

    async def _sleep(self, stop: monty.FunctionSnapshot) -> monty.ExternalResult:
        self._slept += (seconds := max(stop.args[0], 0))
        if not self._slept <= self._limits.seconds:
            raise CodeFailed(f"it may sleep for {self._limits.seconds:g} s in all.")

        async def sleep() -> Settled:
            await trio.sleep(seconds)
            return {"return_value": None}

        if stop.function_name == "time.sleep":
            return await sleep()
        self._unstarted[stop.call_id] = sleep
        return {"future": ...}

    async def _accept(self, stop: monty.FunctionSnapshot) -> monty.ExternalResult:
        if len(self._made) == self._limits.calls:
            raise CodeFailed(f"it may make {self._limits.calls} calls.")
        function, args, kwargs = stop.function_name, stop.args, stop.kwargs
        if all(isinstance(each, str | int | float | None) for each in (*args, *kwargs.values())):
            _check_size([args, kwargs])  # Quicker than the way to a thread.
        else:
            await in_thread(_check_size, [args, kwargs])
        entry = self._functions[function]
        arguments = dict(zip(entry.schema.parameters.get("properties", ()), args, strict=False)) | kwargs
        if len(arguments) != len(args) + len(kwargs):
            return {"exception": TypeError(f"{function}() got too many arguments. Give each once, by name.")}
        self._made.append(made := _Made(function, stop.allow_eager_await))
        self._unstarted[stop.call_id] = partial(self._make, made, entry, arguments)
        return {"future": ...}

    async def _make(self, made: _Made, entry: ToolEntry, arguments: dict[str, Any]) -> Settled:
        made.state = "cancelled"  # That is what is true of it if the code ends now.
        result = await self._tools.call_nested(self._call, entry.tool.name, arguments)
        made.state = "failed" if result.is_error else "succeeded"
        if not result.is_error:
            return {"return_value": self._value(entry, result)}
        denied = any(decision.verdict == "deny" for decision in result.decisions)
        return {"exception": (PermissionError if denied else RuntimeError)(text_of(result.content))}

    async def _wait(self, pending: list[int], calls: trio.Nursery) -> dict[int, Settled]:
        async def settle(id: int, task_status: trio.TaskStatus[None]) -> None:
            task_status.started()
            self._settled[id] = await self._unstarted.pop(id)()
            self._news.set()

        for id in sorted(self._unstarted.keys() & pending):
            await calls.start(settle, id)  # Unlike `start_soon`, this keeps their order.
        while not (ready := sorted(self._settled.keys() & pending)):
            self._news = trio.Event()
            await self._news.wait()
        return {id: self._settled.pop(id) for id in ready}

    def _value(self, entry: ToolEntry, result: ToolResult) -> Any:
        """Return the tool's value. If it gave content, or a policy rewrote its result, return that text."""
        if result.value is not None or result.content[:1] == (Text("null"),):
            return result.value
        revised = any(decision.stage == "post-execute" for decision in result.decisions)
        schema = entry.tool.output.schema
        nullable = schema.get("type") == "null" or {"type": "null"} in schema.get("anyOf", ())
        if entry.tool.render and nullable and not revised:
            return None  # The text is only how the tool renders None.
        return "".join(each.text if type(each) is Text else self._mark(each) for each in result.content)

    def _mark(self, image: Any) -> str:
        self._images[mark := f"[Image {len(self._images) + 1}, which is shown if you print this]"] = image
        return mark

    def _print(self, stream: str, text: str) -> None:
        kept = text[: MAX_OUTPUT - self._printed.tell()]
        self._dropped += len(text) - len(kept)
        self._printed.write(kept)
        self._call.progress(kept)

    def _report(self, *ending: str) -> str:
        dropped = f"[{self._dropped} more characters were printed, and not kept.]" if self._dropped else ""
        parts = [self._printed.getvalue().removesuffix("\n"), dropped, *ending]
        return "\n".join(filter(None, parts)) or "[No output.]"

    def _tally(self) -> str:
        """Say what became of the calls, so that the model does not repeat what is done."""
        counts = sorted(collections.Counter((made.function, made.state) for made in self._made).items())
        listed = "; ".join(f"{count} of {function} {state}" for (function, state), count in counts)
        return listed and f"[Its calls: {listed}.]"


def _show(end: monty.MontyComplete) -> str:
    _check_size(value := end.output)
    try:
        return "" if value is None else value if isinstance(value, str) else repr(value)
    except (ValueError, RecursionError) as error:
        raise CodeFailed(f"The code ran, but its last expression cannot be shown: {error}") from None


def _check_size(value: Any) -> None:
    """A small value can hold one part many times over, and be vast once it is written out."""
    size, unseen = 0, [value]
    while unseen:
        part = unseen.pop()
        if isinstance(part, monty.MontyClassProxy):
            part = part.attributes
        if isinstance(part, str | bytes):
            size += len(part)
        elif isinstance(part, int):
            size += part.bit_length() // 3
        elif isinstance(part, dict | list | tuple | set | frozenset | collections.deque):
            size += _ITEM * len(part)
            unseen += [*part, *part.values()] if isinstance(part, dict) else part
        if size > MAX_VALUE:
            raise CodeFailed(f"A value that leaves the code may be at most {MAX_VALUE >> 20} MiB.")
