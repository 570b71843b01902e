"""One provider of `fs` and `shell` moves every tool."""

import os

from tests.plugins.workspace.rig import needs_ripgrep, open_bench, put


@needs_ripgrep
async def test_every_tool_works_where_the_provider_does(scratch, work, outside):
    put(work, {"a.txt": "here\n", "only-here.txt": "here\n"})
    put(there := scratch / "there", {"a.txt": "there\n"})
    (there / "link").symlink_to(outside)
    overrides = [
        {"id": "fs", "name": "tests.plugins.workspace.elsewhere", "config": {"folder": str(there)}},
        {"id": "shell", "disabled": True},
    ]
    async with open_bench(work, overrides=overrides) as bench:
        assert await bench.read("a.txt") == "1\tthere"
        assert "does not exist" in await bench.read("only-here.txt")
        await bench.edit("a.txt", "there", "edited there")
        await bench.write("sub/b.txt", "written there\n")
        assert await bench.says("glob", pattern="*.txt") == "a.txt\nsub/b.txt"
        assert await bench.says("grep", pattern="here", path="sub") == "sub/b.txt:1:written there"
        assert "Denied" in await bench.write("link/c.txt", "x")
        bench.choice = "once"
        assert await bench.bash("cat a.txt; touch made") == "edited there\n"
        assert "this place has none" in bench.asked[-1].reason
    assert sorted(os.listdir(there)) == ["a.txt", "link", "made", "sub"]
    assert {path.name: path.read_text() for path in work.iterdir()} == dict.fromkeys(
        ["a.txt", "only-here.txt"], "here\n"
    )
