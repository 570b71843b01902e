import base64
import html
import json
import re
import shlex
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snaffle.support.masking import MaskedStream, Masker

SECRET = "front+a/b c\"d'e\\f&<é😀=back"
SPELLINGS = {
    "raw": str,
    "json": json.dumps,
    "json in utf-8": lambda text: json.dumps(text, ensure_ascii=False),
    "json with slashes escaped": lambda text: json.dumps(text).replace("/", "\\/"),
    "json in json": lambda text: json.dumps(json.dumps(text)),
    "repr": repr,
    "ascii": ascii,
    "bytes": lambda text: repr(text.encode()),
    "repr in json": lambda text: json.dumps(repr(text)),
    "url": lambda text: quote(text, ""),
    "url path": quote,
    "form": quote_plus,
    "url in lower case": lambda text: quote(text, "").lower(),
    "url in a url": lambda text: quote(quote(text, ""), ""),
    "html": html.escape,
    "shell": shlex.quote,
}


@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
def test_a_secret_is_masked_in_every_spelling_wherever_a_stream_splits_it(spell):
    masker, text = Masker([SECRET]), f"before {spell(SECRET)} after"
    assert re.fullmatch(r"""before b?["'\\]*\[secret]["'\\]* after""", masker.mask(text))
    for pieces in [list(text), *([text[:cut], text[cut:]] for cut in range(len(text)))]:
        stream = MaskedStream(lambda: masker)
        assert "".join(map(stream.feed, pieces)) + stream.flush() == masker.mask(text)


@pytest.mark.parametrize("user", ["a", "me", "you"])
def test_a_password_is_masked_in_a_basic_header(user):
    header = base64.b64encode(f"{user}:{SECRET}".encode()).decode()
    left = Masker([SECRET]).mask(header).split("[secret]")
    assert len(left) == 2 and len(left[0]) <= 8 and len(left[1]) <= 4


def test_secrets_that_overlap_leave_nothing_of_either():
    assert Masker(["abcd-1234", "1234-wxyz"]).mask("(abcd-1234-wxyz)") == "([secret])"


def test_each_line_of_a_private_key_is_masked_where_lines_are_numbered():
    first, second = "A1b2" * 16, "C3d4" * 16
    masker = Masker([f"-----BEGIN KEY-----\n{first}\n{second}\n-----END KEY-----"])
    assert masker.mask(f"2\t{first}\r\n3\t{second}") == "2\t[secret]\r\n3\t[secret]"


def test_a_stream_holds_back_only_what_could_start_a_secret():
    stream = MaskedStream(lambda: Masker(["sk-0123456789"]))
    assert [*map(stream.feed, ["50%...", " sk-01", "x\n", "sk"]), stream.flush()] == [
        "50%...",
        " ",
        "sk-01x\n",
        "",
        "sk",
    ]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.text("ab/\\%", min_size=8, max_size=10), min_size=1, max_size=2), st.data())
def test_a_stream_gives_what_the_whole_text_would(secrets, data):
    masker = Masker(secrets)
    parts = st.sampled_from([*secrets, *map(quote_plus, secrets), *map(repr, secrets), "a", "b/", " "])
    text = " ".join(data.draw(st.lists(parts, max_size=5)))
    size, stream = data.draw(st.integers(1, 12)), MaskedStream(lambda: masker)
    shown = [stream.feed(text[start : start + size]) for start in range(0, len(text), size)]
    assert "".join(shown) + stream.flush() == masker.mask(text)
    assert not any(secret in masker.mask(text) for secret in secrets)
