"""A kernel with a profile and patches loaded on it, ready to open agents."""

import logging
import os
import weakref
from collections.abc import (
    AsyncIterator,
    Callable,
    Collection,
    Coroutine,
    Generator,
    Iterable,
    Mapping,
    Sequence,
)
from contextlib import asynccontextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar, Unpack

import trio
from attrs import evolve

from snaffle.kernel import ConfigError, Failure, Kernel, PluginError, Target, open_kernel, suggest
from snaffle.kernel.registry import missing_members
from snaffle.kernel.tree import Tree
from snaffle.process.local import LocalProcesses
from snaffle.profiles import PROFILES
from snaffle.services.agents import Agent, AgentOptions, Agents
from snaffle.services.approval import ApprovalRequest, Approver, answering
from snaffle.services.credentials import ErrorMasker
from snaffle.services.host import Folders, Host, Notice
from snaffle.services.processes import Processes
from snaffle.services.roles import check_type
from snaffle.services.sessions import Sessions
from snaffle.services.tools import Tools
from snaffle.support.folders import workspace_folder
from snaffle.support.tracebacks import describe, mask_error, masking_errors

StrPath = str | os.PathLike[str]
A = TypeVar("A", bound=Agent)


class OpeningAgent(Coroutine[Any, Any, A]):
    """What `harness.agent()` returns. Await it, or use it in `async with` to have the agent closed.

    It is a whole coroutine, so `nursery.start_soon` and `asyncio.create_task` take it too.
    """

    def __init__(self, open: Callable[[], Coroutine[Any, Any, A]]) -> None:
        self._open = open

    @cached_property
    def _steps(self) -> Generator[Any, Any, A]:
        return self._open().__await__()

    def __await__(self) -> Generator[Any, Any, A]:
        return self._steps

    def send(self, value: Any) -> Any:
        return self._steps.send(value)

    def throw(self, *error: Any) -> Any:
        return self._steps.throw(*error)

    def close(self) -> None:
        self._steps.close()

    async def __aenter__(self) -> A:
        self._agent = await self._open()
        return self._agent

    async def __aexit__(self, *exception: object) -> None:
        with trio.CancelScope(shield=True):
            await self._agent.aclose()


class Harness:
    """A running Snaffle, as `open_harness` gives it. It opens agents, and has the kernel and its plugin tree.

    async with open_harness(model="deepseek") as harness:
        agent = await harness.agent()
        print((await agent.run("Hello")).text)
    """

    def __init__(self, kernel: Kernel, tree: Tree, model: str | None, mask: Callable[[str], str]) -> None:
        self.kernel = kernel
        self.tree = tree
        self._model = model
        self._mask = mask
        self._checked = weakref.WeakSet[type]()
        """The classes of agent that are known to be whole."""

    def mask(self, text: str) -> str:
        """Hide the secrets in an error's text before you show or store it. It needs no service to be up."""
        return self._mask(text)

    @property
    def tools(self) -> Tools:
        """The tools that all agents share."""
        return self.kernel.get(Tools)

    @property
    def sessions(self) -> Sessions:
        """The stored conversations."""
        return self.kernel.get(Sessions)

    def agent(self, **options: Unpack[AgentOptions]) -> OpeningAgent[Agent]:
        """Start a conversation, or resume `session`. `AgentOptions` says what each option means.

        `async with` closes it after the block. If awaited, it lasts until `aclose()` or the harness's end.
        """
        options["model"] = options.get("model") or self._model
        return OpeningAgent(lambda: self._open(options))

    async def _open(self, options: AgentOptions) -> Agent:
        agent = await self.kernel.get(Agents).open(**options)
        if type(agent) not in self._checked:
            if missing := missing_members(Agent, agent):
                provider = self.kernel.root.provider(Agents) or self.kernel
                raise PluginError(
                    f"{provider.name}: the {type(agent).__name__} that it opens as an Agent lacks {missing}."
                    ' To change only how a turn goes, provide a Loop on the row "agent-loop" instead, as'
                    " docs/swapping.md shows."
                )
            self._checked.add(type(agent))
        return agent


async def reopened(harness: Harness, agent: Agent, *, max_steps: int | None = None) -> Agent:
    """Return `agent`, or a new one on its session if reloading a service that it rests on has ended it."""
    await harness.tree.settled()
    if not agent.ctx.closed:
        return agent
    await agent.aclose()
    return await harness.agent(session=agent.id, create=True, model=agent.model, max_steps=max_steps)


def find_home(home: StrPath | None = None) -> Path:
    """Return the folder for Snaffle's state: `home`, or else `SNAFFLE_HOME`, or else the platform's."""
    if home := home or os.environ.get("SNAFFLE_HOME"):
        return Path(os.path.expanduser(home)).resolve()
    import platformdirs

    return platformdirs.user_data_path("snaffle")


