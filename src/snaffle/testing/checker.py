"""`check_plugin`: chooses the sequences to put a plugin through, and shrinks one that goes wrong."""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import attrs
import hypothesis
import trio
from hypothesis import strategies as st

from snaffle.kernel import ConfigError, Target
from snaffle.kernel.tree import Row
from snaffle.kernel.tree.files import Files
from snaffle.kernel.tree.targets import prepare_process
from snaffle.testing.stage import Setting, open_kernel_stage
from snaffle.testing.steps import Load, Step, Swap, Unload, Use
from snaffle.testing.trial import Findings, Subject, run_trial

if TYPE_CHECKING:
    from snaffle.services.content import ToolCall
    from snaffle.services.processes import Verdict

MOST_WAITS = 50
"""In one setup or call. Where there are more, that many are picked at even intervals."""


class CheckFailed(AssertionError):
    """The plugin leaked something, or failed, after these steps."""

    def __init__(self, steps: Sequence[Step | str], problems: Sequence[str]) -> None:
        self.steps = [*steps, Unload()]
        self.problems = list(dict.fromkeys(problems))
        lines = [f"  {number}. {step}" for number, step in enumerate(self.steps, 1)]
        super().__init__("\n".join([*self.problems, "after these steps:", *lines]))


@attrs.frozen
class Report:
    """How much was tried on a plugin that passed."""

    sequences: int
    waits: int
    """The points in its setup and calls at which it was unloaded."""
    uncalled: tuple[str, ...]
    """Its tools that `calls` did not name."""


def check_plugin(
    plugin: Target | str | os.PathLike[str],
    config: Any = None,
    *,
    calls: Iterable[ToolCall] = (),
    exercise: Callable[[Any], Awaitable[object]] | None = None,
    replaces: str | None = None,
    plugins: Iterable[Target] = (),
    profile: str | None = "minimal",
    patches: Iterable[str | os.PathLike[str]] = (),
    overrides: Iterable[Mapping[str, Any]] = (),
    process: bool | Mapping[str, Any] = False,
    sequences: int = 20,
    grace: float = 3.0,
) -> Report:
    """Property-test a plugin's lifecycle, and raise `CheckFailed` with the shortest sequence that fails.

        check_plugin(apply, calls=[call("greet", name="Ada")])

    `plugin` is a module, a function, or a row's name such as a path. It runs for real, in a harness with a
    scratch home and workspace. It is used by a turn, by each of `calls`, and by `exercise`. `sequences`
    random ones follow the systematic ones, and a leak is what is still there after `grace` seconds.

    `process` is the row's key of that name, for a plugin that is given by name. The checker then runs
    again inside such a process, to see the leaks there, unless it needs `plugins`, which cannot cross.

    With `profile=None` it runs in a bare kernel, and no agent module is imported. `exercise` then gets the
    kernel in place of the harness.
    """
    calls, patches, overrides = list(calls), list(patches), list(overrides)
    rows: Sequence[Row] = ()
    open_stage = open_kernel_stage
    if profile is not None:
        from snaffle.profiles import PROFILES
        from snaffle.testing.harness_stage import open_harness_stage

        rows, open_stage = PROFILES.get(profile, ()), functools.partial(open_harness_stage, profile, calls)
    elif calls:
        raise ConfigError("A bare kernel has no tools to call. Give a profile, or use `exercise`.")
    if isinstance(plugin, os.PathLike):
        plugin = os.path.abspath(plugin)
    elif isinstance(plugin, ModuleType) and any(row.name == plugin.__name__ for row in rows):
        plugin = plugin.__name__
    row, changes = _place(plugin, config, replaces, rows) if isinstance(plugin, str) else (replaces, [])
    if process:
        if not isinstance(plugin, str):
            raise ConfigError("A plugin in a process is given by its path or its module's name.")
        changes.append({"id": row, "process": process})
    setting = Setting(
        plugins=list(plugins), patches=list(patches), overrides=[*overrides, *changes], exercise=exercise
    )
    subject = Subject(
        plugin=plugin, config=config, row=row, open_stage=functools.partial(open_stage, setting), grace=grace
    )
    # Cached, so that Hypothesis sees one verdict for one sequence even where real time plays a part.
    trial = functools.cache(functools.partial(run_trial, subject))

    def expect_clean(*steps: Step) -> Findings:
        if (findings := trial(steps, 0)).problems:
            raise CheckFailed(steps, findings.problems)
        return findings

    loaded = expect_clean(Load())
    if process and not setting.plugins:
        options: dict[str, Any] = {
            "calls": calls,
            "replaces": replaces,
            "profile": profile,
            "overrides": overrides,
        }
        options |= {"patches": [*map(os.path.abspath, patches)], "sequences": sequences, "grace": grace}
        if (verdict := trio.run(_check_inside, subject, options)).problems:
            raise CheckFailed(verdict.steps[:-1], verdict.problems)
    actions = loaded.actions
    swaps: list[Step] = [Swap(name) for name in loaded.providers]
    loads = [Load(at) for at in _spread(loaded.waits)]
    uses = [Use(what, at) for what in actions for at in _spread(expect_clean(Load(), Use(what)).waits)]
    for load in loads:
        expect_clean(load)
    for step in [*uses, *swaps]:
        expect_clean(Load(), step)

    upsets = [
        attrs.evolve(use, upset=how) for use in uses for how in ("cancel the caller", "swap its providers")
    ]
    kinds: list[Sequence[Step]] = [[Load()], [*map(Use, actions)], [Unload()], swaps, loads, uses, upsets]
    if failing := _search([kind for kind in kinds if kind], trial, sequences):
        raise CheckFailed(failing[0], trial(*failing).problems)
    uncalled = tuple(name for name in loaded.tools if all(call.name != name for call in calls))
    return Report(trial.cache_info().currsize, len(loads) + len(uses), uncalled)


