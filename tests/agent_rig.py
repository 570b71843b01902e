"""What the tests of sessions and of the loop share."""

from collections import Counter
from contextlib import asynccontextmanager

from snaffle import Context, Tools, open_harness
from snaffle.services.content import ToolCall, text_of
from snaffle.services.log import AssistantMessage, ToolCalled, ToolResult, TurnEnd, TurnStart
from snaffle.testing import ScriptedModel

IN_MEMORY = {"id": "session-store", "name": "snaffle.plugins.memory_store"}


@asynccontextmanager
async def scripted(script, *tools, plugins=(), on=None, **options):
    """Yield a harness with these tools and listeners, and its model."""
    model = script if isinstance(script, ScriptedModel) else ScriptedModel(script)

    def rig(ctx: Context, registry: Tools):
        for each in tools:
            registry.register(each)
        for event, listener in (on or {}).items():
            ctx.on(event, listener)

    options = {"profile": "minimal", "model": model.name} | options
    async with open_harness(plugins=[model, rig, *plugins], **options) as harness:
        yield harness, model


def of(kind, events):
    return [event for event in events if type(event) is kind]


def texts(messages):
    return [text_of(message.content) for message in messages]


def assert_sound(events):
    """Events are numbered in order, turns are closed, and each call has one record and then one result."""
    assert [event.seq for event in events] == list(range(1, len(events) + 1))
    marks = [type(event) for event in events if type(event) in (TurnStart, TurnEnd)]
    assert marks == [TurnStart, TurnEnd] * (len(marks) // 2)
    made = [b.call_id for m in of(AssistantMessage, events) for b in m.content if type(b) is ToolCall]
    assert len(set(made)) == len(made)
    for kind in (ToolCalled, ToolResult):
        assert Counter(event.call_id for event in of(kind, events)) == Counter(made)
    called = {event.call_id: event.seq for event in of(ToolCalled, events)}
    assert all(called[result.call_id] < result.seq for result in of(ToolResult, events))
