"""`read`, `write` and `edit`, on files as people save them."""

import codecs
import json
import os
import resource
import signal
import stat

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from snaffle.plugins.workspace.files.reading import MAX_FILE
from snaffle.plugins.workspace.files.text import Document
from snaffle.services.cards import DiffCard, ReadCard
from snaffle.services.content import Image
from snaffle.testing import call
from tests.plugins.core.tools.rig import text
from tests.plugins.workspace.rig import open_bench, put

BEFORE, AFTER = "one\n二\nthree\nfour\n", "one\n贰\nand\nTHREE\nfour\n"
FORMS = {
    "lf": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "no final newline": lambda text: text.rstrip().encode(),
    "notepad's unicode": lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-32": lambda text: codecs.BOM_UTF32_LE + text.encode("utf-32-le"),
}


@pytest.mark.parametrize("form", FORMS)
async def test_a_file_reads_the_same_and_keeps_its_form(bench, work, form):
    saved, name = FORMS[form], "说明 文件.txt"
    put(work, {name: saved(BEFORE)})
    assert await bench.read(name) == "1\tone\n2\t二\n3\tthree\n4\tfour"
    await bench.edit(name, "二\nthree", "贰\nand\nTHREE")
    assert (work / name).read_bytes() == saved(AFTER)
    await bench.write(name, BEFORE.rstrip() if form == "no final newline" else BEFORE)
    assert (work / name).read_bytes() == saved(BEFORE)


async def test_mixed_endings_stay_with_their_lines(bench, work):
    put(work, {"a": b"a\r\nb\nc\r\nd\ne"})
    await bench.read("a")
    await bench.edit("a", "a\nb\nc\n", "a\nB\nc\nmore\n")
    assert (work / "a").read_bytes() == b"a\r\nB\nc\r\nmore\nd\ne"
    await bench.write("a", "a\nB\nC\nmore\nd\ne")
    assert (work / "a").read_bytes() == b"a\r\nB\nC\r\nmore\nd\ne"


@settings(derandomize=True, deadline=None, database=None)
@given(st.binary(max_size=40), st.binary(max_size=40))
def test_an_edit_keeps_every_other_byte(head, tail):
    head, tail = (b" " + part.replace(b"\0", b"") + b" " for part in (head, tail))
    document = Document.of("a", head + b"<needle>" + tail, None)
    assert document.encoded(document.edited("<needle>", "pin", False)[0]) == head + b"pin" + tail


async def test_bytes_that_are_not_utf8_are_shown_and_kept(bench, work):
    put(work, {"a": b"caf\xe9 = 1\n"})
    assert (await bench.read("a")).startswith("1\tcaf\\xe9 = 1\n[The file is not UTF-8")
    await bench.edit("a", "= 1", "= 2")
    assert "could garble it" in await bench.edit("a", "= 2", "= é")
    assert "would garble it" in await bench.write("a", "café = 3\n")
    assert (work / "a").read_bytes() == b"caf\xe9 = 2\n"


async def test_a_named_encoding_is_used_for_later_changes(bench, work):
    put(work, {"a": "你好\n".encode("gbk"), "b": "hi\n".encode("utf-16-le")})
    assert await bench.read("a", encoding="gbk") == "1\t你好"
    await bench.edit("a", "你好", "再见")
    assert "cannot hold '😀'" in await bench.edit("a", "再见", "😀")
    assert (work / "a").read_bytes() == "再见\n".encode("gbk")
    assert 'encoding="utf-16-le"' in await bench.read("b")
    assert await bench.read("b", encoding="utf-16-le") == "1\thi"
    for wrong in ("klingon", "zlib", "rot13"):
        assert "Cannot read" in await bench.read("a", encoding=wrong)


@pytest.mark.parametrize("content", ["", "old\n"])
async def test_a_file_that_was_not_read_is_not_changed(bench, work, content):
    put(work, {"a": content})
    assert "has not been read" in await bench.write("a", "new")
    assert "has not been read" in await bench.edit("a", "old", "new")
    assert (work / "a").read_text() == content


