"""Turns a confinement into bubblewrap's arguments."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from snaffle.plugins.workspace.shell import seccomp, stand_ins
from snaffle.services.shell import Confinement, Protected
from snaffle.support.descriptors import opened

TMP = Path("/tmp")
_ISOLATION = ("--unshare-all", "--die-with-parent", "--cap-drop", "ALL")


class Plan:
    """The mounts of one sandbox. `stack` holds their descriptors and stand-ins until the command ends."""

    def __init__(
        self, stack: contextlib.ExitStack, workspace: Path, confinement: Confinement, temp: Path | None
    ):
        self.descriptors: list[int] = []
        self._stack, self._workspace = stack, workspace
        self._mounts: list[tuple[Path, list[str]]] = []
        self._covers: list[Path] = []
        """Empty folders that become read-only once all that goes in them is mounted."""

        self._mount(Path("/"), "--ro-bind", "/")
        self._mount(Path("/dev"), "--dev")
        self._mount(Path("/proc"), "--proc")
        hidden = [path for path in _outermost(confinement.hidden, workspace) if os.path.exists(path)]
        if temp:
            shown = self._replace_tmp(temp)
            hidden = [path for path in hidden if not _under(path, [TMP]) or _under(path, shown)]
        inside = [path for path in hidden if path.is_relative_to(workspace)]
        guarded = _anchors(confinement.protected, workspace, inside) if confinement.writable else {}
        self._mount_workspace(confinement.writable, [*guarded, *inside])
        for path, content in guarded.items():
            if (descriptor := stack.enter_context(stand_ins.held(path, content))) is not None:
                self._mount(path, "--ro-bind-fd", self._passed(descriptor))
        for path in hidden:
            if path.is_dir():
                self._cover(path)
            else:
                self._mount(path, "--ro-bind", os.devnull)

    def arguments(self, cwd: Path) -> list[str]:
        rules = os.memfd_create("seccomp")
        self._stack.callback(os.close, rules)
        os.pwrite(rules, seccomp.program(seccomp.MACHINES[os.uname().machine]), 0)
        mounts = sorted(self._mounts, key=lambda mount: len(mount[0].parts))
        return [
            *_ISOLATION,
            *(word for _, words in mounts for word in words),
            *(word for path in self._covers for word in ("--remount-ro", str(path))),
            *("--seccomp", self._passed(rules), "--chdir", str(cwd), "--"),
        ]

    def _mount_workspace(self, writable: bool, fixed: Iterable[Path]) -> None:
        """A folder that is a mount point cannot be moved or removed, even if that mount is covered up.

        So the folders that lead to `fixed` get such mounts. Plain binds would hold them as well, but would
        make every rename across them fail.
        """
        workspace = self._workspace
        leading = {folder for path in fixed for folder in path.parents if workspace in folder.parents}
        self._bind(workspace, writable)
        if writable and leading:
            for folder in sorted(leading, reverse=True):
                self._mounts.append((workspace, ["--tmpfs", str(folder)]))
            self._bind(workspace, writable)

    def _replace_tmp(self, temp: Path) -> list[Path]:
        """Return what stays visible of the real /tmp: the workspace, and toolchains that are on the PATH."""
        self._mount(TMP, "--bind", str(temp))
        toolchains = [path for path in _toolchains() if not _under(path, [self._workspace])]
        shown = [*toolchains, self._workspace]
        # Mount points go in a folder of their own, not in one that an earlier command could have rigged.
        for top in {Path(*path.parts[:3]) for path in shown if TMP in path.parents}.difference(shown):
            self._cover(top)
        for path in toolchains:
            self._bind(path, writable=False)
        return shown

    def _bind(self, path: Path, writable: bool) -> None:
        descriptor = self._stack.enter_context(opened(path))
        self._mount(path, "--bind-fd" if writable else "--ro-bind-fd", self._passed(descriptor))

    def _cover(self, path: Path) -> None:
        self._mount(path, "--tmpfs")
        self._covers.append(path)

    def _mount(self, path: Path, *how: str) -> None:
        self._mounts.append((path, [*how, str(path)]))

    def _passed(self, descriptor: int) -> str:
        self.descriptors.append(descriptor)
        return str(descriptor)


def _anchors(protected: Sequence[Protected], workspace: Path, hidden: list[Path]) -> dict[Path, bytes | None]:
    """Return what to mount read-only: each path or, if it cannot be reached, the name that is in the way."""
    anchors: dict[Path, bytes | None] = {}
    for each in sorted(protected, key=lambda each: each.path):
        if not each.path.is_relative_to(workspace) or _under(each.path, hidden):
            continue
        way = [path for path in reversed(each.path.parents) if workspace in path.parents]
        anchor = next((path for path in way if not os.path.isdir(path)), each.path)
        if anchors.keys().isdisjoint([anchor, *anchor.parents]):
            anchors[anchor] = each.stand_in if anchor == each.path else None
    return anchors


def _outermost(paths: Sequence[Path], workspace: Path) -> list[Path]:
    """Leave out what another of them hides already."""
    others = {path for path in paths if path not in workspace.parents}
    return [path for path in sorted(set(paths)) if others.isdisjoint(path.parents)]


def _toolchains() -> Iterator[Path]:
    for folder in {Path(os.path.realpath(entry)) for entry in os.get_exec_path() if os.path.isabs(entry)}:
        if TMP in folder.parents and folder.is_dir():
            yield folder.parent if folder.name == "bin" and folder.parent != TMP else folder


def _under(path: Path, folders: Iterable[Path]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)
