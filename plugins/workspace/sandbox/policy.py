"""Judges what tools claim that they will do, by the mode."""

import contextlib
import functools
import re
import weakref
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import Literal, get_args

import attrs
import trio

from snaffle.kernel import Context, Handle, Service
from snaffle.kernel.tree import Tree
from snaffle.plugins.workspace.sandbox import checkouts, path_rules, places
from snaffle.plugins.workspace.sandbox.nested import Inspection
from snaffle.plugins.workspace.sandbox.repositories import Layout, Repositories, Scan
from snaffle.services.agents import Agent
from snaffle.services.fs import Fs
from snaffle.services.host import Host, Notice, RunsOutside
from snaffle.services.modes import is_planning, lineage
from snaffle.services.sandbox import Claim, Reads, Runs, Writes, covering
from snaffle.services.sessions import Deleted
from snaffle.services.shell import Confinement, PrivateTmp, Protected, Shell
from snaffle.services.tools import Ask, Call, Deny, Match, Matcher, PreExecute, Tool, ToolError

Mode = Literal["read-only", "workspace-write", "full"]

MAX_PATH = 4096
_MAX_TMP_LINKS = 8
_FRESH = 0.1
"""Seconds for which a command may start under the guard that it was judged by."""
_TRY_INSIDE = "Send the same command again without unsandboxed: most commands work in the sandbox."
_WHOLE_TREE_GIT = [
    *(f"git {verb} *" for verb in ("checkout", "switch", "merge", "rebase", "pull", "cherry-pick", "revert")),
    *("git stash", "git stash pop *", "git stash apply *", "git stash -*", "git reset --hard *"),
]
"""These change files all over a repository, and go on after one that they cannot write."""
_WHOLE_TREE_VERB = re.compile(r"\bgit (checkout|switch|merge|rebase|pull|cherry-pick|revert|stash|reset)\b")
_LOCAL_GIT = re.compile(r"\bgit (checkout( \S+)? -- |(checkout -b|switch -c) \S+\s*(?=$|[;&]))")


@attrs.frozen
class Config:
    """The settings of the `sandbox` row."""

    mode: Mode = "workspace-write"
    hidden: tuple[str, ...] = ()
    """Files and folders to hide, beside the usual places for credentials."""
    unsandboxed: tuple[str, ...] = ()
    """Patterns of the commands that may leave the sandbox without a question."""


@attrs.frozen
class _Guard:
    protected: list[Protected]
    loose: list[Path]
    """Links on the way to something protected or hidden. No mount can hold a link in place."""
    scan: Scan
    git_folders: list[Path]
    hidden: Sequence[Path]
    made_at: float = attrs.Factory(trio.current_time)


