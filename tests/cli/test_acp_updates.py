"""What is sent to an editor of a burst of updates."""

from snaffle.acp.updates import chunk, joined


def test_only_neighbouring_texts_of_one_kind_are_joined():
    call = {"sessionUpdate": "tool_call", "content": []}
    said, thought, asked = (chunk(kind, "a") for kind in ("agent_message", "agent_thought", "user_message"))
    burst = [asked, asked, thought, thought, said, said, call, said]
    expected = [asked, asked, chunk("agent_thought", "aa"), chunk("agent_message", "aa"), call, said]
    assert list(joined(burst)) == expected