async def test_a_file_that_changed_since_is_not_changed(bench, work):
    put(work, {"a": "old 1"})
    await bench.read("a")
    before = (work / "a").stat()
    put(work, {"a": "old 2"})
    os.utime(work / "a", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "has changed since" in await bench.edit("a", "old", "new")
    assert "has changed since" in await bench.write("a", "new")
    await bench.read("a")
    await bench.edit("a", "old", "new")
    assert (work / "a").read_text() == "new 2"


async def test_each_session_reads_for_itself_and_only_one_of_a_race_wins(bench, work):
    put(work, {"a": "old"})
    agents, results = [await bench.harness.agent() for _ in range(4)], {}
    await bench.read("a")

    async def write(agent):
        results[agent.id] = await bench.tools.call("write", {"file_path": "a", "content": agent.id}, agent)

    await write(agents[0])
    assert "has not been read" in text(results[agents[0].id])
    for agent in agents:
        await bench.tools.call("read", {"file_path": "a"}, agent)
    async with trio.open_nursery() as nursery:
        for agent in agents:
            nursery.start_soon(write, agent)
    assert [id for id, result in results.items() if not result.is_error] == [(work / "a").read_text()]


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("x = 1", "y", "matches 3 places"),
        ("x = 1", "y", "at lines 1, 2, 4"),
        ("aa", "b", "matches 2 places"),
        ("if  aaa:", "b", "other whitespace"),
        ("absent", "b", "is not in"),
        ("", "b", "is empty"),
        ("aaa", "aaa", "nothing would change"),
    ],
)
async def test_an_edit_that_cannot_be_made_says_why(bench, work, old, new, said):
    put(work, {"a": (content := "x = 1\nx = 1\nif aaa:\n\tx = 1\n")})
    await bench.read("a")
    assert said in await bench.edit("a", old, new)
    assert (work / "a").read_text() == content


async def test_replace_all_counts_and_takes_its_strings_literally(bench, work):
    put(work, {"a": "a.* ab a.*"})
    await bench.read("a")
    assert "in 2 places" in await bench.edit("a", "a.*", r"\1\n", replace_all=True)
    assert (work / "a").read_text() == r"\1\n ab \1\n"


async def test_text_that_the_model_was_not_shown_is_not_written_over(work, monkeypatch):
    monkeypatch.setenv("SCRATCH_TOKEN", "made-up-0123456789")
    put(work, files := {"env": "KEY=made-up-0123456789\nN=1\n", "wide": "x" * 5000 + "\nN=1\n"})
    async with open_bench(work) as bench:
        for name, content in files.items():
            seen = "".join(line.partition("\t")[2] + "\n" for line in (await bench.read(name)).split("\n"))
            assert "would be lost" in await bench.write(name, seen)
            await bench.edit(name, "N=1", "N=2")
            assert (work / name).read_text() == content.replace("N=1", "N=2")


async def test_a_write_makes_folders_and_keeps_the_mode(bench, work):
    await bench.write("新/deep/run.sh", "a\n")
    (script := work / "新/deep/run.sh").chmod(0o751)
    await bench.edit(script, "a", "b")
    assert (script.read_text(), stat.S_IMODE(script.stat().st_mode)) == ("b\n", 0o751)
    assert os.listdir(script.parent) == ["run.sh"]