class Policy(Service):
    """Implements `Sandbox`, whose docstrings say what each method does."""

    gate_methods = ()

    def __init__(
        self,
        ctx: Context,
        config: Config,
        host: Host,
        fs: Fs,
        shell: Shell,
        tmp: PrivateTmp | None,
        tree: Tree | None,
    ) -> None:
        super().__init__(ctx)
        self._own, self._config = ctx, config
        self._host, self._fs, self._shell, self._tree = host, fs, shell, tree
        self._repositories, self._tmp = Repositories(fs, shell), tmp
        self._made: set[Path] = set()
        """The `.git` folders that commands have made."""
        self._running: dict[object, dict[Path, object]] = {}
        """For each running command, all the folders that any command has made or moved since it started."""
        own = [str(host.home / name) for name in ("", "credentials.json", "mcp-oauth")]
        self._secrets = (*own, *places.CREDENTIALS, *config.hidden)
        self._judged: dict[Path, _Guard] = {}
        """The latest guard by workspace, unless a command has been running since work on it began."""
        self._claims: dict[Tool | None, Callable[[Call], Claim]] = {}
        self._located: dict[int, dict[str, Path]] = {}
        """By a call's trace, which the copies of one call share."""
        ctx.on(Deleted, self._free_tmp)

    def judge_calls(self) -> None:
        """Begin to judge the calls of watched tools. Until then it only confines, and is no policy."""
        self._own.on(PreExecute, self._judge)

    def watch(self, tool: Tool, claim: Callable[[Call], Claim]) -> Handle:
        handle = self.owner.register(lambda: self._claims.pop(tool), "claim", tool.name)
        self._claims[tool] = claim
        return handle

    def workspace(self, call: Call) -> Path:
        return call.agent.workspace if call.agent else self._host.workspace

    def locate(self, call: Call, path: str) -> Path:
        if "\0" in path or len(path) > MAX_PATH:
            raise ToolError(f"A path has at most {MAX_PATH} characters, and no NUL among them.")
        if (key := id(call.trace)) not in self._located:
            self._located[key] = {}
            weakref.finalize(call.trace, self._located.pop, key)
        if path not in (known := self._located[key]):
            known[path] = self._resolve(call, path)
        return known[path]

    def match(self, call: Call, path: str, patterns: Sequence[str]) -> Match:
        return path_rules.match(self._fs, self.workspace(call), path, self.locate(call, path), patterns)

    def mode(self, agent: Agent | None) -> Mode:
        """A session's choice gives way to a stricter mode that has been configured since."""
        configured = self._config.mode
        if not agent:
            return configured
        if is_planning(agent):
            return "read-only"
        *_, root = lineage(agent)
        chosen = root.session.history.mode
        modes: tuple[Mode, ...] = get_args(Mode)
        in_play = {chosen.sandbox} if chosen.configured == configured else {chosen.sandbox, configured}
        return next((mode for mode in modes if mode in in_play), configured)

    async def runs_read_only(self, call: Call) -> bool:
        """Only a new command is. What is typed to a running one has the rights that it started with."""
        claim = self._claims[call.tool](call) if call.tool in self._claims else None
        if not isinstance(claim, Runs) or claim.unconfined or "command" not in call.arguments:
            return False
        return self.mode(call.agent) == "read-only" and not await self._shell.cannot_confine()

    def hidden(self, workspace: Path, agent: Agent | None = None) -> Sequence[Path]:
        return () if self.mode(agent) == "full" else self.secrets(workspace)

    def secrets(self, workspace: Path) -> Sequence[Path]:
        return [self._fs.resolve(path, workspace) for path in self._secrets]

    @contextlib.asynccontextmanager
    async def confined(self, call: Call, claim: Reads | Runs) -> AsyncIterator[Confinement | None]:
        workspace, temp = self.workspace(call), _tmp_name(call)
        if (
            (self.mode(call.agent) == "full" and claim != Runs(always_confined=True))
            or claim == Runs(unconfined=True)
            or await self._shell.cannot_confine()
        ):
            yield None
        elif isinstance(claim, Reads):
            yield Confinement(
                hidden=self.secrets(workspace), temp=temp if self._in_tmp(call, claim.path) else None
            )
        # Nobody can be asked about what is no tool's call, such as a plugin's process.
        elif self.mode(call.agent) == "read-only" or (
            not call.tool and await self._judge_confined(workspace)
        ):
            yield Confinement(hidden=self.secrets(workspace), temp=temp)
        else:
            async with self._writing(call, workspace) as confinement:
                yield confinement

    @contextlib.asynccontextmanager
    async def _writing(self, call: Call, workspace: Path) -> AsyncIterator[Confinement]:
        """Confine a command that may write, and look after the repositories that appear while it runs."""
        running, foreign = trio.CancelScope(), list[Path]()
        made = self._running[running] = {}
        with contextlib.ExitStack() as stack:
            stack.callback(self._running.pop, running)
            guard, self._judged = self._judged.get(workspace), {}
            if not guard or trio.current_time() > guard.made_at + _FRESH:
                guard = await self._guard(workspace)
            confinement = Confinement(
                True, guard.protected, guard.hidden, _tmp_name(call), guard.git_folders, self._note_folder
            )
            inspection = Inspection(
                self._fs,
                self._shell,
                self._repositories,
                workspace,
                confinement,
                guard.scan,
                made,
                functools.partial(self._in_tmp, call),
            )

            async def watch() -> None:
                with watching, contextlib.suppress(OSError):
                    foreign.append(await inspection.wait_for_users_repository())
                    running.cancel()

            watching = trio.CancelScope()
            self._own.spawn(watch)
            try:
                with running:
                    yield confinement
            finally:
                watching.cancel()
                with trio.CancelScope(shield=True):
                    for report in await inspection.disarm():
                        self._own.emit(Notice(report, "warning"))
                        if call.agent:
                            call.agent.inject(report, self._own.name)
        if running.cancelled_caught:
            raise ToolError(
                f"The sandbox ended this command, as the repository {foreign[0]} appeared while it ran,"
                " and could not be kept from it. Run the command again."
            )

    def _note_folder(self, path: Path) -> None:
        for made in self._running.values():
            made[path] = object()
        if path.name == ".git":
            self._made.add(path)

    def _resolve(self, call: Call, path: str) -> Path:
        """Resolve a path as a command would, for which /tmp is the session's own."""
        workspace = self.workspace(call)
        if not self._tmp or self.mode(call.agent) == "full":
            return self._fs.resolve(path, workspace)
        name, place = _tmp_name(call), Path(path)
        if place.is_absolute() and ".." not in place.parts:  # The real /tmp's links must play no part.
            path = str(self._tmp.locate(name, place, workspace))
        for _ in range(_MAX_TMP_LINKS):
            place = self._fs.resolve(path, workspace)
            if (moved := self._tmp.locate(name, place, workspace)) == place:
                return place
            path = str(moved)
        raise ToolError(f"{path} has a link that loops.")

    def _in_tmp(self, call: Call, path: Path) -> bool:
        return self._tmp is not None and self._tmp.holds(_tmp_name(call), path)

    def _free_tmp(self, event: Deleted) -> None:
        """A /tmp outlasts its agent, which the web UI closes between turns."""
        if self._tmp and not self._own.closed:
            self._own.spawn(self._tmp.free, event.session)

    async def _judge(self, event: PreExecute) -> Ask | Deny | None:
        call = event.call
        if self.mode(call.agent) == "full" or call.tool not in self._claims:
            return None
        workspace = self.workspace(call)
        try:
            return await self._judge_claim(call, self._claims[call.tool](call), workspace)
        except FileNotFoundError:
            if await self._fs.kind(workspace):
                raise
            return Deny(f"The workspace {workspace} no longer exists. Restore it, or start a new session.")

    async def _judge_claim(self, call: Call, claim: Claim, workspace: Path) -> Ask | Deny | None:
        match claim:
            case Runs(unconfined, folder):
                return await self._judge_command(call, unconfined, folder or workspace)
            case Reads(path) | Writes(path) if (
                self._in_tmp(call, path) and self.mode(call.agent) != "read-only"
            ):
                return None
            case Reads(path) if self._in_tmp(call, path):
                return None
            case Reads(path) | Writes(path) if place := covering(path, self.secrets(workspace), workspace):
                return Deny(f"{path} is hidden, as {place} may hold secrets.")
            case Reads(path) if not path.is_relative_to(workspace):
                return await self._judge_read(workspace, path)
            case Writes(path):
                return await self._judge_write(call, workspace, path)
        return None

    async def _judge_command(self, call: Call, unconfined: bool, folder: Path) -> Ask | Deny | None:
        workspace, waivable = self.workspace(call), self.mode(call.agent) != "read-only"
        if why := await self._shell.cannot_confine():
            return Ask(f"There is no sandbox, as {why}. It would run in {folder} with full access.", waivable)
        matcher = call.tool and call.tool.matchers.get("command")
        if not unconfined:
            if self.mode(call.agent) != "workspace-write":
                return None
            if matcher and await self._would_half_succeed(call, matcher):
                return Deny(
                    "The workspace is only a part of its repository, and this would change files in the rest."
                    " Ask to leave the sandbox with unsandboxed=true."
                )
            return await self._judge_checkouts(call, folder) or await self._judge_confined(workspace)
        # An allow rule is not enough: whoever allows `pytest *` does not mean it to leave the sandbox.
        if waivable and matcher and matcher(call, self._config.unsandboxed) == "all":
            return None
        return Ask(
            f"It asks to run outside the sandbox, in {folder}, with full access.", otherwise=_TRY_INSIDE
        )

    async def _would_half_succeed(self, call: Call, matcher: Matcher) -> bool:
        line = str(call.arguments.get("command", ""))
        if "git" not in line or len(_LOCAL_GIT.findall(line)) == len(_WHOLE_TREE_VERB.findall(line)):
            return False
        return matcher(call, _WHOLE_TREE_GIT) in ("all", "some") and await self._repositories.is_subfolder(
            self.workspace(call)
        )

    async def _judge_checkouts(self, call: Call, folder: Path) -> Deny | None:
        workspace = self.workspace(call)
        if not (changes := checkouts.changes(str(call.arguments.get("command", "")), folder)):
            return None
        guard = await self._guard(workspace)
        tops = {marker.parent for marker in guard.scan.markers if marker.name == ".git"}
        guarded = [*(each.path for each in guard.protected), *guard.hidden]
        for change in changes:
            if file := await checkouts.in_the_way(self._shell, workspace, change, tops, guarded):
                return Deny(
                    f"Git would have to change {file}, which the sandbox keeps from it, so nothing ran."
                    " Ask to leave the sandbox with unsandboxed=true."
                )
        return None

    async def _judge_confined(self, workspace: Path) -> Ask | None:
        """Ask wherever the sandbox cannot keep what is protected or hidden as it is."""
        if (home := self._fs.resolve("~", workspace)).is_relative_to(workspace):
            gap = f"adding a start-up file to your home folder, {home}. A narrower workspace would"
        elif links := (await self._guard(workspace)).loose:
            gap = (
                f"replacing the link {links[0]}, which leads to something protected or hidden."
                " Naming its target directly would"
            )
        else:
            return None
        reason = f"The sandbox cannot keep a command from {gap} avoid this question."
        return Ask(reason, unless_allowed=True, covers=f"sandboxed commands in {workspace}")

    async def _judge_read(self, workspace: Path, path: Path) -> Ask:
        covers = f"reading {path}"
        with contextlib.suppress(OSError):  # The tool will say what is wrong.
            covers += " and all that is in it" if await self._fs.kind(path) == "folder" else ""
        return _outside(workspace, path, covers)

    async def _judge_write(self, call: Call, workspace: Path, path: Path) -> Ask | Deny | None:
        if self.mode(call.agent) == "read-only":
            return Deny(f"The mode is read-only, so {path} cannot be changed.")
        *_, named = await self._survey(workspace)
        protected = [self._fs.resolve(each.path, workspace) for each in named]
        home = self._fs.resolve("~", workspace)
        if path.is_relative_to(home) and (names := path.relative_to(home).parts) and names[0].startswith("."):
            protected += {home / names[0]} - {workspace}  # It need not exist yet.
        if covering(path, protected, workspace) or await self._repositories.holds(path):
            return Ask(f"{path} is protected: what it holds can later run outside the sandbox.")
        if not path.is_relative_to(workspace):
            return _outside(workspace, path, f"changing {path}")
        return None

    async def _survey(self, workspace: Path) -> tuple[Scan, Layout, set[Protected]]:
        """Return the workspace's repositories, and all that is protected, by the paths that name it."""
        scan = await self._repositories.scan(workspace)
        layout = await self._repositories.layout(workspace, scan.markers, self._made)
        self._own.emit(outside := RunsOutside(list(self._tree.files() if self._tree else ())))
        named = {
            Protected(self._host.home),
            *places.loaded(outside.paths, self._own.kernel.plugins()),
            *await places.dotfiles(self._fs, workspace),
            *layout.protected,
        }
        return scan, layout, named

    async def _guard(self, workspace: Path) -> _Guard:
        judged = {} if self._running else self._judged
        scan, layout, named = await self._survey(workspace)
        protected = {attrs.evolve(each, path=self._fs.resolve(each.path, workspace)) for each in named}
        paths = (*self._secrets, *(str(each.path) for each in named))
        links = {link for path in paths for link in self._fs.links(path, workspace)}
        fixed = [each.path for each in protected]
        loose = [link for link in links if workspace in link.parents and not covering(link, fixed, workspace)]
        ordered = sorted(protected, key=lambda each: (each.path, each.stand_in is None))
        # A submodule's or a worktree's folder is writable, though what holds them all is protected.
        holders = {folder / name for folder in layout.git_folders for name in ("modules", "worktrees")}
        hidden = self.secrets(workspace)
        closed = [*(path for path in fixed if path not in holders), *hidden]
        writable = [
            path for path in dict.fromkeys(layout.git_folders) if not covering(path, closed, workspace)
        ]
        judged[workspace] = _Guard(ordered, sorted(loose), scan, writable, hidden)
        return judged[workspace]


def _outside(workspace: Path, path: Path, covers: str) -> Ask:
    name = path.name or "."
    return Ask(
        f"{path} is outside the workspace {workspace}.",
        unless_allowed=True,
        covers=covers,
        otherwise=f'If you meant the workspace, call again with a relative path, such as "{name}".',
    )


def _tmp_name(call: Call) -> str:
    """A session shares its /tmp with its subagents."""
    return [*lineage(call.agent)][-1].id if call.agent else ""
