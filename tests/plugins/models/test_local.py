"""The `local` provider, with the real inference library on a tiny model. Nothing leaves this machine."""

import json
import os
import signal
import subprocess
import sys
from contextlib import asynccontextmanager
from importlib.util import find_spec

import attrs
import pytest
import trio

from snaffle.kernel import Context, Unloaded, open_kernel
from snaffle.plugins.core import llm as llm_service
from snaffle.plugins.models import local
from snaffle.services.content import Text, text_of
from snaffle.services.host import Notice
from snaffle.services.llm import ContextOverflow, Llm, ModelError, NoModel, Request
from snaffle.services.log import ToolSchema, UserMessage
from snaffle.services.model_settings import ModelSettings
from tests.model_server import Hold
from tests.plugins.models.chat_templates import BARE_JSON, LISTED, TAGGED
from tests.tiny_model import REPO, Hub, model_files

needs_extra = pytest.mark.skipif(not find_spec("mistralrs"), reason='needs the "local" extra')


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        monkeypatch.delenv(name)
    with Hub(model_files() | {"onnx/model.onnx": b"another form", "README.md": b"words"}) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("RAYON_NUM_THREADS", "1")
        yield hub


@pytest.fixture
def workers(monkeypatch):
    """Every process that the provider starts."""
    started, open_process = [], trio.lowlevel.open_process

    async def watch(*arguments, **options):
        started.append(await open_process(*arguments, **options))
        return started[-1]

    monkeypatch.setattr(trio.lowlevel, "open_process", watch)
    return started


def folder(path, files):
    path.mkdir()
    for name, data in files.items():
        (path / name).write_bytes(data)
    return path


@attrs.define
class Bench:
    llm: Llm = None
    plugin: object = None
    notices: list = attrs.Factory(list)

    async def ask(self, name, text="Hi", on_chunk=lambda chunk: None, tools=(), **settings):
        messages, settings = [UserMessage((Text(text),))], ModelSettings(**settings)
        return await self.llm.stream(
            Request(f"local/{name}", "", tools, messages, settings=settings), on_chunk
        )

    def quantised(self):
        return sum(notice.startswith("Quantising") for notice in self.notices)


@asynccontextmanager
async def open_bench(**config):
    bench = Bench()

    def watch(ctx: Context, llm: Llm):
        bench.llm = llm
        ctx.on(Notice, lambda notice: bench.notices.append(notice.text))

    async with open_kernel() as kernel:
        await kernel.load(llm_service)
        await kernel.load(watch)
        bench.plugin = await kernel.load(local, config={"max_tokens": 3} | config)
        yield bench


def test_loading_the_plugin_imports_nothing_heavy():
    code = "import sys, snaffle.plugins.models.local; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"mistralrs", "huggingface_hub", "rich", "snaffle.plugins.models.local.engine"} & set(modules)


async def test_without_the_extra_it_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "mistralrs", None)
    async with open_bench() as bench:
        with pytest.raises(NoModel, match=r'pip install "\.\[local\]"'):
            bench.llm.resolve("local")


@needs_extra
async def test_a_bare_local_is_the_default_model_and_the_last_resort(workers):
    async with open_bench() as bench:
        assert bench.llm.resolve("local") == bench.llm.resolve() == f"local/{local.DEFAULT_MODEL}"
        assert bench.llm.provider("local").last_resort
    assert not workers


@needs_extra
async def test_a_folder_streams_from_one_quiet_worker_that_ends_with_the_plugin(
    tmp_path, hub, workers, capfd
):
    path, chunks = folder(tmp_path / "my 模型", model_files()), []
    async with open_bench() as bench:
        reply = await bench.ask(path, "Hello", chunks.append)
        assert [chunk.text for chunk in chunks] == ["a", "a", "a"]
        assert (reply.content, reply.finish) == ((Text("aaa"),), "length")
        assert (reply.usage.input, reply.usage.output) == (5, 3)
        assert bench.llm.provider("local").context_window(str(path)) == 256
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(bench.ask, path)
    [worker] = workers
    assert worker.returncode is not None
    assert not hub.requests
    assert capfd.readouterr() == ("", "")


@needs_extra
async def test_quantised_weights_are_kept_until_they_or_their_source_change(tmp_path):
    path = folder(tmp_path / "model", model_files(reply="One."))

    async def start():
        async with open_bench() as bench:
            return text_of((await bench.ask(path)).content), bench.quantised()

    assert [await start(), await start()] == [("One.", 1), ("One.", 0)]
    [kept] = (tmp_path / "hf").rglob("*.uqff")
    kept.write_bytes(kept.read_bytes()[:100])
    assert await start() == ("One.", 1)
    (path / "model.safetensors").write_bytes(model_files()["model.safetensors"])
    assert await start() == ("aaa", 1)
    assert list((tmp_path / "hf").rglob("*.uqff")) == [kept]


@needs_extra
async def test_a_model_runs_though_its_weights_cannot_be_kept(tmp_path):
    (tmp_path / "hf").write_text("A file is where the cache should be.")
    async with open_bench() as bench:
        assert text_of((await bench.ask(folder(tmp_path / "model", model_files()))).content) == "aaa"
    assert "cannot be kept" in bench.notices[-1]


