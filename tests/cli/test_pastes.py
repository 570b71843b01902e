"""A paste reaches the editor in one piece, however the terminal cuts it up."""

import os

import pytest

from snaffle.cli.chat.stand_in import WholePastes


@pytest.mark.parametrize("size", [1, 4, 7])
def test_a_paste_is_held_until_its_end_and_keys_are_not(size):
    text = "ab\x1b[200~" + "pasted 北京" * 10 + "\x1b[201~" + "typed after it"
    reading, writing = os.pipe()
    with open(reading, "rb"), open(writing, "wb", 0) as terminal:
        reader = WholePastes(reading, "utf-8")
        terminal.write(text.encode())
        pieces = [reader.read(size) for _ in range(len(text.encode()))]
    assert "".join(pieces) == text
    assert any("pasted 北京" * 10 in piece for piece in pieces)
