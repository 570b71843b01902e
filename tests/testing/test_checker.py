"""The checker passes a sound plugin, and catches each kind of leak with a short sequence."""

import contextlib
import os
import subprocess
import sys
import threading

import attrs
import pytest
import trio

from snaffle import ConfigError, Context, Emit, NotReady, Serial, Tools, tool
from snaffle.plugins import jsonl_store
from snaffle.services.agents import PreStep
from snaffle.services.host import Host
from snaffle.testing import CheckFailed, call, check_plugin

WHOLE_LIFE = ["load it", "unload it"]


@attrs.frozen
class Ping(Emit, name="test/ping"):
    pass


@attrs.frozen
class Ask(Serial[str]):
    pass


class Database:
    pass


def database(ctx: Context):
    ctx.provide(Database, Database())


@tool
async def stray() -> str:
    """Do nothing."""
    return ""


@pytest.fixture
def mess():
    with contextlib.ExitStack() as stack:
        yield stack


def caught(plugin, **options):
    with pytest.raises(CheckFailed) as failure:
        check_plugin(plugin, grace=0.05, **options)
    return "\n".join(failure.value.problems), [str(step) for step in failure.value.steps]


def test_a_plugin_that_owns_all_it_makes_passes(tmp_path):
    async def sound(ctx: Context, tools: Tools):
        await ctx.effect(open(__file__))  # noqa: SIM115
        await trio.sleep(0)
        child = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)
        ctx.defer(lambda: child.communicate(b"\n"))
        ctx.spawn(trio.sleep_forever)
        ctx.on(Ping, lambda event: None)
        ctx.provide(Database, Database())
        tools.register(stray)
        tools.register(nap)

    @tool
    async def nap() -> str:
        """Wait twice."""
        await trio.to_thread.run_sync(int)
        await trio.sleep(0)
        return "Done."

    report = check_plugin(sound, calls=[call("nap")], sequences=5)
    assert report.waits >= 3
    assert report.uncalled == ("stray",)


def test_it_catches_a_leaked_task():
    def plugin():
        trio.lowlevel.spawn_system_task(trio.sleep_forever, name="ticker")

    assert caught(plugin) == ("leaked task ticker", WHOLE_LIFE)


def test_it_catches_a_leaked_listener():
    def plugin(ctx: Context):
        ctx.kernel.root.ctx.on(Ping, lambda event: None)

    assert caught(plugin) == ("leaked listener test/ping (held by host)", WHOLE_LIFE)


def test_it_catches_a_leaked_service():
    def plugin(ctx: Context):
        if not ctx.kernel.find(Database):
            ctx.kernel.root.ctx.provide(Database, Database())

    assert caught(plugin) == ("leaked service Database (held by host)", WHOLE_LIFE)


def test_it_catches_a_leaked_tool():
    def plugin(ctx: Context):
        ctx.kernel.root.ctx.get(Tools).register(stray)

    assert "leaked tool stray (held by host)" in caught(plugin)[0]


def test_it_catches_a_leaked_thread(mess):
    mess.callback((stop := threading.Event()).set)

    def plugin():
        threading.Thread(target=stop.wait, name="poller").start()

    assert caught(plugin) == ("leaked thread poller", WHOLE_LIFE)


def test_it_catches_a_leaked_child_process_and_ends_it(mess):
    children = []

    def plugin():
        children.append(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)"]))

    problems, steps = caught(plugin)
    assert (problems, steps) == (f"leaked child process {' '.join(children[0].args)}", WHOLE_LIFE)
    assert all(child.wait(60) for child in children)


def test_it_unloads_at_each_wait_of_the_setup(mess):
    async def plugin(ctx: Context):
        await trio.sleep(0)
        await trio.sleep(0)
        descriptor = os.open(__file__, os.O_RDONLY)
        try:
            await trio.sleep(0)
        except trio.Cancelled:
            mess.callback(os.close, descriptor)
            raise
        ctx.defer(lambda: os.close(descriptor))

    problems, steps = caught(plugin)
    assert problems.startswith("leaked file descriptor")
    assert steps == ["load it, and unload it at wait 3 of its setup", "unload it"]


def test_it_unloads_at_each_wait_of_a_call(mess):
    @tool
    async def read() -> str:
        """Close the file only if all goes well."""
        await trio.sleep(0)
        file = mess.enter_context(open(__file__))  # noqa: SIM115
        await trio.sleep(0)
        file.close()
        return "Read."

    def plugin(tools: Tools):
        tools.register(read)

    problems, steps = caught(plugin, calls=[call("read")])
    assert problems.startswith("leaked file descriptor")
    assert steps == ["load it", "call read {}, and unload it at wait 2", "unload it"]


def test_it_unloads_at_each_wait_of_a_listener(mess):
    async def before_step(event):
        file = mess.enter_context(open(__file__))  # noqa: SIM115
        await trio.sleep(0)
        file.close()

    def plugin(ctx: Context):
        ctx.on(PreStep, before_step)

    assert caught(plugin)[1] == ["load it", "run a turn, and unload it at wait 1", "unload it"]


