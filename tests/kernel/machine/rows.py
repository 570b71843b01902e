"""Law 18: a config tree of two rows, changed while everything else is going on."""

from typing import Literal

import attrs
import trio
from hypothesis import strategies as st

from snaffle.kernel import ConfigError, Context, NotReady, Unloaded
from snaffle.kernel.tree import Row, Tree
from tests.kernel.machine.subject import Boom

_setups = st.sampled_from([None, "quick", "quick", "slow", "slow", "raises", "misspelt"])
documents = st.tuples(_setups, _setups).map(
    lambda setups: {id: setup for id, setup in zip(("source", "user"), setups, strict=True) if setup}
)


class Source:
    pass


@attrs.frozen
class Config:
    setup: Literal["quick", "slow", "raises"]


class Rows(Tree):
    """Reads a document in place of files, and knows which one should be in force."""

    def __init__(self, world):
        super().__init__(world.kernel, (), setup_timeout=10)
        self.world, self._layers.rows = world, self.merge
        self.written, self.in_force, self.running = {}, {}, {}
        self.changing, self.stops = [], 0

    def merge(self, contents):
        self.changing.append((self.written, self.stops))
        self.world.check(len(self.changing) == 1, 18, "two changes at once")
        rows = [Row(id, f"{__name__}:{id}", {"setup": how}, group="rows") for id, how in self.written.items()]
        return (Row("rows", ""), *rows)

    async def _apply(self, held):
        applied = False
        try:
            await super()._apply(held)
            applied = True
        finally:
            document, stops = self.changing.pop()
            if not self.world.ending_now():
                self.judge(document, applied, stopped=self.stops > stops)

    def judge(self, document, applied, stopped):
        check, setups = self.world.check, set(document.values())
        sound = not setups & {"raises", "misspelt"} and set(document) != {"user"}
        check(applied == sound, 18, f"{document} was {'applied' if applied else 'refused'}")
        check(not (stopped and "misspelt" in setups), 18, "a row was unloaded before the change was checked")
        self.in_force = document if applied else self.in_force
        check(self.running == self.in_force, 18, f"{self.running} is running, not {self.in_force}")

    async def change(self, document):
        self.written = document
        try:
            await self.apply()
        except (Boom, ConfigError, NotReady, Unloaded):
            return

    async def run(self, ctx, config):
        def stop():
            del self.running[ctx.name]
            self.stops += 1

        self.running[ctx.name] = config.setup
        ctx.defer(stop)
        await trio.sleep(config.setup == "slow")
        if config.setup == "raises":
            self.world.unreported.append(error := Boom(ctx.name))
            raise error


async def source(ctx: Context, config: Config, rows: Rows):
    ctx.provide(Source, Source())
    await rows.run(ctx, config)


async def user(ctx: Context, config: Config, rows: Rows, source: Source):
    await rows.run(ctx, config)
