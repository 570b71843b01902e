"""`glob` and `grep`, on the system's ripgrep."""

import pytest

from snaffle.services.cards import SearchCard
from tests.plugins.workspace.rig import git, needs_git, needs_ripgrep, open_bench, put

TREE = {
    ".gitignore": "build/\n*.log\n/src/generated/\nskipped.py\n",
    **dict.fromkeys(
        ["top.py", "src/a.py", "src/b.ts", "src/deep/c.py", ".ci/d.py", "文档/说 明.md"], "needle\n"
    ),
    **dict.fromkeys(["build/e.py", "x.log", "src/generated/f.py", "skipped.py"], "needle\n"),
}
PYTHON = [".ci/d.py", "src/a.py", "src/deep/c.py", "top.py"]


@needs_ripgrep
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"pattern": "*.py"}, PYTHON),
        ({"pattern": "**/*.py"}, PYTHON),
        ({"pattern": "./*.py"}, ["top.py"]),
        ({"pattern": "src/*.py"}, ["src/a.py"]),
        ({"pattern": "WORK/src/*.py"}, ["src/a.py"]),
        ({"pattern": "src/*.{py,ts}"}, ["src/a.py", "src/b.ts"]),
        ({"pattern": "**/*.py", "path": "src"}, ["src/a.py", "src/deep/c.py"]),
        ({"pattern": "说?明.*"}, ["文档/说 明.md"]),
        ({"pattern": "!*.py", "path": "src"}, ["src/b.ts"]),
        ({"pattern": "*.log"}, ["No matches."]),
    ],
)
async def test_glob_and_grep_pick_the_same_files(bench, work, arguments, expected):
    put(work, TREE)
    pattern, path = arguments["pattern"].replace("WORK", str(work)), arguments.get("path")
    assert (await bench.says("glob", pattern=pattern, path=path)).split("\n") == expected
    found = await bench.says(
        "grep", pattern="needle", glob=pattern, path=path, output_mode="files_with_matches"
    )
    assert found.split("\n") == expected


@needs_ripgrep
@needs_git
async def test_a_repository_is_searched_as_git_sees_it(bench, work):
    put(work, TREE | {"../.gitignore": "*\n"})
    git(work, "init", "-q")
    listed = git(work, "ls-files", "-z", "--others", "--exclude-standard").rstrip("\0").split("\0")
    assert (await bench.says("glob", pattern="**")).split("\n") == sorted(listed)


@needs_ripgrep
async def test_grep_shows_lines_counts_and_context(bench, work):
    put(work, {"a": "one\nTwo\nthree\ntwo\n", "-b": "--two\n"})
    result = await bench.call("grep", pattern="two")
    assert result.card == SearchCard(f"two in {work}", ("-b:1:--two", "a:4:two"), 2)
    assert await bench.says("grep", pattern="--two", path="-b") == "-b:1:--two"
    assert await bench.says("grep", pattern="two", ignore_case=True, output_mode="count") == "-b:1\na:2"
    assert await bench.says("grep", pattern="Two", context=1) == "a:1-one\na:2:Two\na:3-three"


@needs_ripgrep
async def test_grep_reads_files_as_people_save_them(bench, work):
    forms = {"bom": "utf-8-sig", "plain": "utf-8", "wide": "utf-16"}
    put(work, {name: "a 中文\r\nb\r\n".encode(encoding) for name, encoding in forms.items()})
    put(work, {"latin": b"caf\xe9 noir", "blob": b"\0 noir"})
    assert await bench.says("grep", pattern="^a 中文$") == "bom:1:a 中文\nplain:1:a 中文\nwide:1:a 中文"
    assert await bench.says("grep", pattern="noir") == (
        "latin:1:caf\\xe9 noir\n[A binary file matches, as it has a NUL: blob. For its lines, run grep -a.]"
    )
    assert "binary file matches" in await bench.says("grep", pattern="noir", path="blob")


