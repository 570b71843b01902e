import base64
import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from mcp import types

from snaffle.plugins.mcp import translation
from snaffle.services.content import Image, Text

NAMES = st.text("a_-. é", max_size=5) | st.text("ab_", min_size=25, max_size=80)
PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)


@settings(derandomize=True, deadline=None)
@given(st.sets(st.tuples(NAMES, NAMES), max_size=30))
@example({("a", "b__c"), ("a__b", "c"), ("a_", "b"), ("a", "_b"), ("a", "b.c"), ("a", "b_c")})
def test_names_are_legal_and_distinct_and_begin_with_their_server(pairs):
    names = {translation.name(*pair): pair for pair in pairs}
    assert len(names) == len(pairs)
    for name, (server, _) in names.items():
        assert re.fullmatch("[A-Za-z0-9_-]{1,64}", name)
        assert {other for other, _ in pairs if name.startswith(translation.prefix(other))} == {server}


def test_names_do_not_change():
    assert translation.name("git_hub", "get-issue") == "mcp__git_hub__get-issue"
    assert translation.name("s", "files.read") == "mcp__s__files_read-601e4eb6"


def binary(kind, media_type, data):
    return {"type": kind, "mimeType": media_type, "data": base64.b64encode(data).decode()}


def shown(*content):
    return translation.value(types.CallToolResult.model_validate({"content": content}))


def test_blocks_are_kept_apart_and_an_image_goes_by_its_bytes():
    a, b = ({"type": "text", "text": text} for text in "ab")
    expected = [Text("a"), Text("\n"), Text("b"), Image("image/png", PNG)]
    assert shown(a, b, binary("image", "image/jpeg", PNG)) == expected
    assert shown() == [Text("(no output)")]


@pytest.mark.parametrize(
    "block",
    [
        binary("image", "image/svg+xml", b"<svg/>"),
        binary("image", "image/png", b""),
        binary("audio", "audio/wav", b"RIFF0000WAVE"),
        {"type": "image", "mimeType": "image/png", "data": "é"},
    ],
)
def test_what_no_provider_takes_becomes_a_note(block):
    [note] = shown(block)
    assert "left out" in note.text and block["mimeType"] in note.text
