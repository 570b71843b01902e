"""The five ways to dispatch."""

import attrs
import pytest
import trio

from snaffle.kernel import Collect, Context, Gate, PluginError, Stuck
from tests.kernel.rig import Boom, Find, Flush, Saved, Send, boom, echo, errors, listening


@attrs.frozen
class Vote(Collect[str], gate="votes"):
    text: str = ""


@attrs.frozen
class Review(Vote):
    last_first = True


def test_an_event_has_its_name():
    assert (Saved.event_name, Saved().event_name) == ("doc/saved", "doc/saved")


async def test_emit_calls_observers_in_the_order_of_the_tree(kernel):
    log = []

    def parent(ctx: Context):
        ctx.plugin(listening(Saved, lambda event: log.append("child")))
        ctx.on(Saved, lambda event: log.append("parent"))

    first = await kernel.load(parent)
    second = await kernel.load(listening(Saved, lambda event: log.append("sibling")))
    kernel.emit(Saved())
    kernel.reorder([second, first])
    kernel.emit(Saved())
    assert log == ["parent", "child", "sibling", "sibling", "parent", "child"]


async def test_a_dispatch_skips_listeners_removed_during_it_and_those_added(kernel):
    log = []
    kernel.on(Saved, lambda event: (second.undo(), kernel.on(Saved, log.append)))
    second = kernel.on(Saved, log.append)
    kernel.emit(Saved())
    assert log == []


async def test_parallel_awaits_all_together_and_reports_one_that_raises(kernel):
    for listener in (lambda event: trio.sleep(2), boom, lambda event: trio.sleep(3)):
        kernel.on(Flush, listener)
    await kernel.parallel(Flush())
    assert (trio.current_time(), errors(kernel)) == (3, [("host", Boom)])


async def test_serial_takes_the_first_answer_even_a_false_one(kernel):
    async def empty(event):
        return ""

    assert await kernel.serial(Find()) is None
    for listener in (lambda event: None, empty, boom):
        kernel.on(Find, listener)
    assert await kernel.serial(Find()) == ""


async def test_an_error_in_a_serial_listener_or_a_middleware_goes_to_the_caller(kernel):
    plugins = [await kernel.load(listening(event, boom)) for event in (Find, Send)]
    with pytest.raises(Boom):
        await kernel.serial(Find())
    with pytest.raises(Boom):
        await kernel.waterfall(Send(), echo)
    assert all(plugin.active for plugin in plugins)


async def test_collect_gives_every_answer_and_error_with_its_plugin(kernel):
    listeners = {
        "a": lambda event: "yes",
        "b": boom,
        "c": lambda event: trio.sleep(9),
        "d": lambda event: None,
    }
    for name, listener in listeners.items():
        await kernel.load(listening(Vote, listener), name=name)
    answers = await kernel.collect(Vote(), timeout=1)
    assert [(name, type(answer)) for name, answer in answers] == [("a", str), ("b", Boom), ("c", Stuck)]


async def test_collect_can_go_last_first_with_each_listener_on_what_the_one_before_left(kernel):
    for mark in "ab":
        await kernel.load(listening(Review, lambda event, mark=mark: event.text + mark), name=mark)
    answers = await kernel.collect(Review("-"), revise=lambda plugin, answer: Review(answer))
    assert answers == [("b", "-b"), ("a", "-ba")]


async def test_middleware_can_change_the_event_and_the_result_or_answer_alone(kernel):
    def wrapping(mark):
        async def middleware(event, next):
            return "cached" if event.text == "hit" else f"{await next(Send(event.text + mark))}{mark.upper()}"

        return middleware

    assert await kernel.waterfall(Send("-"), echo) == "-"
    kernel.on(Send, wrapping("a"))
    kernel.on(Send, wrapping("b"))
    assert await kernel.waterfall(Send("-"), echo) == "-abBA"
    assert await kernel.waterfall(Send("hit"), boom) == "cached"


async def test_what_a_gate_returns_changes_only_with_its_listeners(kernel):
    assert not kernel.listening(Vote)
    plugin = await kernel.load(listening(Vote, print))
    before = await kernel.pass_gate(Gate("votes"))
    assert kernel.listening(Vote)
    await (await kernel.load(listening(Vote, print))).unload()
    assert await kernel.pass_gate(Gate("votes")) == before
    await plugin.reload()
    assert await kernel.pass_gate(Gate("votes")) != before


@pytest.mark.parametrize(
    "event, listener, says",
    [("doc/saved", print, "takes an event class"), (Saved, echo, "not awaited"), (Saved, None, "function")],
)
async def test_a_wrong_listener_is_refused_at_registration(kernel, event, listener, says):
    with pytest.raises(PluginError, match=f"mine: .*{says}"):
        await kernel.load(listening(event, listener), name="mine")