def test_it_cancels_the_caller(mess):
    async def exercise(harness):
        await harness.kernel.serial(Ask())

    def plugin(ctx: Context):
        async def answer(event):
            try:
                await trio.sleep(0)
            except trio.Cancelled:
                if not ctx.closed:
                    mess.enter_context(open(__file__))  # noqa: SIM115
                raise

        ctx.on(Ask, answer)

    steps = caught(plugin, exercise=exercise, sequences=500)[1]
    assert steps == ["load it", "run the exercise, and cancel the caller at wait 1", "unload it"]


def test_it_swaps_each_provider():
    seen = {}

    def plugin(ctx: Context, database: Database):
        if seen.setdefault(ctx.kernel, database) is not database:
            raise RuntimeError("It kept the old one.")

    problems, steps = caught(plugin, plugins=[database])
    assert "It kept the old one." in problems
    assert steps == ["load it", "swap its provider database", "unload it"]


def test_a_fault_that_takes_several_steps_is_shrunk():
    def plugin(ctx: Context, tools: Tools):
        used = []

        @tool
        async def twice() -> str:
            """Leak the second time."""
            used.append(None)
            if len(used) == 2:
                ctx.kernel.root.ctx.on(Ping, lambda event: None)
            return ""

        tools.register(twice)

    _, steps = caught(plugin, calls=[call("twice")], sequences=500)
    assert steps == ["load it", "call twice {}", "call twice {}", "unload it"]


def test_it_catches_a_cleanup_that_raises():
    def plugin(ctx: Context):
        ctx.defer(lambda: 1 / 0)

    assert "ZeroDivisionError" in caught(plugin)[0]


def test_it_catches_a_reload_that_differs_from_the_first_load():
    done = set()

    def plugin(ctx: Context, tools: Tools):
        if ctx.kernel not in done:
            done.add(ctx.kernel)
            tools.register(stray)

    assert caught(plugin)[0] == "a reload differs from the first load in: tool stray"


def test_a_call_that_gives_an_error_is_not_taken_for_a_pass():
    def plugin(tools: Tools):
        tools.register(stray)

    assert 'no tool named "stary"' in caught(plugin, calls=[call("stary")])[0]


def test_a_plugin_can_take_the_place_of_a_row():
    def store(ctx: Context, host: Host):
        ctx.plugin(jsonl_store)

    assert check_plugin(store, replaces="session-store", sequences=0).sequences > 1
    with pytest.raises(ConfigError, match='Did you mean "session-store"'):
        check_plugin(store, replaces="session-stor")


def test_a_plugin_that_cannot_start_raises_the_reason():
    def plugin(database: Database):
        pass

    with pytest.raises(NotReady, match="waits for Database"):
        check_plugin(plugin)


GREET = '''
from snaffle import Tools, tool

@tool
async def greet(name: str) -> str:
    """Greet someone."""
    return f"Hello, {name}!"

def apply(tools: Tools):
    tools.register(greet)
'''


def test_the_command_passes_a_sound_plugin(snaffle, tmp_path):
    (tmp_path / "my plugin.py").write_text(GREET)
    result = snaffle("plugins", "check", "./my plugin.py", "--call", "greet", '{"name": "Ada"}')
    assert (result.returncode, result.stderr) == (0, "")
    assert "passed" in result.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["my plugin.py"]


def test_the_command_exits_with_1_on_a_leak_even_of_a_thread_that_never_ends(snaffle, tmp_path):
    leak = "    import threading; threading.Thread(target=threading.Event().wait, daemon=False).start()\n"
    (tmp_path / "leaky.py").write_text(GREET + leak)
    result = snaffle("plugins", "check", "leaky.py")
    assert result.returncode == 1
    assert "leaked thread" in result.stdout
    assert "1. load it" in result.stdout


@pytest.mark.parametrize(
    "arguments, says",
    [
        (["./missing.py"], "not a .py file"),
        (["broken.py"], "broken.py:1"),
        (["broken.py", "--config", "{"], "is not JSON"),
    ],
)
def test_the_command_exits_with_2_on_bad_input(snaffle, tmp_path, arguments, says):
    (tmp_path / "broken.py").write_text("1 / 0")
    result = snaffle("plugins", "check", *arguments)
    assert result.returncode == 2
    assert says in result.stderr
    assert "Traceback" not in result.stderr


def test_a_report_shows_no_secret(monkeypatch):
    monkeypatch.setenv("ACME_API_KEY", key := "sk-4f9a1c77e2b04d58")

    def apply(ctx: Context):
        ctx.defer(lambda: int(key))

    with pytest.raises(CheckFailed, match=r"ValueError.*\[secret\]") as caught:
        check_plugin(apply, sequences=0)
    assert key not in str(caught.value)
