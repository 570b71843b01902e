"""Law 16, and the kernel as a guest in someone else's program."""

import contextlib
import signal
import subprocess
import sys
import textwrap

import pytest
import trio

from snaffle.kernel import Context, Unloaded, open_kernel
from tests.kernel.rig import Boom, Db, Saved, db, listening
from tests.model_server import Hold, ModelServer, Reply

PLUGINS = """
import trio
from snaffle.kernel import Context

class Db: ...

def say(text):
    print(text, flush=True)

async def slowly(text):
    await trio.sleep(0.01)
    say(text)

def db(ctx: Context):
    ctx.provide(Db, Db())
    ctx.defer(lambda: say("db"))

def user(ctx: Context, db: Db):
    async def task():
        try:
            await trio.sleep_forever()
        finally:
            say("task")
    ctx.spawn(task)
    ctx.defer(lambda: slowly("user"))

def apply(ctx: Context):
    ctx.plugin(db)
    ctx.plugin(user)
"""

HOST = """
import signal
from snaffle.kernel import Emit, open_kernel

class Tick(Emit): ...

def spin(*_):
    say("ready")
    while True:
        pass

async def spin_later():
    spin()

async def main():
    async with open_kernel(timeout=60) as kernel:
        await kernel.load(apply)
        {body}
        await trio.sleep_forever()

signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    trio.run(main)
except KeyboardInterrupt:
    say("KeyboardInterrupt")
"""


@contextlib.contextmanager
def started(*arguments, **options):
    with subprocess.Popen(
        [sys.executable, *arguments], stdout=subprocess.PIPE, text=True, **options
    ) as child:
        try:
            yield child
        finally:
            child.kill()


@pytest.mark.parametrize("ending", ["cancel", "raise"])
async def test_law_16_plugins_stop_in_order_however_the_host_ends(autojump_clock, ending):
    log = []

    async def slowly(name):
        await trio.sleep(1)
        log.append(name)

    def provider(ctx: Context):
        ctx.provide(Db, Db())
        ctx.defer(lambda: slowly("provider"))

    async def user(ctx: Context, db: Db):
        ctx.defer(lambda: slowly("user, still in setup"))
        await trio.sleep_forever()

    with trio.move_on_after(1), contextlib.suppress(Boom):
        async with open_kernel() as kernel:
            kernel.plugin(user)
            await kernel.load(provider)
            await trio.sleep(0.5 if ending == "raise" else 100)
            raise Boom
    assert log == ["user, still in setup", "provider"]
    assert not any(kernel.statistics().values())
    with pytest.raises(Unloaded):
        await kernel.load(db)


@pytest.mark.parametrize(
    "body",
    [
        'say("ready")',
        "spin()",
        "await kernel.load(lambda: spin())",
        "await kernel.load(spin_later)",
        "kernel.plugin(lambda: spin())",
        "(await kernel.load(lambda: None)).ctx.spawn(spin_later)",
        "kernel.on(Tick, spin); kernel.emit(Tick())",
    ],
    ids=["idle", "host", "setup", "async setup", "mounted setup", "task", "observer"],
)
def test_law_16_ctrl_c_stops_plugins_in_order_wherever_it_lands(body):
    with started("-c", PLUGINS + HOST.format(body=body)) as child:
        assert child.stdout.readline() == "ready\n"
        child.send_signal(signal.SIGINT)
        assert child.stdout.read().split() == ["task", "user", "db", "KeyboardInterrupt"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_law_16_a_signal_to_the_command_stops_plugins_in_order(tmp_path, number):
    (tmp_path / "pair.py").write_text(PLUGINS)
    (tmp_path / "patch.yml").write_text("- insert: [{id: pair, name: ./pair.py}]")
    with ModelServer([Reply(hold=(hold := Hold()))]) as server:
        options = ["--patch", "patch.yml", "--model", "compatible/x", "--base-url", server.url]
        streams = {"stdin": subprocess.DEVNULL, "stderr": subprocess.STDOUT}
        with started("-m", "snaffle", "run", "Hi", *options, cwd=tmp_path, **streams) as child:
            hold.wait()
            child.send_signal(number)
            assert child.stdout.read().split()[-3:] == ["task", "user", "db"]
            assert child.wait() == 130


def test_the_kernel_touches_nothing_of_its_hosts():
    program = """
        import logging, signal, sys, threading, trio

        def state():
            handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
            loggers = logging.root.handlers[:], logging.root.level, set(logging.root.manager.loggerDict)
            return handlers, loggers, sys.excepthook, sys.path[:], threading.active_count()

        async def main():
            before = state()
            from snaffle.kernel import Context, open_kernel

            def failing(ctx: Context):
                ctx.defer(lambda: 1 / 0)

            async with open_kernel() as kernel:
                await (await kernel.load(failing)).reload()
                assert kernel.errors and state() == before

        trio.run(main)
        ours = {name.split(".")[1] for name in sys.modules if name.startswith("snaffle.")}
        assert ours == {"kernel"}, ours
        assert not {"httpx2", "cattrs", "click"} & set(sys.modules)
    """
    result = subprocess.run([sys.executable, "-c", textwrap.dedent(program)], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


async def test_kernels_in_one_process_share_nothing():
    heard = []

    async def use_another():
        async with open_kernel() as other:
            assert other.find(Db) is None
            await other.load(db)
            other.emit(Saved())

    async with open_kernel() as kernel:
        await kernel.load(db)
        await kernel.load(listening(Saved, heard.append))
        await use_another()
        await trio.to_thread.run_sync(trio.run, use_another)
        await kernel.load(use_another)
        assert heard == []
        assert kernel.find(Db)
