import io
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

from snaffle.cli.chat import markdown

BLOCKS = [
    "# Heading",
    "Setext\n======",
    "Some *text* with `code`,\nand a second line.",
    "- one\n- two\n  - nested\n\n  more",
    "3. three\n4. four\n   ```py\n   x = 1\n\n   y = 2\n   ```",
    "```sh\n\nls\n\n# not a heading\n```",
    "| a | b |\n|---|---|\n| 1 | 二 |",
    "> quoted\n> more",
    "    indented",
    "---",
]

LONG = {
    "paragraphs": lambda n: "".join(f"w{i} **is** here.\n\n" for i in range(n)),
    "one paragraph": lambda n: "".join(f"w{i} is here.\n" for i in range(n)),
    "one line": lambda n: "".join(f"w{i} is here. " for i in range(n)),
    "code": lambda n: "```py\n" + "".join(f"# w{i} = __x__\n\n" for i in range(n)) + "```",
    "code in a list": lambda n: "1. a\n   - b\n     ```\n" + "".join(f"     # w{i}\n" for i in range(n)),
    "list": lambda n: "".join(f"1. w{i}\n   - more\n" for i in range(n)),
    "table": lambda n: "| a | b |\n|---|---|\n" + "".join(f"| w{i} | x |\n" for i in range(n)),
    "quote": lambda n: "".join(f"> w{i} is here.\n" for i in range(n)),
}


def streamed(text, size):
    stream = markdown.MarkdownStream(Console(file=(out := io.StringIO()), width=60))
    for start in range(0, len(text), size):
        stream.feed(text[start : start + size])
        stream.settle()
    stream.finish()
    return out.getvalue()


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.sampled_from(BLOCKS), max_size=6), st.integers(1, 40))
def test_how_a_reply_is_cut_into_chunks_does_not_show(blocks, size):
    text = "\n\n".join(blocks)
    assert streamed(text, size) == streamed(text, 10_000)


@pytest.mark.parametrize("shape", LONG)
def test_a_long_block_loses_nothing_and_no_step_parses_more_than_a_window(shape, monkeypatch):
    parse, sizes = markdown._parser.parse, []
    monkeypatch.setattr(markdown._parser, "parse", lambda text: sizes.append(len(text)) or parse(text))
    shown = streamed(LONG[shape](1500), 700)
    assert re.findall(r"w(\d+)", shown) == [str(number) for number in range(1500)]
    assert max(sizes) < 1.5 * markdown.WINDOW
    assert "|" not in shown and "```" not in shown


@pytest.mark.parametrize("shape", ["code", "code in a list", "list"])
def test_the_seams_in_a_long_block_do_not_show(shape, monkeypatch):
    text = LONG[shape](900)
    in_parts = streamed(text, 700)
    monkeypatch.setattr(markdown, "WINDOW", 10**6)
    whole = streamed(text, 10**6)
    assert [line.split() for line in in_parts.split("\n")] == [line.split() for line in whole.split("\n")]


@pytest.mark.parametrize(
    "text", ["List<String>", "<div>\nhi\n</div>", "[1]: http://localhost/", "[red]x[/red] :smile:"]
)
def test_what_is_not_markup_here_stays_text(text):
    assert streamed(text, 3).strip() == text


def test_a_narrow_table_wraps_and_cuts_nothing():
    assert streamed(f"| a | b |\n|-|-|\n| {'x' * 100} | {'y' * 100} |", 10).count("x") == 100
