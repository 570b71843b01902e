"""Output reads as it would on a terminal, however it is cut into pieces."""

import pyte
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snaffle.support.screen import HEIGHT, WIDTH, CodeFilter, Screen, as_shown


@pytest.mark.parametrize(
    ("output", "shown"),
    [
        ("\x1b[1;38;5;196mred\x1b(B\x1b[m\x07 ok\n", "red ok\n"),
        ("10%\r50%\r100%\ndone", "100%\ndone"),
        ("loading...\rok        \n", "ok\n"),
        ("a\r\nb\r\r\nc\r", "a\nb\nc"),
        ("working\r\x1b[Kok\n", "ok\n"),
        ("a: 1\nb: 1\n\x1b[2Aa: 2\nb: 2\n", "a: 2\nb: 2\n"),
        ("N\x08NA\x08A _\x08x", "NA x"),
        ("\x1b]8;;http://example.com\x1b\\link\x1b]8;;\x1b\\ \x1b]0;title\x07\x1b[?25l", "link "),
        ("error\n\x1b[H\x1b[2Jframe 1\n\x1b[H\x1b[2Jframe 2\n", "error\nframe 2\n"),
        ("\x1b]never ends\nnext\n", "never ends\nnext\n"),
        ("last words\x1b]0;with no end", "last words"),
        ("tabs\tand  \n\n\0 北京\n\n", "tabs\tand  \n\n\0 北京\n\n"),
        ("\x1b[99999999Cx\x1b[99999999By", " " * 500 + "x\n" + " " * 500 + "y"),
    ],
)
def test_output_is_shown_as_a_terminal_would(output, shown):
    assert as_shown(output) == shown


PARTS = ["ab", "xyz", " ", "\n", "\r", "\r\n", "\x08", "\x1b[31m", "\x1b[K", "\x1b[1K", "\x1b[2K", "\x1b[J"]
PARTS += ["\x1b[A", "\x1b[2A", "\x1b[2C", "\x1b[D", "\x1b[3G", "\x1b[F", "\x1b]0;title\x07"]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.sampled_from(PARTS), max_size=25).map("".join), st.integers(1, 9))
def test_it_agrees_with_a_terminal_emulator_in_pieces_of_any_size(output, size):
    codes, screen, terminal = CodeFilter(), Screen(), pyte.Screen(80, 30)
    pieces = [screen.feed(codes.feed(output[at : at + size])) for at in range(0, len(output), size)]
    pyte.Stream(terminal).feed(output.replace("\n", "\r\n"))

    def trimmed(lines):
        return "\n".join(line.rstrip() for line in lines).rstrip()

    assert trimmed(("".join(pieces) + screen.end()).split("\n")) == trimmed(terminal.display)


@pytest.mark.parametrize("piece", ["line\n" * 333, "x" * 3001, "\n", "a\n" * 199 + "b" * 9000])
def test_long_output_is_handed_on_whole_and_little_is_held(piece):
    screen = Screen()
    settled = "".join(screen.feed(piece) for _ in range(500))
    assert settled + (rest := screen.end()) == piece * 500
    assert len(rest) <= max(2 * WIDTH, 5 * HEIGHT)
