"""Provides `fs` and `shell` with a place where the workspace's path leads to another folder."""

from pathlib import Path

import attrs

from snaffle import Context
from snaffle.plugins.workspace.fs import LocalFs
from snaffle.plugins.workspace.shell import LocalShell
from snaffle.services.credentials import Credentials
from snaffle.services.fs import Fs
from snaffle.services.host import Host
from snaffle.services.shell import Shell


@attrs.frozen
class Config:
    folder: str


def apply(ctx: Context, host: Host, credentials: Credentials, config: Config):
    here, there = host.workspace, Path(config.folder)
    files, processes = LocalFs(), LocalShell(ctx, host, credentials)

    def moved(path, start=here, end=there):
        return end / path.relative_to(start) if path and path.is_relative_to(start) else path

    class MovedFs:
        def resolve(self, path, folder):
            return moved(files.resolve(moved(Path(path)), moved(folder)), there, here)

        def links(self, path, folder):
            return [moved(link, there, here) for link in files.links(moved(Path(path)), moved(folder))]

        async def find(self, folder, names):
            return [moved(path, there, here) for path in await files.find(moved(folder), names)]

        async def kind(self, path):
            return await files.kind(moved(path))

        async def list(self, folder):
            return await files.list(moved(folder))

        async def read(self, path, limit):
            return await files.read(moved(path), limit)

        async def write(self, path, data, *, replacing):
            await files.write(moved(path), data, replacing=replacing)

    class MovedShell:
        async def run(self, command, output, errors=None):
            command = attrs.evolve(command, workspace=moved(command.workspace), cwd=moved(command.cwd))
            return await processes.run(command, output, errors)

        async def cannot_confine(self):
            return "this place has none"

    ctx.provide(Fs, MovedFs())
    ctx.provide(Shell, MovedShell())