async def _check_inside(subject: Subject, options: dict[str, Any]) -> Verdict:
    from snaffle.process.local import LocalProcesses  # It imports the agent's modules.

    processes = LocalProcesses()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        async with subject.open_stage(Path(folder)) as stage:
            [row] = [row for row in stage.tree.rows if row.id == subject.row]
            await stage.tree.plugins[row.id].unload()
            program = prepare_process(row, processes.stand_in, Files(), None, ()).program
            assert program
            return await processes.check(stage.kernel, program, **options)


def _place(
    name: str, config: Any, replaces: str | None, rows: Sequence[Row]
) -> tuple[str, list[dict[str, Any]]]:
    """Return the id of the row for a plugin that is given by name, and the patch that puts it there."""
    change = {"config": config} if config else {}
    if replaces:
        return replaces, [{"id": replaces, "name": name, **change}]
    for row in rows:
        if row.name == name:
            return row.id, [{"id": row.id, "disabled": False, **change}]
    return "plugin", [{"insert": [{"id": "plugin", "name": name, **change}]}]


def _search(
    kinds: Sequence[Sequence[Step]], trial: Callable[[tuple[Step, ...], int], Findings], sequences: int
) -> tuple[tuple[Step, ...], int] | None:
    """Return the simplest failing sequence that Hypothesis finds, with its seed for the scheduler."""
    steps = st.lists(st.one_of([st.sampled_from(kind) for kind in kinds]), min_size=1, max_size=8)
    cases = st.tuples(steps.map(lambda rest: (Load(), *rest)), st.integers(0, 255))
    if not sequences:
        return None
    settings = hypothesis.settings(
        max_examples=sequences,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
    )
    try:
        return hypothesis.find(cases, lambda case: bool(trial(*case).problems), settings=settings)
    except hypothesis.errors.NoSuchExample:
        return None


def _spread(waits: int) -> list[int]:
    picked = min(waits, MOST_WAITS)
    return [1 + index * waits // picked for index in range(picked)]