@needs_extra
@pytest.mark.parametrize(
    ("template", "reply", "settings"),
    [
        (TAGGED, '<tool_call>\n{"name": "greet", "arguments": {"name": "Ada"}}\n</tool_call>', {}),
        (BARE_JSON, '{"name": "greet", "parameters": {"name": "Ada"}}', {}),
        (LISTED, '[TOOL_CALLS][{"name": "greet", "arguments": {"name": "Ada"}}]', {}),
        (TAGGED, ' {"name": "Ada"}}\n</tool_call>', {"tool_choice": "greet"}),
    ],
    ids=["tagged", "bare", "listed", "forced"],
)
async def test_a_call_is_read_in_the_models_own_format(tmp_path, template, reply, settings):
    path = folder(tmp_path / "model", model_files(1000, reply, template))
    greet = ToolSchema("greet", "Greet.", {"type": "object", "properties": {"name": {"type": "string"}}})
    async with open_bench(quantization=None) as bench:
        [call] = (await bench.ask(path, tools=[greet], **settings)).content
    assert (call.name, json.loads(call.arguments), call.fault) == ("greet", {"name": "Ada"}, None)


@needs_extra
async def test_an_overflow_is_reported_and_the_model_stays_loaded(tmp_path, workers):
    path = folder(tmp_path / "model", model_files())
    async with open_bench(max_tokens=100) as bench:
        with pytest.raises(ContextOverflow, match="context of 256 tokens"):
            await bench.ask(path, "x" * 300)
        nearly_full = await bench.ask(path, "x" * 250)
        assert nearly_full.finish == "length"
        assert 0 < nearly_full.usage.output < 10
    assert len(workers) == 1


@needs_extra
async def test_a_stop_or_an_unload_ends_inference(tmp_path, workers):
    path = folder(tmp_path / "model", model_files(context=100_000))
    async with open_bench(max_tokens=99_000) as bench:
        with trio.CancelScope() as scope:
            await bench.ask(path, on_chunk=lambda chunk: scope.cancel())
        assert scope.cancelled_caught
        assert workers[0].returncode == -signal.SIGTERM

        async def unload_once_it_speaks():
            await speaking.wait()
            await bench.plugin.unload()

        speaking = trio.Event()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(unload_once_it_speaks)
            with pytest.raises(Unloaded):
                await bench.ask(path, on_chunk=lambda chunk: speaking.set())
        assert workers[1].returncode == -signal.SIGTERM


@needs_extra
async def test_a_worker_that_is_killed_fails_only_its_request(tmp_path, workers):
    endless = folder(tmp_path / "endless", model_files(context=100_000))
    async with open_bench(max_tokens=99_000) as bench:
        with pytest.raises(ModelError, match="lack of memory"):
            await bench.ask(endless, on_chunk=lambda chunk: workers[0].kill())
        reply = await bench.ask(folder(tmp_path / "short", model_files(context=16)))
        assert set(text_of(reply.content)) == {"a"}


@needs_extra
async def test_the_worker_runs_no_code_from_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(folder(tmp_path / "clone", model_files() | {"mistralrs.py": b"raise SystemExit(7)"}))
    async with open_bench() as bench:
        assert text_of((await bench.ask(".")).content) == "aaa"


@needs_extra
async def test_a_download_says_its_size_first_and_is_not_repeated(hub):
    async with open_bench() as bench:
        await bench.ask(REPO)
    assert bench.notices[0].startswith(f"Downloading {REPO} (1 MB)")
    assert bench.notices[-3:-1] == ["Downloaded 100%.", f"Loading {REPO}."]
    assert not [path for path in hub.requests if path.endswith((".onnx", ".md"))]

    hub.requests.clear()
    async with open_bench() as bench:
        assert text_of((await bench.ask(REPO)).content) == "aaa"
    assert bench.notices == [f"Loading {REPO}."]
    assert not hub.requests


@needs_extra
async def test_an_interrupted_download_leaves_nothing_broken(hub, tmp_path):
    hub.hold = Hold()
    async with open_bench() as bench:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(bench.ask, REPO)
            await hub.hold.wait_async()
            assert list(tmp_path.rglob("*.incomplete"))
            nursery.cancel_scope.cancel()
        assert not list(tmp_path.rglob("*.incomplete"))
        hub.hold.release()
        assert text_of((await bench.ask(REPO)).content) == "aaa"


@needs_extra
@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("llama", "local/ORG/NAME"),
        ("tiny/missing", "no such model"),
        (f"{REPO}/q4.gguf", 'no GGUF file "q4.gguf"'),
        ("./missing", "no folder or GGUF file at /.*missing"),
        ("./empty", "neither safetensors"),
        ("./several", "one of its files: q4.gguf, q8.gguf"),
        ("./several/q4.gguf", "cannot load /.*q4.gguf"),
    ],
)
async def test_a_model_that_cannot_be_had_says_why(name, reason, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder(tmp_path / "empty", {})
    folder(tmp_path / "several", {"q4.gguf": b"not a model", "q8.gguf": b""})
    async with open_bench() as bench:
        with pytest.raises(ModelError, match=reason):
            await bench.ask(name)


@needs_extra
async def test_offline_and_not_cached_says_so(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    async with open_bench() as bench:
        with pytest.raises(ModelError, match="not downloaded yet"):
            await bench.ask(REPO)
