import re

import pytest

from snaffle.plugins.web import markup
from snaffle.plugins.web.preview import MAX_TAIL, split

DOCUMENT = """# Title

Some *text*
over two lines.

1. one
2. two

   more of two
3. three

```python
a = 1

b = 2
```
Heading
-------

| a | b |
|---|---|
| 1 | 2 |

> quoted
> on

The end."""


def stream(text, size):
    """Return the HTML that a page ends with, and the longest tail that it was sent."""
    html, tail, longest = "", "", 0
    for start in range(0, len(text), size):
        settled, tail = split(tail + text[start : start + size])
        html, longest = html + markup.markdown(settled), max(longest, len(tail))
    return str(html + markup.markdown(tail)), longest


@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["lf", "crlf"])
@pytest.mark.parametrize("size", [1, 2, 7, 50])
def test_a_reply_in_pieces_looks_like_the_whole(size, newline):
    html, longest = stream(DOCUMENT.replace("\n", newline), size)
    assert html == markup.markdown(DOCUMENT) and longest < 120


@pytest.mark.parametrize(
    ("opening", "line", "closing", "shape"),
    [
        ("```\n", "# w{}\n", "```\n", r"^(?:.*<pre>)?# w(\d+)$"),
        ("", "- w{}\n", "", r"<li>w(\d+)</li>"),
        ("| a |\n|---|\n", "| w{} |\n", "", r"<td>w(\d+)</td>"),
        ("", "w{}\n", "", r"w(\d+)"),
    ],
    ids=["code", "list", "table", "paragraph"],
)
def test_a_long_block_keeps_its_form_and_is_not_sent_again_and_again(opening, line, closing, shape):
    text = opening + "".join(map(line.format, range(3000))) + closing + "\nAfter."
    html, longest = stream(text, 701)
    assert re.findall(shape, html, re.MULTILINE) == [str(number) for number in range(3000)]
    assert html.endswith("<p>After.</p>\n") and longest < 2 * MAX_TAIL


def test_a_line_with_no_end_is_not_sent_again_and_again():
    html, longest = stream("字" * 20_000, 100)
    assert html.count("字") == 20_000 and longest <= MAX_TAIL
