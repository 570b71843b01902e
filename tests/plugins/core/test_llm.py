"""Law 1 for the default model: loading, unloading and reloading leave it as it was."""

import attrs
import pytest
import trio

from snaffle import open_harness
from snaffle.kernel import Context, SnaffleError, Unloaded, open_kernel
from snaffle.plugins.core import llm as llm_row
from snaffle.services.llm import Llm, Provider, Request, Stream
from snaffle.testing import ScriptedModel
from tests.model_server import Hold, ModelServer, Reply


def prefers(model):
    def apply(llm: Llm):
        llm.prefer(model)

    return apply


def registers(name):
    def apply(llm: Llm):
        llm.register(Provider(name, ScriptedModel(), default_model="m"))

    return apply


async def test_a_preference_that_comes_and_goes_changes_nothing():
    async with open_kernel() as kernel:
        for plugin in (llm_row, registers("p"), prefers("p/big"), prefers("p/small")):
            await kernel.load(plugin)
        visitor = await kernel.load(prefers("p/big"))
        assert kernel.get(Llm).resolve() == "p/big"
        await visitor.unload()
        assert kernel.get(Llm).resolve() == "p/small"


@pytest.mark.parametrize(
    "more, default",
    [([], "a/m"), ([prefers("a/x"), prefers("b/y")], "b/y")],
    ids=["first ready", "preferred"],
)
async def test_no_reload_changes_the_default_or_the_order(more, default):
    async with open_kernel() as kernel:
        for plugin in [await kernel.load(each) for each in (llm_row, registers("a"), registers("b"), *more)]:
            await plugin.reload()
            await kernel.settle()
            assert kernel.get(Llm).resolve() == default
            assert [provider.name for provider in kernel.get(Llm).providers()] == ["a", "b"]


async def test_the_hosts_own_preference_stands_until_it_is_undone():
    async with open_kernel() as kernel:
        for plugin in (llm_row, registers("p"), prefers("p/row")):
            await kernel.load(plugin)
        handle = kernel.get(Llm).prefer("p/host")
        assert kernel.get(Llm).resolve() == "p/host"
        handle.undo()
        assert kernel.get(Llm).resolve() == "p/row"


async def test_a_name_that_is_taken_is_refused_with_both_plugins_named():
    async with open_kernel() as kernel:
        await kernel.load(llm_row)
        await kernel.load(registers("p"), name="first")
        with pytest.raises(SnaffleError, match='second and first both register the provider "p"'):
            await kernel.load(registers("p"), name="second")


@pytest.mark.parametrize("row", ["providers", "retry", "replies", "yours"])
async def test_a_reply_outlasts_the_reload_of_a_row_that_it_runs_in(row, tmp_path):
    """Only one that was in a `Stream` listener starts again."""
    (file := tmp_path / "yours.py").write_text(
        "from snaffle import Context\nfrom snaffle.services.llm import Stream\n"
        "async def wrap(event, next): return await next(event)\n"
        "def apply(ctx: Context): ctx.on(Stream, wrap)\n"
    )
    yours = [{"insert": [{"id": "yours", "name": str(file)}]}]
    text = "Whole" if row == "yours" else "Half"

    async def reload():
        await hold.wait_async()
        await harness.tree.reload(row)
        hold.release()

    with ModelServer([Reply("Half", hold=(hold := Hold())), "Whole"]) as server:
        async with (
            open_harness(
                profile="minimal", model="compatible/x", base_url=server.url, overrides=yours
            ) as harness,
            trio.open_nursery() as nursery,
        ):
            nursery.start_soon(reload)
            assert (await (await harness.agent()).run("Hi")).text == text


async def test_a_reply_ends_when_its_provider_goes_for_good():
    async def disable():
        await hold.wait_async()
        await harness.tree.edit("providers", disabled=True)

    with ModelServer([Reply("Half", hold=(hold := Hold()))]) as server:
        async with (
            open_harness(profile="minimal", model="compatible/x", base_url=server.url) as harness,
            trio.open_nursery() as nursery,
        ):
            await harness.tree.reload("providers")
            nursery.start_soon(disable)
            with pytest.raises(Unloaded, match="providers was unloaded"):
                await (await harness.agent()).run("Hi")


async def test_a_request_is_not_sent_again_without_the_middleware_that_redacted_it():
    def redactor(ctx: Context):
        async def redact(event, next):
            return await next(attrs.evolve(event, request=attrs.evolve(event.request, system="[redacted]")))

        ctx.on(Stream, redact)

    async def unload_in_mid_reply(request):
        nursery.start_soon(plugin.unload)
        await trio.sleep_forever()

    model = ScriptedModel([unload_in_mid_reply, "Leaked"])
    async with open_kernel() as kernel, trio.open_nursery() as nursery:
        *_, plugin = [await kernel.load(each) for each in (llm_row, model, redactor)]
        with pytest.raises(Unloaded):
            await kernel.get(Llm).stream(Request(model.name, "Private", (), ()))
    assert [request.system for request in model.requests] == ["[redacted]"]
