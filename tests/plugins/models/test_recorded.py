"""Responses recorded from real servers, kept outside the project in `$SNAFFLE_RECORDED_STREAMS`."""

import json
import os
import random
from pathlib import Path

import pytest

from snaffle.plugins.models.wire import chat_reader, messages
from snaffle.services.content import ToolCall, text_of
from snaffle.services.llm import ModelError, TextDelta
from tests.model_server import Raw
from tests.plugins.models.rig import at, open_llm, read, request

FOLDER = os.environ.get("SNAFFLE_RECORDED_STREAMS")
EXPECTED = json.loads(Path(FOLDER, "expected.json").read_text()) if FOLDER else {"none": None}

pytestmark = [
    pytest.mark.skipif(not FOLDER, reason="SNAFFLE_RECORDED_STREAMS names no folder"),
    pytest.mark.parametrize("name", EXPECTED),
]


def outcome(completion, chunks):
    text = text_of(completion.content)
    assert "".join(chunk.text for chunk in chunks if isinstance(chunk, TextDelta)) == text
    calls = [block for block in completion.content if isinstance(block, ToolCall)]
    return {
        "outcome": {"stop": "ok", "refusal": "ok", "length": "token-limit"}[completion.finish],
        "text": text,
        "calls": [{"name": c.name, "arguments": json.loads(c.arguments)} for c in calls if not c.fault],
        **({"cut_call": calls[-1].name} if calls and calls[-1].fault else {}),
    }


def test_a_recorded_stream_gives_its_result_however_its_bytes_are_split(name):
    stream, expected = Path(FOLDER, name).read_bytes(), EXPECTED[name]
    reader = messages.Reader if name.startswith("anthropic/") else chat_reader.Reader
    rng = random.Random(name)
    splits = [range(0, len(stream), size) for size in (len(stream), 1, 2, 3, 7, 64, 1000)]
    splits += [[0, *sorted(rng.sample(range(len(stream)), 40))] for _ in range(20)]
    for starts in splits:
        pieces = [stream[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True)]
        if expected["outcome"] == "error":
            with pytest.raises(ModelError, match=expected["error_contains"]):
                read(reader, *pieces)
        else:
            assert outcome(*read(reader, *pieces)) == expected


async def test_a_recorded_stream_gives_its_result_over_http(name, server):
    server.script.append(Raw(Path(FOLDER, name).read_bytes()))
    chunks, expected = [], EXPECTED[name]
    async with open_llm(at(server, api="messages" if name.startswith("anthropic/") else "chat")) as llm:
        if expected["outcome"] == "error":
            with pytest.raises(ModelError, match=expected["error_contains"]):
                await llm.stream(request())
        else:
            assert outcome(await llm.stream(request(), chunks.append), chunks) == expected
