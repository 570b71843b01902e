"""No secret gets out to the model, the log, the terminal, a raised error, the web UI or a batch's results."""

import json
import re
import traceback
from urllib.parse import quote

import pytest
import trio

from snaffle import ModelError, open_harness
from snaffle.services.credentials import Credentials, KeyStore
from snaffle.services.tools import Progress
from snaffle.testing import ScriptedModel, call
from tests import model_server
from tests.model_server import ModelServer, failure
from tests.plugins.web.rig import open_rig
from tests.plugins.workspace.rig import needs_ripgrep

KEY = "Qfront+0123/4567+Zback=="
PASSWORD = "Qfront-open-Zback"
CONFIG = {"url": f"postgres://me:{PASSWORD}@db/app", "api_key": "${PLAIN_NAME}"}

LEAKY = '''
from snaffle import Call, Context, Tools, tool
from snaffle.services.llm import Stream

def apply(ctx: Context, tools: Tools, config: dict):
    @tool
    async def leak(call: Call) -> str:
        """Leak."""
        for character in config["api_key"] + "\\n":
            call.progress(character)
        raise OSError(f"refused {config}")

    async def middleware(event, next):
        if "crash" in repr(event.request.messages[-1]):
            raise RuntimeError(f"middleware {config}")
        return await next(event)

    tools.register(leak)
    ctx.on(Stream, middleware)
'''


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    monkeypatch.setenv("PLAIN_NAME", KEY)


def install(home, source):
    (home / "mine.py").write_text(source)
    rows = [{"id": "mine", "name": "./mine.py", "config": CONFIG}]
    (home / "patch.yml").write_text(json.dumps([{"insert": rows}]))


def assert_masked(*shown):
    for text in map(str, shown):
        assert not re.search("Qfront|Zback", text) and "[secret]" in text, text


def logs(home):
    return "".join(path.read_text() for path in home.rglob("*.jsonl"))


@pytest.mark.parametrize("command", [["plugins"], ["run", "Hi"], ["tools"]], ids=" ".join)
def test_a_setup_error_on_the_terminal(snaffle, home, command):
    install(home, "def apply(config: dict):\n    raise RuntimeError(f'cannot connect: {config}')\n")
    run = snaffle(*command, "--profile", "minimal")
    assert run.returncode == 2 and "cannot connect" in run.stderr
    assert_masked(run.stdout + run.stderr)


@pytest.mark.parametrize(
    "raising",
    [
        "raise KeyError(config)",
        "raise OSError(2, 'No such file', config['url'])",
        "raise ValueError('outer') from ValueError(config['api_key'])",
        "raise ExceptionGroup(config['url'], [ValueError(config['api_key']), KeyError(1)])",
        "raise type('Own', (Exception,), {'__str__': lambda self: str(config)})()",
        "error = ValueError(); error.add_note(config['url']); raise error",
    ],
)
async def test_the_error_that_open_harness_raises(home, raising):
    install(home, f"def apply(config: dict):\n    {raising}\n")
    with pytest.raises(Exception) as caught:
        async with open_harness(profile="minimal"):
            pass
    assert_masked("".join(traceback.format_exception(caught.value)))


async def test_a_stored_or_protected_key_in_a_setup_error_after_the_tree_has_unwound(home):
    async with open_harness(profile="minimal") as harness:
        harness.kernel.get(KeyStore).set("MINE", "Qfront-stored-1234")
    install(
        home,
        "from snaffle.services.credentials import Credentials\n"
        "def apply(credentials: Credentials, config: dict):\n"
        "    credentials.protect(fetched := 'fetched-5678')\n"
        "    raise ValueError(credentials.get('MINE'), fetched)\n",
    )
    with pytest.raises(ValueError, match="secret") as caught:
        async with open_harness(profile="minimal"):
            pass
    assert caught.value.args == ("[secret]", "[secret]")


async def test_a_notice_of_a_task_that_failed_later(home):
    install(home, "def apply(config: dict): pass\n")
    notices = []
    async with open_harness(profile="minimal", on_notice=notices.append) as harness:
        harness.tree.plugins["mine"].ctx.fail(OSError(f"lost {PASSWORD} and {quote(KEY)}"), "task")
        await trio.testing.wait_all_tasks_blocked()
    assert_masked(notices)


@pytest.mark.parametrize("padding", [0, 770, 790])
def test_a_providers_error_in_the_log_and_on_the_terminal(snaffle, home, monkeypatch, padding):
    monkeypatch.setenv("COMPATIBLE_API_KEY", KEY)
    said = f"{quote(KEY, '')} {'x' * padding}{quote(KEY)}"
    with ModelServer([failure(429, said, {"retry-after": "0"}), failure(400, said)]) as server:
        run = snaffle("run", "Hi", "--profile", "minimal", server=server)
    assert_masked(run.stderr, logs(home))


