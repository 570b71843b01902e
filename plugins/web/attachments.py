"""Files that come with a message, on their way into it and back out."""

import re
from collections.abc import Callable, Iterable, Sequence

from snaffle.kernel import SnaffleError
from snaffle.plugins.web.messages import Body
from snaffle.services.content import Content, Document, Text, attachment, decoded
from snaffle.services.log import UserQueued

_QUOTED = re.compile(r'\n\n<(?:file|folder) (name|path)="([^\n]*)"(?:/>|>\n(.*)\n</\w+>)', re.DOTALL)
"""A file in a message. It has a `name` if it was uploaded, and a `path` if it was named as `@path`."""


class File(Body, frozen=True):
    """An image, a PDF or a text file. In JSON its `data` is base64."""

    name: str
    data: bytes


def content_of(text: str, files: Iterable[File], mask: Callable[[str], str]) -> list[Content]:
    """Return the blocks of a message, with secrets masked in its files. It has none if it is empty."""
    said: list[Content] = [Text(text)] if text.strip() else []
    return said + [_block(file, mask) for file in files]


def _block(file: File, mask: Callable[[str], str]) -> Content:
    name = " ".join(file.name.split())
    if (text := decoded(file.data)) is not None and not text.startswith("%PDF-"):
        return Text(f'\n\n<file name="{name}">\n{mask(text)}\n</file>')
    try:
        return attachment(file.data, name)
    except SnaffleError:
        raise SnaffleError(
            f"{name} is not a PNG, JPEG, GIF or WebP image, a PDF, or text in UTF-8 or UTF-16."
            " Convert it, or put it in the workspace and name it in your message."
        ) from None


def attached(text: str) -> tuple[str, str] | None:
    """Return the name and the text of the file that a block quotes, if it does."""
    return (match[2], match[3] or "") if (match := _QUOTED.fullmatch(text)) else None


def handed_back(messages: Sequence[UserQueued]) -> dict[str, object]:
    """Return messages that will not run as they were sent: their texts, and any uploaded files."""
    texts, files = list[str](), list[File]()
    for message in messages:
        typed, blocks = "", iter(message.content)
        for block in blocks:
            if not isinstance(block, Text):
                name = block.name if type(block) is Document else block.media_type.replace("/", ".")
                files.append(File(name, block.data))
            elif not (match := _QUOTED.fullmatch(block.text)):
                typed += block.text
            elif match[3] is None:
                next(blocks, None)  # The image or PDF at this path, which the text still names.
            elif match[1] == "name":
                files.append(File(match[2], match[3].encode()))
        texts.append(typed)
    return {"unsent": texts, "files": files} if files else {"unsent": texts}
