"""Recorded streams of the Responses API, kept outside the project in `$SNAFFLE_RECORDED_RESPONSES`."""

import json
import os
from pathlib import Path

import msgspec
import pytest

from snaffle.plugins.models.wire.responses import Reader
from snaffle.services.content import ToolCall, text_of
from snaffle.services.llm import ModelError
from tests.model_server import Raw
from tests.plugins.models.rig import at, open_llm, read, request

FOLDER = os.environ.get("SNAFFLE_RECORDED_RESPONSES")
EXPECTED = json.loads(Path(FOLDER, "expected.json").read_text()) if FOLDER else {"none": None}


@pytest.mark.skipif(not FOLDER, reason="SNAFFLE_RECORDED_RESPONSES names no folder")
@pytest.mark.parametrize("name", EXPECTED)
async def test_a_recorded_response_gives_its_result_however_its_bytes_are_split(name, server):
    stream, expected = Path(FOLDER, name).read_bytes(), EXPECTED[name]
    server.script.append(Raw(stream))
    async with open_llm(at(server, api="responses")) as llm:
        if "error" in expected:
            with pytest.raises(ModelError, match=expected["error"]):
                await llm.stream(request())
            return
        completion = await llm.stream(request())
    calls = [block for block in completion.content if type(block) is ToolCall and not block.fault]
    assert expected == {
        "text": text_of(completion.content),
        "calls": [
            {"call_id": c.call_id, "name": c.name, "arguments": json.loads(c.arguments)} for c in calls
        ],
        "usage": msgspec.structs.asdict(completion.usage),
        "finish": completion.finish,
    }
    for size in (1, 3, 64, 1000):
        assert read(Reader, *(stream[at : at + size] for at in range(0, len(stream), size)))[0] == completion
