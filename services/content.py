"""The blocks that messages and tool results are made of."""

import codecs
import re
from collections.abc import Iterable
from typing import Any

import msgspec

from snaffle.kernel import SnaffleError

_IMAGE_STARTS = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a.{,20}\0",
    "image/webp": rb"RIFF....WEBP",
}


class _Block(msgspec.Struct, frozen=True, gc=False, omit_defaults=True, tag_field="type"):
    pass


class Text(_Block, frozen=True, tag="text"):
    """A piece of text."""

    text: str


class Image(_Block, frozen=True, tag="image"):
    """The bytes of an image file, as in `Image("image/png", path.read_bytes())`."""

    media_type: str
    data: bytes


class Document(_Block, frozen=True, tag="document"):
    """The bytes of a PDF, as in `Document("application/pdf", path.read_bytes(), path.name)`."""

    media_type: str
    data: bytes
    name: str = "document.pdf"


class Reasoning(_Block, frozen=True, tag="reasoning"):
    """A model's thinking. `opaque` is JSON that its adapter sends back to the model that made it."""

    text: str
    opaque: Any = None


class ToolCall(_Block, frozen=True, tag="tool_call"):
    """A model's request to run a tool.

    `arguments` is always the text of a JSON object, so that later requests are valid whatever the
    model wrote. A call that must not run (broken JSON, cut by the token limit) has `{}` there, and
    `fault` tells the model why.
    """

    call_id: str
    name: str
    arguments: str = "{}"
    fault: str | None = None
    opaque: Any = None


Content = Text | Image | Document
"""What users and tools say."""

ReplyBlock = Text | Image | Reasoning | ToolCall
"""What models say."""


def text_of(blocks: Iterable[Content | ReplyBlock]) -> str:
    """Join the text blocks, leaving out the others."""
    return "".join([block.text for block in blocks if type(block) is Text])


def image_type(data: bytes) -> str | None:
    """Return the media type, if this is an image of a kind that providers take."""
    return next((kind for kind, start in _IMAGE_STARTS.items() if re.match(start, data, re.S)), None)


def attachment(data: bytes, name: str | None = None) -> Image | Document:
    """Return a file's block. Providers refuse one that is not of its stated type, so the bytes decide."""
    if media_type := image_type(data):
        return Image(media_type, data)
    if b"%PDF-" in data[:1024]:
        return Document("application/pdf", data, well_formed(name or "document.pdf"))
    raise SnaffleError(
        f"{name or 'The file in this message'} is not a PNG, JPEG, GIF, WebP or PDF file."
        " Convert it, or send its text as a string."
    )


def decoded(data: bytes) -> str | None:
    """Return the text of a file in UTF-8 or UTF-16, or None if it is no such text."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else text


def well_formed(text: str) -> str:
    """Join surrogate pairs and turn lone surrogates, which UTF-8 cannot hold, into U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
