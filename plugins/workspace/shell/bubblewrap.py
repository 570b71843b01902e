"""Turns a confinement into the command line of bubblewrap, which runs the command under the warden."""

import contextlib
import marshal
import os
import socket
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from snaffle.plugins.workspace.shell import seccomp, stand_ins
from snaffle.plugins.workspace.shell.temps import TMP, toolchains, top_folder
from snaffle.plugins.workspace.shell.warden import landlock, linux, sockets
from snaffle.services.shell import Confinement, Protected
from snaffle.support.descriptors import opened

_ISOLATION = ("--unshare-all", "--die-with-parent", "--cap-drop", "ALL")
_MFD_CLOEXEC = 1
_WARDEN = Path("/dev/.snaffle/warden")
_START_WARDEN = f"import sys; sys.path.append('{_WARDEN.parent}'); import warden; warden.main()"


class Plan:
    """The mounts of one sandbox. `stack` holds their descriptors and stand-ins until the command ends.

    The process must be given `descriptors`. Its stdin and stdout, be they pipes or a terminal, pass through.
    """

    def __init__(
        self, stack: contextlib.ExitStack, workspace: Path, confinement: Confinement, temp: Path | None
    ):
        self.descriptors: list[int] = []
        self._stack, self._confinement = stack, confinement
        self._mounts: list[tuple[Path, list[str]]] = []
        self._covers: list[Path] = []
        """Empty folders that become read-only once all that goes in them is mounted."""

        self._mount(Path("/"), "--ro-bind", "/")
        self._mount(Path("/dev"), "--dev")
        self._mount(Path("/proc"), "--proc")
        roots = [workspace, *confinement.git_folders]
        self._open = [*roots, Path("/dev"), Path("/proc"), *([TMP, temp] if temp else [])]
        self._hidden = _outermost(confinement.hidden, workspace)
        if temp:
            shown = self._replace_tmp(temp, roots)
            self._hidden = [path for path in self._hidden if not _under(path, [TMP]) or _under(path, shown)]
        present = [path for path in self._hidden if os.path.exists(path)]
        inside = [path for path in present if _under(path, roots)]
        anchors = _anchors(confinement.protected, roots, inside) if confinement.writable else {}
        self._guarded: list[Path] = []
        for root in sorted(roots):
            # A git folder in the workspace needs a mount of its own only if it is in something read-only.
            if root == workspace or not _under(root, [workspace]) or _under(root, anchors):
                self._mount_root(root, confinement.writable, [*anchors, *inside])
        for path, content in anchors.items():
            if (descriptor := stack.enter_context(stand_ins.held(path, content))) is not None:
                self._mount(path, "--ro-bind-fd", self._passed(descriptor))
                self._guarded.append(path)
        for path in present:
            if path.is_dir():
                self._cover(path)
            else:
                self._mount(path, "--ro-bind", os.devnull)

    def alone(self, cwd: Path) -> list[str]:
        """Return bubblewrap's arguments for a trusted program, which needs no warden."""
        return [*self._arguments(cwd), "--"]

    def with_warden(self, cwd: Path, environment: Mapping[str, str], git: str, reports: int) -> list[str]:
        """Return bubblewrap's arguments. The warden writes the command's folders to the pipe `reports`."""
        machine, confinement = seccomp.MACHINES[os.uname().machine], self._confinement
        handed, guard_sockets = (
            dict(machine.folders if confinement.on_folder else {}),
            landlock.guards_sockets(),
        )
        unix_kinds = [*seccomp.CONNECTED, socket.SOCK_DGRAM] if guard_sockets else []
        if not guard_sockets and sockets.possible():
            handed, unix_kinds = handed | machine.addresses, [*seccomp.CONNECTED]
        orders = {
            "environment": dict(environment),
            "protected": list(map(str, self._guarded)),
            "hidden": list(map(str, self._hidden)),
            "open": list(map(str, self._open)),
            "guard_sockets": guard_sockets,
            "filter": seccomp.handing_over(handed.values()) if handed else b"",
            "calls": {"seccomp": machine.seccomp, **machine.folders, **machine.addresses},
            "configs": self._configs() if git else {},
            "git": git,
            "reports": int(self._passed(reports)),
        }
        self._mount(_WARDEN, "--ro-bind", str(Path(landlock.__file__).resolve().parent))
        python = [os.path.realpath(sys.executable), "-I", "-S", "-c", _START_WARDEN]
        arguments = self._arguments(cwd, unix_kinds)
        return [*arguments, "--as-pid-1", "--", *python, self._data(marshal.dumps(orders))]

    def _arguments(self, cwd: Path, unix_kinds: Sequence[int] = ()) -> list[str]:
        rules = seccomp.refusing(seccomp.MACHINES[os.uname().machine], unix_kinds)
        mounts = sorted(self._mounts, key=lambda mount: len(mount[0].parts))
        return [
            *_ISOLATION,
            *(word for _, words in mounts for word in words),
            *(word for path in self._covers for word in ("--remount-ro", str(path))),
            *("--seccomp", self._data(rules), "--chdir", str(cwd)),
        ]

    def _configs(self) -> dict[str, int]:
        """Open the repositories' config files, so that the warden can save harmless changes."""
        configs = {}
        for folder in self._confinement.git_folders:
            with contextlib.suppress(OSError), opened(folder) as handle:
                descriptor = os.open("config", os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=handle)
                self._stack.callback(os.close, descriptor)
                configs[str(folder / "config")] = int(self._passed(descriptor))
        return configs

    def _mount_root(self, root: Path, writable: bool, fixed: Iterable[Path]) -> None:
        """A folder that is a mount point cannot be moved or removed, even if that mount is covered up.

        So the folders that lead to `fixed` get such mounts. Plain binds would hold them as well, but would
        make every rename across them fail.
        """
        leading = {folder for path in fixed for folder in path.parents if root in folder.parents}
        self._bind(root, writable)
        if writable and leading:
            for folder in sorted(leading, reverse=True):
                self._mounts.append((root, ["--tmpfs", str(folder)]))
            self._bind(root, writable)

    def _replace_tmp(self, temp: Path, roots: list[Path]) -> list[Path]:
        """Return what stays visible of the real /tmp: the roots, and the toolchains."""
        self._mount(TMP, "--bind", str(temp))
        self._mount(temp, "--bind", str(temp))  # The file tools call it by this name.
        # In a repository's subfolder or a linked worktree, git needs to see the rest of the repository.
        above = [root.parent for root in roots if root.name == ".git" and TMP in root.parent.parents]
        asked = [path for path in self._confinement.shown if TMP in path.parents]
        visible = [path for path in {*toolchains(), *above, *asked} if not _under(path, roots)]
        shown = [*visible, *roots]
        # Mount points go in a folder of their own, not in one that an earlier command could have rigged.
        for top in {top_folder(path) for path in (*shown, temp) if TMP in path.parents}.difference(shown):
            self._cover(top)
        for path in visible:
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

    def _data(self, data: bytes) -> str:
        # Some builds of Python, such as conda's, have no `os.memfd_create`.
        descriptor = linux.check(linux.libc.memfd_create(b"sandbox", _MFD_CLOEXEC))
        self._stack.callback(os.close, descriptor)
        os.pwrite(descriptor, data, 0)
        return self._passed(descriptor)

    def _passed(self, descriptor: int) -> str:
        self.descriptors.append(descriptor)
        return str(descriptor)


def _anchors(
    protected: Sequence[Protected], roots: list[Path], hidden: list[Path]
) -> dict[Path, bytes | None]:
    """Return what to mount read-only: each path or, if it cannot be reached, the name that is in the way."""
    anchors: dict[Path, bytes | None] = {}
    writable = set(roots)
    for each in sorted(protected, key=lambda each: each.path):
        way = [each.path, *each.path.parents]
        depth = next((index for index, path in enumerate(way) if path in writable), None)
        if depth is None or _under(each.path, hidden) or not anchors.keys().isdisjoint(way[:depth]):
            continue
        anchor = next((path for path in reversed(way[1:depth]) if not os.path.isdir(path)), each.path)
        anchors[anchor] = each.stand_in if anchor == each.path else None
    return anchors


def _outermost(paths: Sequence[Path], workspace: Path) -> list[Path]:
    """Leave out what another of them hides already."""
    others = {path for path in paths if path not in workspace.parents}
    return [path for path in sorted(set(paths)) if others.isdisjoint(path.parents)]


def _under(path: Path, folders: Iterable[Path]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)