@needs_ripgrep
async def test_a_flood_of_matches_is_bounded(bench, work):
    put(work, {"many": "needle\n" * 500_000, "wide": "pin " * 500_000})
    assert (await bench.says("grep", pattern="needle")).endswith("Narrow the search to see others.]")
    assert (await bench.call("grep", pattern="needle")).card.total is None
    assert len(await bench.says("grep", pattern="pin")) < 500


@needs_ripgrep
async def test_a_bad_search_says_why(bench, work):
    put(work, {"a": "a"})
    assert "unclosed group" in await bench.says("grep", pattern="(")
    assert "does not exist" in await bench.says("grep", pattern="a", path="absent")


@needs_ripgrep
async def test_a_search_does_not_follow_a_link_out_and_asks_before_it_leaves(bench, work, outside):
    put(outside, {"a": "needle"})
    (work / "link").symlink_to(outside)
    assert await bench.says("grep", pattern="needle") == "No matches."
    for arguments in ({"path": "link"}, {"glob": "../outside/*"}, {"glob": f"{outside}/*"}):
        assert "Denied" in await bench.says("grep", pattern="needle", **arguments)
    assert [each.card.query for each in bench.asked] == [f"needle in {outside}"] * 3
    bench.choice = "once"
    assert await bench.says("grep", pattern="needle", path="link") == f"{outside}/a:1:needle"


async def test_without_ripgrep_it_says_how_to_install_it(work, few_programs):
    async with open_bench(work) as bench:
        assert "apt install ripgrep" in await bench.says("glob", pattern="*")


@needs_ripgrep
@pytest.mark.parametrize(
    ("glob", "found"),
    [("*.py, *.js", "a.py d/b.js"), ("*.py,d/*.js", "a.py d/b.js"), ("d/", "d/b.js"), ("x,y.md", "x,y.md")],
)
async def test_a_list_or_a_folder_as_the_glob_is_not_taken_for_no_matches(bench, work, glob, found):
    put(work, dict.fromkeys(["a.py", "d/b.js", "x,y.md"], "needle"))
    assert (await bench.says("glob", pattern=glob)).split() == found.split()
    said = await bench.says("grep", pattern="needle", glob=glob, output_mode="files_with_matches")
    assert said.split() == found.split()


@needs_ripgrep
async def test_a_match_beyond_a_nul_is_never_passed_over_in_silence(bench, work):
    put(work, {"early": "\0\nneedle\n", "late": "needle\n" + "x\n" * 100_000 + "\0\nneedle\n", "other": "\0"})
    assert "NUL: early, late." in await bench.says("grep", pattern="needle")
    assert await bench.says("grep", pattern="needle", output_mode="count") == "early:1\nlate:2"
    assert await bench.says("grep", pattern="needle", glob="o*") == "No matches."


@needs_ripgrep
@pytest.mark.parametrize(
    ("glob", "found"),
    [
        ("app/[id]/page.tsx", "app/[id]/page.tsx app/i/page.tsx"),
        ("**/[[...slug]]/*.{ts,tsx}", "app/[[...slug]]/page.tsx"),
        ("{{name}}/*", "{{name}}/a"),
    ],
)
async def test_brackets_and_braces_in_a_glob_also_match_themselves(bench, work, glob, found):
    names = ["app/[id]/page.tsx", "app/i/page.tsx", "app/[[...slug]]/page.tsx", "{{name}}/a"]
    put(work, dict.fromkeys(names, ""))
    assert (await bench.says("glob", pattern=glob)).split() == found.split()


@needs_ripgrep
async def test_no_part_of_a_secret_shows_at_the_cut_of_a_match(work, monkeypatch):
    monkeypatch.setenv("SCRATCH_TOKEN", "made-up-0123456789")
    put(work, {"a": "x" * 285 + "made-up-0123456789" + "y" * 100})
    async with open_bench(work) as bench:
        assert (await bench.says("grep", pattern="x")).endswith("x[secret]yyyyy[… more characters]")
