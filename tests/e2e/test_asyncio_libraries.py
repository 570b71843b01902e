"""Asyncio plugins on real libraries, under both kinds of host and under the testing tools."""

import asyncio
import socket
import sqlite3

import aiohttp
import aiohttp.web
import aiosqlite
import asyncpg
import pytest
import trio

import snaffle
from snaffle import Context, Prompt, Tools, aio, tool
from snaffle.services.commands import Commands
from snaffle.testing import ScriptedModel, call, check_plugin, replay
from tests.cluster.servers import open_postgres

runtime = "asyncio"


def under_both_hosts(test):
    @pytest.mark.parametrize("host", ["trio", "asyncio"])
    def run(host, request):
        async def main():
            model, door = ScriptedModel(), aio if host == "asyncio" else snaffle
            async with door.open_harness(profile="minimal", plugins=[model], model=model.name) as harness:
                await test(harness, model, request)
                assert not harness.kernel.errors

        asyncio.run(main()) if host == "asyncio" else trio.run(main)

    return run


async def says(harness, name, /, **arguments):
    return (await harness.tools.call(name, arguments)).content[0].text


async def notes(ctx: Context, tools: Tools, prompt: Prompt):
    # `aiosqlite.connect` leaves its connection open if it is cancelled, which the checker would report.
    ctx.defer((connection := sqlite3.connect(":memory:", check_same_thread=False)).close)
    db = await ctx.effect(aiosqlite.Connection(lambda: connection, iter_chunk_size=64))
    await db.execute("create table notes (text)")

    @tool
    async def note(text: str) -> int:
        """Keep a note, and count them."""
        await db.execute("insert into notes values (?)", [text])
        async with db.execute("select count(*) from notes") as rows:
            return (await rows.fetchone())[0]

    tools.register(note)
    tools.guard(lambda call: "No blanks." if call.arguments.get("text") == "" else None)
    prompt.section("notes", lambda agent: f"{db.total_changes} notes for {agent.id}.")
    ctx.provide(aiosqlite.Connection, db)


@under_both_hosts
async def test_aiosqlite(harness, model, request):
    async def counter(ctx: Context, commands: Commands, db: aiosqlite.Connection):
        async def count(agent, rest):
            await agent.session.flush()
            return str(await db.execute_fetchall("select count(*) from notes"))

        commands.register("count", "Count the notes.", count)

    plugin = await harness.kernel.load(notes)
    model.script += [call("note", text="a"), "Kept."]
    async with harness.agent() as agent:
        await agent.run("Note it.")
        assert f"1 notes for {agent.id}." in model.requests[1].system
        assert "No blanks." in await says(harness, "note", text="")
        await harness.kernel.load(counter)
        assert await harness.kernel.get(Commands).run(agent, "/count") == "[(1,)]"
    await plugin.reload()
    assert await says(harness, "note", text="b") == "1"


@under_both_hosts
async def test_aiohttp(harness, model, request):
    async def hello(request):
        return aiohttp.web.Response(text=f"Hello, {request.query['name']}!")

    async def plugin(ctx: Context, tools: Tools):
        (app := aiohttp.web.Application()).router.add_get("/", hello)
        await (runner := aiohttp.web.AppRunner(app)).setup()
        ctx.defer(runner.cleanup)
        await aiohttp.web.TCPSite(runner, "127.0.0.1", 0).start()
        ports.append(runner.addresses[0][1])
        client = await ctx.effect(aiohttp.ClientSession(f"http://127.0.0.1:{ports[0]}"))

        @tool
        async def greet(name: str) -> str:
            """Greet over HTTP."""
            async with client.get("/", params={"name": name}) as response:
                return await response.text()

        tools.register(greet)

    ports = []
    loaded = await harness.kernel.load(plugin)
    assert [await says(harness, "greet", name=name) for name in "AB"] == ["Hello, A!", "Hello, B!"]
    await loaded.unload()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", ports[0]))


@pytest.fixture(scope="module")
def postgres():
    with open_postgres() as server:
        yield server


@pytest.mark.cluster
@pytest.mark.usefixtures("postgres")
@under_both_hosts
async def test_asyncpg(harness, model, request):
    url, pools = request.getfixturevalue("postgres").new_database(), []

    async def plugin(ctx: Context, tools: Tools):
        pools.append(pool := await ctx.effect(asyncpg.create_pool(url, min_size=2, max_size=2)))

        @tool
        async def query(sql: str) -> int:
            """Run a query."""
            return await pool.fetchval(sql)

        tools.register(query)

    loaded = await harness.kernel.load(plugin)
    slow = harness.kernel.submit("slow", harness.tools.call, "query", {"sql": "select 1 from pg_sleep(600)"})
    while (
        await says(harness, "query", sql="select count(*) from pg_stat_activity where wait_event='PgSleep'")
        == "0"
    ):
        pass
    await loaded.unload()
    assert "was unloaded" in (await slow.result()).content[0].text
    assert pools[0].is_closing() and not pools[0].get_size()


@tool
@aio.on_host
async def nap(word: str) -> str:
    """Sleep on asyncio."""
    return await asyncio.sleep(0.001, word)


def marked(tools: Tools):
    tools.register(nap)


marked.runtime = "trio"
CASES = pytest.mark.parametrize(
    "plugin, use", [(notes, call("note", text="a")), (marked, call("nap", word="1"))]
)


@CASES
def test_the_checker_runs_it(plugin, use):
    assert check_plugin(plugin, calls=[use], sequences=0).waits


@CASES
async def test_replay_runs_it(plugin, use):
    model = ScriptedModel([use, "Done."])
    async with (
        snaffle.open_harness(profile="minimal", plugins=[model, plugin], model=model.name) as harness,
        harness.agent() as agent,
    ):
        await agent.run("Go.")
        events = list(agent.session.events)
    assert [event.content[0].text for event in events if event.type == "tool/result"] == ["1"]
    replayed = await replay(events, plugins=[plugin], profile="minimal")
    assert (replayed.calls, list(replayed.differences)) == (1, [])


def test_the_hosts_own_tasks_and_task_factory_are_left_alone():
    made, kept = [], []

    def factory(loop, coro, **options):
        made.append(task := asyncio.Task(coro, loop=loop, **options))
        return task

    async def plugin():
        kept.append(asyncio.create_task(asyncio.Event().wait()))

    async def main():
        (loop := asyncio.get_running_loop()).set_task_factory(factory)
        async with aio.open_kernel() as kernel:
            loaded = await kernel.load(plugin)
            own = asyncio.create_task(asyncio.Event().wait())
            await loaded.unload()
            assert kept[0] in made and kept[0].cancelled() and not own.done()
            assert loop.get_task_factory() is factory

    asyncio.run(main())
