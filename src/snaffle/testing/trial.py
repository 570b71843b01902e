"""Runs one sequence of steps on a plugin, in a kernel of its own, and says what went wrong."""

import contextlib
import queue
import signal
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import attrs
import outcome
import trio

from snaffle.kernel import ConfigError, Failure, Plugin, State, Stuck, Target, suggest
from snaffle.support.tracebacks import describe
from snaffle.testing import leaks, traces
from snaffle.testing.scheduling import seeded_scheduler
from snaffle.testing.stage import Stage
from snaffle.testing.steps import Load, Step, Swap, Unload, Use

LIMIT = 60.0
"""Seconds for a setup, or a call that nothing upsets."""


@attrs.frozen(kw_only=True)
class Subject:
    """A plugin, with all that it takes to run it."""

    plugin: Target | str
    config: Any
    row: str | None
    """The row that it is in, or takes over."""
    open_stage: Callable[[Path], contextlib.AbstractAsyncContextManager[Stage]]
    """Gets a scratch folder."""
    grace: float


@attrs.define
class Findings:
    """What one sequence showed: its problems, and what else there is to try."""

    problems: list[str] = attrs.Factory(list)
    waits: int = 0
    """How often the last `Load` or `Use` waited."""
    actions: list[str] = attrs.Factory(list)
    providers: list[str] = attrs.Factory(list)
    tools: list[str] = attrs.Factory(list)


def run_trial(subject: Subject, steps: Sequence[Step], seed: int) -> Findings:
    """Run the steps. A trace counts only if a second run leaves it too, unlike that of a first import."""
    for _ in range(2):
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
            seeded_scheduler(seed),
            traces.watching(Path(folder, "tmp")) as left,
        ):
            findings = _run_in_thread(subject, steps, Path(folder))
        if findings.problems or not left:
            return findings
    findings.problems += [f"leaked {name}" for name in left]
    return findings


def _run_in_thread(subject: Subject, steps: Sequence[Step], folder: Path) -> Findings:
    """Use a daemon thread, because `trio.run` does not return while a leaked task refuses to end.

    Only the main thread can set a signal's handler, so this one does that for the plugin while it waits.
    """
    results: queue.SimpleQueue[outcome.Outcome[Findings] | Callable[[], None]] = queue.SimpleQueue()
    set_handler = signal.signal

    def set_for_plugin(*args: Any) -> Any:
        if threading.current_thread() is not thread:
            return set_handler(*args)
        answer: queue.SimpleQueue[outcome.Outcome[Any]] = queue.SimpleQueue()
        results.put(lambda: answer.put(outcome.capture(set_handler, *args)))
        return answer.get().unwrap()

    async def main() -> None:
        with mock.patch.object(signal, "signal", set_for_plugin):
            findings = await outcome.acapture(_Trial(subject).run, steps, folder)
        results.put(findings)

    def run() -> None:
        try:
            trio.run(main)
        except BaseException as error:
            results.put(outcome.Error(error))

    thread = threading.Thread(target=run, name="snaffle check", daemon=True)
    thread.start()
    deadline = time.monotonic() + LIMIT * (len(steps) + 2)
    while time.monotonic() < deadline:
        with contextlib.suppress(queue.Empty):  # It wakes often, to run the handlers of signals.
            if not callable(result := results.get(timeout=0.05)):
                findings = result.unwrap()
                thread.join(subject.grace)
                return findings
            result()
    return Findings(["it blocked the event loop"])


class _Waits(trio.abc.Instrument):
    """Counts the times that certain tasks stop to wait, and does something at one of them."""

    def __init__(self, counts: Callable[[trio.lowlevel.Task], bool], at: int, act: Callable[[], None]):
        self.counts, self.at, self.act, self.seen = counts, at, act, 0

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        if getattr(task.coro, "cr_frame", None) and self.counts(task):
            self.seen += 1
            if self.seen == self.at:
                self.act()