async def test_a_write_that_fails_halfway_leaves_the_old_file(bench, work):
    put(work, {"a": "old"})
    await bench.read("a")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        said = await bench.write("a", "x" * 5000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert "File too large" in said
    assert (os.listdir(work), (work / "a").read_text()) == (["a"], "old")


async def test_a_read_only_file_is_refused(bench, work):
    put(work, {"a": "old"})
    (work / "a").chmod(0o444)
    await bench.read("a")
    assert "read-only" in await bench.edit("a", "old", "new")
    assert (os.listdir(work), (work / "a").read_text()) == (["a"], "old")


async def test_a_symbolic_link_stays_a_link(bench, work):
    put(work, {"real": "old"})
    (work / "link").symlink_to("real")
    await bench.read("link")
    assert await bench.edit("link", "old", "new") == f"Edited {work / 'real'}."
    assert ((work / "link").is_symlink(), (work / "real").read_text()) == (True, "new")


async def test_a_hard_link_does_not_carry_a_change_out_of_the_workspace(bench, work, outside):
    put(outside, {"store": "old"})
    os.link(outside / "store", work / "a")
    await bench.read("a")
    assert "other hard links (1) keep the old content" in await bench.edit("a", "old", "new")
    assert ((work / "a").read_text(), (outside / "store").read_text()) == ("new", "old")


async def test_pages_lead_through_a_long_file(bench, work):
    put(work, {"a": "".join(f"line {n}\n" for n in range(1, 5001))})
    assert (
        await bench.read("a", offset=7, limit=1) == "7\tline 7\n[Lines 7 to 7 of 5000. Go on with offset=8.]"
    )
    seen = []
    while len(seen) < 5000:
        page = await bench.read("a", offset=len(seen) + 1)
        assert len(page) < 30_000
        seen += [line for line in page.split("\n") if not line.startswith("[")]
    assert seen == [f"{n}\tline {n}" for n in range(1, 5001)]
    assert "past the last line" in await bench.read("a", offset=5001)


async def test_a_huge_file_gives_its_start_and_cannot_be_changed(bench, work):
    put(work, {"log": "日志\n" * (MAX_FILE // 7 + 10)})
    os.truncate(work / "log", 2**34)
    said = await bench.read("log", limit=1)
    assert said.startswith("1\t日志\n") and "Only its first 16 MiB" in said and "UTF-8" not in said
    assert "is over 16 MiB" in await bench.edit("log", "日志", "x", replace_all=True)


async def test_what_is_not_a_text_file_gets_a_short_answer(bench, work):
    put(work, {"blob": bytes(range(256)), "empty": "", "src/main.py": "", "src/sub/a": ""})
    os.mkfifo(work / "pipe")
    (work / "loop").symlink_to("loop")
    for path, said in {
        "blob": "is a binary file",
        "empty": "The file is empty",
        "pipe": "not a regular file",
        "loop": "loops",
        "src": "1\tmain.py\n2\tsub/\n[It is a folder, with 2 entries.]",
        "src/mian.py": 'does not exist. Did you mean "main.py"?',
        "blob/a": "does not exist",
        "x" * 300: "too long",
        "a\0b": "no NUL",
    }.items():
        assert said in await bench.read(path)
    assert "is a folder" in await bench.write("src", "x")
    assert "names a folder" in await bench.write("new/", "")
    assert "not a regular file" in await bench.write("pipe", "x")
    assert "Not a directory" in await bench.write("blob/a", "x")


async def test_an_image_is_known_by_its_content(bench, work):
    put(work, {"shot": (png := b"\x89PNG\r\n\x1a\n" + bytes(20)), "notes.png": "GIF89a is a format"})
    assert (await bench.call("read", file_path="shot")).content == (Image("image/png", png),)
    assert await bench.read("notes.png") == "1\tGIF89a is a format"


async def test_cards(bench, work):
    put(work, {"a": "one\ntwo\n"})
    path = str(work / "a")
    assert (await bench.call("read", file_path="a", offset=2)).card == ReadCard(path, "two", 2)
    edited = await bench.call("edit", file_path="a", old_string="two", new_string="2")
    assert edited.card == DiffCard(path, "@@ -1,2 +1,2 @@\n one\n-two\n+2\n")
    written = await bench.call("write", file_path="b", content="new\n")
    assert written.card == DiffCard(str(work / "b"), "@@ -0,0 +1,1 @@\n+new\n")


def unnumbered(page):
    return "".join(line.partition("\t")[2] + "\n" for line in page.split("\n") if "\t" in line)


async def test_a_write_needs_every_line_to_have_been_seen_even_after_an_edit(bench, work):
    put(work, {"a": (content := "".join(f"line {n}\n" for n in range(1, 31)))})
    await bench.read("a", limit=10)
    assert "not seen whole (20, from line 11)" in await bench.write("a", "new")
    await bench.read("a", offset=21)
    await bench.edit("a", "line 2\n", "two\nand\nmore\n")
    assert "not seen whole (10, from line 13)" in await bench.write("a", "new")
    assert (work / "a").read_text() == content.replace("line 2\n", "two\nand\nmore\n")
    await bench.read("a", offset=13, limit=10)
    await bench.write("a", "new")
    assert (work / "a").read_text() == "new"


async def test_a_placeholder_is_saved_in_no_file(work, monkeypatch):
    monkeypatch.setenv("SCRATCH_TOKEN", "made-up-0123456789")
    put(work, files := {"env": "KEY=made-up-0123456789\n# [secret]\n", "wide": "x" * 5000 + "\nN=1\n"})
    async with open_bench(work) as bench:
        for name in files:
            bench.model.script += [call("read", file_path=name), "Read."]
            await bench.agent.run("Read it.")
            seen = unnumbered(await bench.read(name))
            assert "stands for text" in await bench.write("copy", seen)
            assert "stands for text" in await bench.edit(name, seen[-4:], seen)
            assert "would be lost" in await bench.write(name, "N=2\n")
    assert {path.name: path.read_text() for path in work.iterdir()} == files


async def test_text_that_only_looks_like_a_placeholder_is_saved(bench, work):
    await bench.write("a.toml", "[secret]\nlength = 8\n")
    await bench.read("a.toml")
    await bench.edit("a.toml", "length = 8", "# The [secret] table.")
    assert (work / "a.toml").read_text() == "[secret]\n# The [secret] table.\n"


async def test_no_part_of_a_secret_shows_at_the_cut_of_a_line(work, monkeypatch):
    monkeypatch.setenv("SCRATCH_TOKEN", "made-up-0123456789")
    put(work, {"a": "x" * 1985 + "made-up-0123456789" + "y" * 100 + "\nend\n"})
    async with open_bench(work) as bench:
        assert "x[secret]yyyyyyy[… 93 more characters]" in await bench.read("a")


async def test_line_endings_change_when_asked_and_only_then(bench, work):
    put(work, {"a": b"one\r\ntwo\r\n"})
    await bench.read("a")
    for result in (
        await bench.call("write", file_path="a", content="one\ntwo\n"),
        await bench.call("edit", file_path="a", old_string="\r\n", new_string="\n", replace_all=True),
    ):
        assert result.is_error and 'line_endings="lf"' in text(result)
    assert "line endings kept" in await bench.write("a", "one\n2\n")
    for endings, saved in {"lf": b"one\n2\n", "crlf": b"one\r\n2\r\n"}.items():
        await bench.call("write", file_path="a", content="one\n2\n", line_endings=endings)
        assert (work / "a").read_bytes() == saved


@pytest.mark.parametrize(
    ("real", "typed", "named"),
    [
        ("It\u2019s", "It's", "U+2019 RIGHT SINGLE QUOTATION MARK where you wrote U+0027 APOSTROPHE"),
        ("cafe\u0301 noir", "caf\u00e9 noir", "U+0301 COMBINING ACUTE ACCENT"),
        ("9.41\u202fPM", "9.41 PM", "U+202F NARROW NO-BREAK SPACE"),
        ("a\u200bb", "ab", "U+200B ZERO WIDTH SPACE where you wrote nothing"),
        ("f(x)", "f\uff08x)", "U+FF08 FULLWIDTH LEFT PARENTHESIS"),
    ],
)
async def test_characters_that_only_look_alike_are_named(bench, work, real, typed, named):
    put(work, {"a": f"\u2026\r\n\u00e9\u2026 {real}\r\nend", f"{real}/{real}": ""})
    await bench.read("a")
    said = await bench.edit("a", f"{typed}\nend", "x")
    assert "Line 2 only" in said and named in said and said.endswith(json.dumps(f"{real}\nend") + ".")
    for path in (f"{real}/{typed}", f"{typed}/{real}"):
        said = await bench.read(path)
        assert named in said and json.dumps(real) in said
