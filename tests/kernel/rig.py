"""Events, services and small plugins that the kernel's tests share."""

import attrs
import trio

from snaffle.kernel import Context, Emit, Parallel, Serial, Waterfall


class Boom(Exception):
    pass


class Db:
    pass


class Cache:
    pass


@attrs.frozen
class Saved(Emit, name="doc/saved"):
    pass


@attrs.frozen
class Flush(Parallel, name="doc/flush"):
    pass


@attrs.frozen
class Find(Serial[str], name="doc/find"):
    pass


@attrs.frozen
class Send(Waterfall[str], name="doc/send"):
    text: str = ""


def db(ctx: Context):
    ctx.provide(Db, Db())


def listening(event, listener):
    def plugin(ctx: Context):
        ctx.on(event, listener)

    return plugin


def boom(*_):
    raise Boom


async def echo(event):
    return event.text


async def shielded(seconds):
    with trio.CancelScope(shield=True):
        await trio.sleep(seconds)


def errors(kernel):
    return [(failure.plugin, type(failure.error)) for failure in kernel.errors]