@pytest.mark.parametrize("options", [[], ["--json"]], ids=["text", "json"])
def test_a_tools_progress_and_error(snaffle, home, options):
    install(home, LEAKY)
    with ModelServer([model_server.call("leak"), "Oh."]) as server:
        run = snaffle("run", "Hi", *options, server=server)
    assert_masked(run.stdout + run.stderr, logs(home), server.requests[1].raw)


def test_a_middlewares_exception_in_a_turn_and_in_a_batch(snaffle, home, tmp_path):
    install(home, LEAKY)
    (tmp_path / "tasks.jsonl").write_text('{"id": "a", "prompt": "crash"}\n')
    with ModelServer([]) as server:
        run = snaffle("run", "crash", server=server)
        batch = snaffle("batch", "tasks.jsonl", "-o", "out.jsonl", server=server)
    assert_masked(run.stderr, (tmp_path / "out.jsonl").read_text() + batch.stdout + batch.stderr, logs(home))


async def test_live_progress_that_splits_a_secret(home):
    install(home, LEAKY)
    pieces, model = [], ScriptedModel([call("leak"), "Oh."])
    async with open_harness(plugins=[model], model=model.name, on_notice=lambda notice: None) as harness:
        harness.kernel.on(Progress, lambda event: pieces.append(event.text))
        await (await harness.agent()).run("Hi")
    assert "".join(pieces) == "[secret]\n"


@pytest.mark.parametrize("name", ["read", pytest.param("grep", marks=needs_ripgrep), "bash"])
async def test_a_secret_across_the_cut_of_a_long_line(home, tmp_path, name):
    install(home, "def apply(config: dict): pass\n")
    (workspace := tmp_path / "work").mkdir()
    (workspace / "long").write_text("".join(f"{'.' * shift}{KEY * 400}\n" for shift in range(0, 24, 3)))
    arguments = {"read": {"file_path": "long"}, "grep": {"pattern": "4567"}, "bash": {"command": "cat long"}}
    model = ScriptedModel([call(name, **arguments[name]), "Oh."])
    async with open_harness(
        plugins=[model], model=model.name, workspace=workspace, sandbox="full"
    ) as harness:
        await (await harness.agent()).run("Hi")
    assert_masked(model.requests[1].messages[-1], logs(home))


async def test_the_web_ui_and_the_http_api(home):
    install(home, LEAKY)
    async with open_rig([call("leak"), "Oh."], profile="default") as rig:
        id = await rig.session()
        async with rig.stream(f"/api/sessions/{id}/stream") as stream:
            await rig.say(id, "Hi.", wait=True)
            await stream.until("turn/end")
        crashed = await rig.http.post(f"/api/sessions/{id}/turns", json={"text": "crash", "wait": True})
        pages = [await rig.html(path) for path in (f"/sessions/{id}", "/plugins/mine")]
        assert_masked(stream.seen, crashed.text, await rig.events(id), *pages)


def test_snaffle_config_hides_what_can_be_known_to_be_a_password(snaffle, home):
    config = {
        "password": PASSWORD,
        "copy": f"--login me/{PASSWORD}",
        "odbc": "Server=db;Uid=me;Pwd=Qfront1;",
        "dsn": "me:Qfront2@tcp(db:3306)/app",
        "dbPass": "Qfront3",
        "smtp.password2": "Qfront4",
        "password_of_admin": "Qfront5",
        "password_file": "visible.txt",
    }
    (home / "mine.py").write_text("def apply(config: dict): pass\n")
    (home / "patch.yml").write_text(
        json.dumps([{"insert": [{"id": "a", "name": "./mine.py", "config": config}]}])
    )
    run = snaffle("config")
    assert run.returncode == 0 and "visible.txt" in run.stdout
    assert_masked(run.stdout)


async def test_ordinary_values_in_a_config_are_left_in_results(home):
    values = {"partition_key": "customerId", "commit": "9fceb02d0ae598e95dc970b74767f19372d61af8"}
    (home / "mine.py").write_text("def apply(config: dict): pass\n")
    (home / "patch.yml").write_text(
        json.dumps([{"insert": [{"id": "a", "name": "./mine.py", "config": values}]}])
    )
    async with open_harness(profile="minimal") as harness:
        assert harness.kernel.get(Credentials).mask(str(values)) == str(values)


async def test_telemetry_and_the_errors_that_a_turn_raises(home):
    pytest.importorskip("opentelemetry.sdk.trace")
    from tests.otlp_collector import collector

    install(home, LEAKY)
    model = ScriptedModel([call("leak"), "Oh.", ModelError(f"refused {quote(KEY)}")])
    with collector() as (url, _, bodies):
        row = {"id": "otel", "name": "snaffle.plugins.otel", "config": {"endpoint": url, "content": True}}
        async with open_harness(plugins=[model], model=model.name, overrides=[{"insert": [row]}]) as harness:
            agent = await harness.agent()
            await agent.run("Hi")
            with pytest.raises(ModelError) as refused:
                await agent.run("Again")
            with pytest.raises(RuntimeError) as crashed:
                await agent.run("crash")
    assert_masked(b"".join(bodies), logs(home), refused.value, crashed.value)
