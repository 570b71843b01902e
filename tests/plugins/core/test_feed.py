"""The queue behind `agent.stream`."""

from snaffle.plugins.core.agents.feed import BACKLOG, Feed
from snaffle.services.llm import ReasoningDelta, TextDelta
from snaffle.services.log import StepStart
from snaffle.services.streams import ToolProgress


def spelled(events):
    """Return each character with what it is a part of, and each other event as it is."""
    return [
        (type(event), getattr(event, "call_id", None), part)
        for event in events
        for part in getattr(event, "text", [event])
    ]


async def test_unread_pieces_are_joined_only_with_their_own_text_and_keep_their_order():
    kinds = [
        TextDelta,
        ReasoningDelta,
        lambda text: ToolProgress("a", "tool", text),
        lambda text: ToolProgress("b", "tool", text),
    ]
    sent, feed = [], Feed()
    for kind in kinds * 2:
        sent += [kind(f"{number} ") for number in range(3000)]
    sent[5000:5000] = [StepStart(1)] * 2
    for event in sent:
        feed.put(event)
    received = await feed.receive_all()
    assert spelled(received) == spelled(sent)
    assert len(received) < 3 * BACKLOG


async def test_another_threads_reader_is_hurried_only_by_the_end_of_the_turn():
    feed, wakes = Feed(), []
    assert feed.take(wakes.append) is None
    feed.put(StepStart(1))
    feed.put(TextDelta("Hi"))
    assert wakes == [False]
    feed.end()
    assert wakes == [False, True]
    assert feed.take(wakes.append) == [StepStart(1), TextDelta("Hi")]
