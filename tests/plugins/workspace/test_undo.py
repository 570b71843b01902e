import contextlib
import os
import shutil
import subprocess

import pytest

from snaffle import open_harness
from snaffle.kernel import SnaffleError
from snaffle.services.commands import Commands
from snaffle.services.content import text_of
from snaffle.services.history import request_at
from snaffle.services.log import Compaction
from snaffle.services.sessions import Sessions
from snaffle.testing import ScriptedModel, call

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="needs git")


class Chat:
    def __init__(self, harness, model, agent):
        self.harness, self.model, self.agent = harness, model, agent

    async def runs(self, command):
        self.model.script += [call("bash", command=command), "Done."]
        await self.agent.run(command)
        return await self.types("/diff")

    async def types(self, line):
        return await self.harness.kernel.get(Commands).run(self.agent, line)


@pytest.fixture
def work(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/a").write_text("old\n")
    return tmp_path / "work"


@contextlib.asynccontextmanager
async def chat_in(work, session=None, **config):
    model = ScriptedModel()
    overrides = [
        {"id": "undo", "disabled": False, "config": config},
        {"id": "sandbox", "config": {"mode": "full", "hidden": ["keys"]}},
    ]
    async with open_harness(
        plugins=[model], model=model.name, home=work.parent / "home", workspace=work, overrides=overrides
    ) as harness:
        yield Chat(harness, model, await harness.agent(session=session))


def files(folder):
    return {
        str(path.relative_to(folder)): os.readlink(path)
        if path.is_symlink()
        else (path.read_bytes(), path.stat().st_mode)
        for path in folder.rglob("*")
        if path.is_symlink() or path.is_file()
    }


def stored(work):
    listing = ["cat-file", "--batch-all-objects", "--batch"]
    stores = (work.parent / "home/undo").glob("*.git")
    return b"".join(subprocess.check_output(["git", "--git-dir", each, *listing]) for each in stores)


async def test_turns_go_back_and_forth_one_by_one_also_after_a_restart(work):
    states = [files(work)]
    async with chat_in(work) as chat:
        assert "-old\n+new" in await chat.runs("echo new > a; mkdir d; echo 1 > 'd/é *'; ln -s a link")
        states.append(files(work))
        await chat.runs("rm -r a d; mkdir a; echo 2 > a/b; echo 3 > d; chmod +x d")
        states.append(files(work))
        whole = chat.agent.messages()
    async with chat_in(work, chat.agent.id) as chat:
        for line, turns in [("/undo", 1), ("/undo", 0), ("/redo", 1), ("/redo", 2), ("/undo", 1)]:
            assert "Left" not in await chat.types(line)
            assert files(work) == states[turns]
            assert chat.agent.messages() == whole[: 4 * turns]
        chat.model.script.append("Fine.")
        await chat.agent.run("Instead")
        sent, session = chat.model.requests[-1], chat.agent.session
        assert [text_of(message.content) for message in sent.messages[3:]] == ["Done.", "Instead"]
        assert request_at(session.events, session.history.step).messages == sent.messages
        with pytest.raises(SnaffleError, match="no turn to redo"):
            await chat.types("/redo")


async def test_what_the_user_changed_since_is_left_and_named(work):
    async with chat_in(work) as chat:
        await chat.runs("echo new > a; echo new > b; mkdir d; echo new > d/c")
        (work / "a").write_text("mine")
        (work / "d").rename(work.parent / "elsewhere")
        (work / "d").symlink_to(work.parent / "elsewhere")
        assert "a (changed since)" in await chat.types("/undo")
    assert (work / "a").read_text() == "mine"
    assert (work.parent / "elsewhere/c").exists()
    assert not (work / "b").exists()


async def test_repositories_are_covered_and_their_git_state_and_attributes_play_no_part(work):
    for folder in (work, work / "inner", work / "inner/deeper"):
        subprocess.run(["git", "init", "-q", folder], check=True)
        (folder / ".gitattributes").write_text("* text eol=lf ident\n")
        (folder / "f").write_bytes(b"$Id: x $\r\n")
    before = files(work)
    async with chat_in(work) as chat:
        await chat.runs("echo 1 | tee f inner/f inner/deeper/f inner/new")
        await chat.types("/undo")
    assert files(work) == before


async def test_what_is_left_out_is_named_never_copied_and_never_deleted(work):
    for name, text in {
        ".gitignore": "env\n",
        "env": "IGNORED",
        "keys": "SECRET",
        "big": "HUGE" * 500,
    }.items():
        (work / name).write_text(text)
    async with chat_in(work, max_file_mb=0.001) as chat:
        await chat.runs("echo new > a")
        assert not [word for word in (b"IGNORED", b"SECRET", b"HUGE") if word in stored(work)]
        await chat.runs("rm .gitignore; echo small > big")
        said = await chat.types("/undo")
    for line in ("env (ignored)", "keys (hidden)", "big (too large)"):
        assert line in said
    assert {"env", "big", "keys", ".gitignore"} <= files(work).keys()


async def test_deleting_a_session_deletes_its_snapshots_and_no_others(work):
    async with chat_in(work) as first:
        await first.runs("echo kept > a")
    async with chat_in(work) as second:
        await second.runs("echo PRIVATE > b")
    async with open_harness(profile="minimal", home=work.parent / "home") as harness:
        await harness.kernel.get(Sessions).delete(second.agent.id)
        assert b"PRIVATE" not in stored(work)
        assert b"kept" in stored(work)
        await harness.kernel.get(Sessions).delete(first.agent.id)
    assert not stored(work)


async def test_old_snapshots_are_dropped_and_undo_says_so(work):
    async with chat_in(work, turns=1) as chat:
        for number in range(3):
            await chat.runs(f"echo {number} > a")
        assert "no longer kept" in await chat.types("/diff 1")
        assert b"old\n" not in stored(work)


async def test_a_workspace_over_the_limit_is_named_and_the_turn_still_runs(work):
    async with chat_in(work, max_total_mb=0.001) as chat:
        assert "larger than max_total_mb" in await chat.runs("echo new > a")
    assert (work / "a").read_text() == "new\n"


async def test_undo_goes_back_through_a_compaction(work):
    async with chat_in(work) as chat:
        await chat.runs("echo 1 > a")
        first = chat.agent.messages()
        await chat.runs("echo 2 > a")
        chat.agent.session.append(Compaction(len(chat.agent.session.events), "Both."), "compaction")
        summary = chat.agent.messages()
        await chat.types("/undo")
        assert chat.agent.messages() == first
        await chat.types("/redo")
        assert chat.agent.messages() == summary


async def test_the_last_turn_is_stored_although_the_program_exits_at_once(work):
    async with chat_in(work) as chat:
        chat.model.script += [
            call("subagent", prompt="Write."),
            call("bash", command="echo 1 > a"),
            "Ok.",
            "Ok.",
        ]
        await chat.agent.run("Go.")
    async with chat_in(work, chat.agent.id) as chat:
        assert "Restored:\n  a" in await chat.types("/undo")
    assert (work / "a").read_text() == "old\n"
