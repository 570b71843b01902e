"""`@path` in a user's message."""

import os

import pytest

from snaffle import Document
from snaffle.kernel import SnaffleError
from snaffle.services.content import Image, text_of
from snaffle.services.mentions import Mentions
from tests.agent_rig import scripted

PNG = b"\x89PNG\r\n\x1a\n\0\0"


@pytest.fixture
async def opened(tmp_path):
    async with scripted([], profile="default", workspace=tmp_path) as (harness, _):
        yield harness.kernel.get(Mentions), await harness.agent()


async def test_a_name_is_found_as_people_write_it(opened, tmp_path):
    mentions, agent = opened
    for name in ("a.py", "b c.txt", "计划.md", "计划"):
        (tmp_path / name).write_text("text")
    for text, attached in {
        "See @a.py.": ("a.py",),
        "(@a.py), @a.py's and @./a.py": ("a.py",),
        '@"b c.txt"!': ("b c.txt",),
        "请看@a.py的内容": ("a.py",),
        "请看@计划.md，然后看@a.py。": ("计划.md", "a.py"),
        "me@a.py @property @a.pyc @ @" + "x" * 999: (),
    }.items():
        expanded = await mentions.expand(agent, text)
        assert (expanded.content[0].text, expanded.attached) == (text, attached)


async def test_texts_images_pdfs_and_folders_are_attached(opened, tmp_path):
    mentions, agent = opened
    (tmp_path / "d").mkdir()
    for name, data in {"d/wide": "宽 %PDF-".encode("utf-16"), "i": PNG, "p": b"%PDF-1.4\n"}.items():
        (tmp_path / name).write_bytes(data)
    content = (await mentions.expand(agent, "@d/wide @i @p @d")).content
    assert Image("image/png", PNG) in content
    assert Document("application/pdf", b"%PDF-1.4\n", "p") in content
    assert '<file path="d/wide">\n宽 %PDF-\n</file>' in text_of(content)
    assert '<folder path="d">\nwide\n</folder>' in text_of(content)


async def test_what_cannot_be_attached_is_refused_with_its_reason(opened, tmp_path, home):
    mentions, agent = opened
    (home / "private").write_text("private")
    (tmp_path / "link").symlink_to(home / "private")
    (tmp_path / "long").write_text("x" * 300_000)
    (tmp_path / "binary").write_bytes(b"\0\xff")
    os.mkfifo(tmp_path / "pipe")
    reasons = {"link": "hidden", home: "hidden", "long": "256 KiB", "binary": "UTF-8", "pipe": "regular"}
    for name, reason in reasons.items():
        with pytest.raises(SnaffleError, match=reason):
            await mentions.expand(agent, f"@{name}")
    assert await mentions.complete(agent.workspace, f"{home}/") == []
    assert await mentions.complete(agent.workspace, "L") == ["@link", "@long"]
