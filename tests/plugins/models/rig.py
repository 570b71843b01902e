"""The provider rows on a real kernel, and short ways to write histories."""

import contextlib
import tempfile
from pathlib import Path

from snaffle.kernel import Context, open_kernel
from snaffle.plugins.core import credentials, llm
from snaffle.plugins.models import providers, retry
from snaffle.plugins.models.wire.sse import Splitter
from snaffle.services.content import Text
from snaffle.services.host import Folders, Host
from snaffle.services.llm import Llm, Request
from snaffle.services.log import AssistantMessage, ToolResult, ToolSchema, UserMessage

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = (ToolSchema("weather", "Get the weather.", CITY),)


@contextlib.asynccontextmanager
async def open_llm(config=None, *, retries=None, home=None, plugins=()):
    """`retries` is the config of the retry row, which is left out without one."""
    with tempfile.TemporaryDirectory() as folder:

        def host(ctx: Context):
            ctx.provide(Host, Folders(Path(home or folder), Path(folder)))

        async with open_kernel() as kernel:
            for plugin in (host, llm, credentials, *plugins):
                await kernel.load(plugin)
            await kernel.load(providers, config)
            if retries is not None:
                await kernel.load(retry, retries)
            yield kernel.get(Llm)


def at(server, name="compatible", **settings):
    return {name: {"base_url": server.url, **settings}}


def blocks(content):
    return tuple(Text(block) if isinstance(block, str) else block for block in content)


def user(*content):
    return UserMessage(blocks(content))


def said(model, *content):
    return AssistantMessage(blocks(content), model)


def result(call_id, *content, is_error=False):
    return ToolResult(call_id, "weather", is_error, blocks(content))


def request(model="compatible/x", *messages, system="Be brief.", tools=TOOLS, memo=None):
    return Request(model, system, tools, messages or (user("Hi"),), {} if memo is None else memo)


def read(reader_type, *pieces):
    """Return the completion that these reads of a socket give, and the chunks that were passed on."""
    chunks = []
    reader = reader_type(chunks.append)
    splitter = Splitter(reader.feed)
    for piece in pieces:
        splitter.feed(piece)
    if splitter.close():
        reader.end_whole()
    return reader.completion(), chunks