class _Trial:
    stage: Stage
    plugin: Plugin

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.found = Findings()
        self.first_load: Counter[tuple[str, str]] = Counter()

    async def run(self, steps: Sequence[Step], folder: Path) -> Findings:
        row, at_start = self.subject.row, leaks.in_process()
        async with self.subject.open_stage(folder) as self.stage:
            kernel = self.stage.kernel
            kernel.on(Failure, self._note)
            self.found.actions = list(self.stage.actions)
            if row:
                await self._take_row(row)
            without_it = leaks.in_kernel(kernel)
            await self._load_first(row)
            if len(steps) > 1 and steps[0] == Load():  # Done just now. Alone, it checks a second load.
                steps = steps[1:]
                await kernel.settle()
            for step in [*steps, Unload()]:
                try:
                    await self._take(step)
                except Exception as error:
                    self.found.problems.append(self.stage.mask(f'"{step}" raised {describe(error)}'))
                    await self._unload()
                    break
            await self._look_for_leaks(partial(leaks.in_kernel, kernel), without_it)
        # Only now, as a provider may rightly keep something open that it opened for the plugin.
        await self._look_for_leaks(leaks.in_process, at_start)
        return self.found

    async def _take_row(self, row: str) -> None:
        if row not in (rows := self.stage.tree.plugins):
            raise ConfigError(f'No enabled row has the id "{row}".{suggest(row, rows)}')
        self.plugin = rows[row]
        await self._unload()

    async def _load_first(self, row: str | None) -> None:
        target, config = self.subject.plugin, self.subject.config
        with trio.move_on_after(LIMIT) as waiting:
            if isinstance(target, str):
                await self.plugin.reload()
            elif row:
                await self.plugin.reload(target, config)
            else:
                self.plugin = await self.stage.kernel.load(target, config)
            await self.plugin.ready()
            if any(kind == "runs in" for kind, _ in self.plugin.holdings()):
                await self.plugin.children[0].ready()  # It has the needs of the plugin in the process.
        if waiting.cancelled_caught:
            raise Stuck(f"The setup did not end within {LIMIT:g} s. Give work that goes on to ctx.spawn().")
        self.first_load = self._registered()
        self.found.tools = [label for kind, label in self.first_load if kind == "tool"]
        self.found.providers = list(self._providers())

    async def _take(self, step: Step) -> None:
        match step:
            case Load():
                await self._unload()
                await self._load(step)
            case Use() if self.plugin.active:
                await self._use(step)
            case Swap() if provider := self._providers().get(step.provider):
                await provider.reload()
            case Unload():
                await self._unload()
        with trio.fail_after(LIMIT):
            await self.stage.kernel.settle()

    async def _load(self, step: Load) -> None:
        with trio.fail_after(LIMIT), self._counting(self._is_its_own, step.at, self.plugin.undo):
            await self.plugin.reload()
        if self.plugin.active and not step.at and (now := self._registered()) != (first := self.first_load):
            odd = ", ".join(f"{kind} {label}" for kind, label in (now - first) + (first - now))
            self.found.problems.append(f"a reload differs from the first load in: {odd}")

    async def _use(self, step: Use) -> None:
        scope, upset = trio.move_on_after(LIMIT), trio.Event()
        # Calls into a service need not be marked, so a provider may be in use wherever any task waits.
        provides = any(kind == "service" for kind, _ in self.plugin.holdings())

        def counts(task: trio.lowlevel.Task) -> bool:
            return provides or self._is_its_own(task) or self._is_entered(task)

        def act() -> None:
            upset.set()
            if step.upset == "cancel the caller":
                scope.cancel()
            elif step.upset == "unload it":
                self.plugin.undo()
            else:
                for provider in self._providers().values():
                    self.stage.kernel.submit("swap", provider.reload)

        try:
            with self._counting(counts, step.at, act), scope:
                await self.stage.actions[step.what]()
        except Exception:
            if not upset.is_set():
                raise
        finally:
            if self.stage.after_action:
                await self.stage.after_action()
        if scope.cancelled_caught and not (upset.is_set() and step.upset == "cancel the caller"):
            raise Stuck(f"It did not end within {LIMIT:g} s.")

    async def _unload(self) -> None:
        with contextlib.suppress(Stuck):  # It has been reported.
            await self.plugin.unload()
        await self.stage.kernel.settle()

    @contextlib.contextmanager
    def _counting(
        self, counts: Callable[[trio.lowlevel.Task], bool], at: int, act: Callable[[], None]
    ) -> Iterator[None]:
        trio.lowlevel.add_instrument(waits := _Waits(counts, at, act))
        try:
            yield
        finally:
            trio.lowlevel.remove_instrument(waits)
            self.found.waits = waits.seen

    def _family(self) -> list[Plugin]:
        return [self.plugin, *self.plugin.descendants()] if self.plugin.state is not State.REMOVED else []

    def _is_its_own(self, task: trio.lowlevel.Task) -> bool:
        return not leaks.holds_nursery(task) and self.stage.kernel.plugin_of(task) in self._family()

    def _is_entered(self, task: trio.lowlevel.Task) -> bool:
        return not leaks.holds_nursery(task) and not self.stage.kernel.plugins_in(task).isdisjoint(
            self._family()
        )

    def _providers(self) -> dict[str, Plugin]:
        providers = [each.provider(need.key) for each in self._family() for need in each.needs]
        providers = [provider for provider in providers if provider not in self._family()]
        return {provider.name: provider for provider in providers if provider and provider.parent}

    def _registered(self) -> Counter[tuple[str, str]]:
        held = [entry for plugin in self._family() for entry in plugin.holdings()]
        return Counter(entry for entry in held if entry[0] not in ("running", "cleanup"))

    def _note(self, failure: Failure) -> None:
        problem = f"{failure.plugin}, in its {failure.during}: {describe(failure.error)}"
        self.found.problems.append(self.stage.mask(problem))

    async def _look_for_leaks(self, take_stock: Callable[[], leaks.Stock], before: leaks.Stock) -> None:
        left = await leaks.left_over(take_stock, before, self.subject.grace)
        self.found.problems += [self.stage.mask(f"leaked {name}") for name in left]