def log_notice(notice: Notice) -> None:
    """Send a notice to the `snaffle` logger."""
    logging.getLogger("snaffle").log(logging.getLevelNamesMapping()[notice.level.upper()], "%s", notice.text)


def build_tree(
    kernel: Kernel,
    home: Path,
    profile: str,
    patches: Iterable[StrPath],
    model: str | None,
    base_url: str | None,
    overrides: Sequence[Mapping[str, Any]] = (),
    enable: Collection[str] = (),
    sandbox: str | None = None,
) -> Tree:
    """Put together what the options describe, without loading any of it."""
    if profile not in PROFILES:
        raise ConfigError(f'Unknown profile "{profile}".{suggest(profile, PROFILES)}')
    for name, given in {"patches": patches, "overrides": overrides, "enable": enable}.items():
        if isinstance(given, str | os.PathLike | Mapping):
            raise ConfigError(f"{name} takes a list. Put this one in [ ].")
    ids = [row.id for row in PROFILES["default"]]
    if unknown := [id for id in enable if id not in ids]:
        raise ConfigError(f'enable: no built-in row has the id "{unknown[0]}".{suggest(unknown[0], ids)}')
    changes = list(overrides)
    if model:
        changes.append({"id": "model", "config": {"default": model}})
    if base_url:
        if not model:
            raise ConfigError("A base URL needs a model to go with it, such as compatible/NAME.")
        changes.append({"id": "providers", "config": {model.partition("/")[0]: {"base_url": base_url}}})
    if sandbox:
        if not any(row.id == "sandbox" for row in PROFILES[profile]):
            raise ConfigError(f"The {profile} profile has no workspace tools, and so no sandbox mode to set.")
        changes.append({"id": "sandbox", "config": {"mode": sandbox}})
    files = [Path(patch) for patch in patches]
    # In the profile and not as an override, so that a patch can still turn them off.
    rows = [evolve(row, disabled=False) if row.id in enable else row for row in PROFILES[profile]]
    kernel.provide(Processes, processes := LocalProcesses())
    return Tree(kernel, rows, files, changes, home / "patch.yml", stand_in=processes.stand_in)


@asynccontextmanager
async def open_harness(
    *,
    profile: str = "default",
    plugins: Iterable[Target] = (),
    patches: Iterable[StrPath] = (),
    model: str | None = None,
    base_url: str | None = None,
    workspace: StrPath = ".",
    sandbox: str | None = None,
    home: StrPath | None = None,
    overrides: Sequence[Mapping[str, Any]] = (),
    on_notice: Callable[[Notice], None] = log_notice,
    approve: Approver | None = None,
    hot_reload: bool = False,
    enable: Collection[str] = (),
    allow_waiting: bool = False,
) -> AsyncIterator[Harness]:
    """Load the profile, the home patch, `patches`, `overrides` (a patch as data) and then `plugins`.

    Raises if any of them fails or, unless `allow_waiting`, waits for a service that nothing provides. Later
    failures and other news go to `on_notice`, by default the `snaffle` logger. `approve`, sync or async, is
    asked about each call that needs approval, and returns an `Answer` or a bool.

    `enable` turns on those of the profile's rows, such as `undo`, unless a patch turns them off.

    Secrets are masked in the notices, and in any error that leaves the block.
    """
    host = Folders(find_home(home), workspace_folder(workspace))
    check_type("plugins", plugins, Iterable, "a list")
    check_type("approve", approve, Callable | None, "a function, such as lambda request: True")
    check_type("on_notice", on_notice, Callable, "a function")

    def on_failure(failure: Failure) -> None:
        text = f"{failure.plugin}, in its {failure.during}: {describe(failure.error)}"
        kernel.emit(Notice(mask(text), "error"))

    async with open_kernel() as kernel:
        enable = [*enable, "hot-reload"] if hot_reload else enable
        tree = build_tree(kernel, host.home, profile, patches, model, base_url, overrides, enable, sandbox)
        mask, started = ErrorMasker(kernel), False
        kernel.on(Notice, lambda notice: on_notice(evolve(notice, text=mask(notice.text))))
        if approve:
            kernel.on(ApprovalRequest, answering(approve))
        kernel.provide(Host, host)
        kernel.provide(Tree, tree)
        try:
            await tree.apply()
            loaded = [await kernel.load(plugin) for plugin in plugins]
            if not allow_waiting:
                await tree.ready()
                for plugin in loaded:
                    await plugin.ready()
            for failure in kernel.errors:
                on_failure(failure)
            kernel.on(Failure, on_failure)
            started = True
            with masking_errors(mask):
                yield Harness(kernel, tree, model, mask)
            return
        except Exception as error:
            # The caller's own errors keep their class, so that the caller can still catch them.
            if (stand_in := mask_error(error, mask)) is error or started:
                raise
        raise stand_in
