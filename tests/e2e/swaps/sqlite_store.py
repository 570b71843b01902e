"""As much of a session store as one process needs to run and resume sessions."""

import sqlite3
from pathlib import Path
from typing import TypedDict

from snaffle import Context
from snaffle.services.store import NoSession, SessionStore


class Config(TypedDict):
    file: Path


class Writer:
    def __init__(self, db, session):
        self._db, self._session = db, session

    async def append(self, lines, *, sync, title=None):
        with self._db:
            self._db.executemany("insert into log values (?, ?)", [(self._session, line) for line in lines])

    async def aclose(self):
        pass


class SqliteStore:
    def __init__(self, db):
        self._db = db

    async def create(self, session):
        return Writer(self._db, session)

    async def open(self, session):
        return Writer(self._db, session), await self.read(session)

    async def read(self, session):
        rows = self._db.execute("select line from log where session = ? order by rowid", [session]).fetchall()
        if not rows:
            raise NoSession(session)
        return [line for (line,) in rows]


def apply(ctx: Context, config: Config):
    db = sqlite3.connect(config["file"])
    ctx.defer(db.close)
    db.execute("create table if not exists log (session, line)")
    ctx.provide(SessionStore, SqliteStore(db))
