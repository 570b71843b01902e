import contextlib
import os
import shutil
import subprocess
import time

import pytest

from snaffle import open_harness
from snaffle.kernel import SnaffleError
from snaffle.plugins.workspace.undo.activity import SLACK
from snaffle.plugins.workspace.undo.packing import MANY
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


async def test_files_and_folders_come_back_with_their_permissions(work):
    (work / "private").mkdir(0o700)
    modes = {"a": 0o600, "private/b": 0o640, "private/run": 0o700, "opened": 0o600, "closed": 0o644}
    for name, mode in modes.items():
        (work / name).write_text(name)
        (work / name).chmod(mode)
    before = files(work)
    async with chat_in(work) as chat:
        await chat.runs(
            "rm -r a private; echo new > a; chmod 644 opened; chmod 400 closed; touch c; chmod 606 c"
        )
        after = files(work)
        await chat.types("/undo")
        assert files(work) == before
        assert (work / "private").stat().st_mode & 0o777 == 0o700
        await chat.types("/redo")
        assert files(work) == after


async def test_permissions_that_the_user_sets_between_turns_or_after_them_are_kept(work):
    async with chat_in(work) as chat:
        await chat.runs("echo new > b")
        (work / "b").chmod(0o600)
        await chat.runs("rm b; echo new > a")
        (work / "a").chmod(0o640)
        await chat.types("/undo")
    assert files(work) == {"a": (b"old\n", 0o100640), "b": (b"new\n", 0o100600)}


async def test_what_the_user_changes_while_the_model_thinks_is_not_the_turns(work):
    for name in ("both", "mine"):
        (work / name).write_text("old\n")
    (work / ".gitignore").write_text("*.log\n")
    for number in range(30):  # These must not crowd out the names that matter.
        (work / f"{number}.log").touch()
    (work.parent / "data").mkdir()
    (work.parent / "data/only copy").write_text("mine")

    def the_user_works(request):
        time.sleep(2 * SLACK)
        for name in ("both", "mine", "new"):
            (work / name).write_text("mine\n")
        (work.parent / "data").rename(work / "data")
        time.sleep(2 * SLACK)
        return call("read", file_path="both")

    async with chat_in(work) as chat:
        edit = call("edit", file_path="both", old_string="mine", new_string="mine, edited")
        chat.model.script += [call("bash", command="echo new > a"), the_user_works, edit, "Done."]
        await chat.agent.run("Go.")
        said = await chat.types("/undo")
    kept = {"both": b"mine, edited\n", "mine": b"mine\n", "new": b"mine\n", "data/only copy": b"mine"}
    assert {name: (work / name).read_bytes() for name in (*kept, "a")} == kept | {"a": b"old\n"}
    for name in kept:
        assert f"{name} (changed by someone else during the turn)" in said


async def test_one_undone_file_can_be_brought_back_also_after_a_new_message(work):
    async with chat_in(work) as chat:
        await chat.runs("echo mine > a; echo new > b; echo new > c")
        assert "/redo FILE" in await chat.types("/undo")
        await chat.runs("echo later > c")
        assert await chat.types("/redo ./a") == "a is back as it was after turn 1."
        with pytest.raises(SnaffleError, match=r"changed since.*/diff 1"):
            await chat.types("/redo c")
        assert "+new" in await chat.types("/diff 1")
        with pytest.raises(SnaffleError, match="No turn that was undone changed d"):
            await chat.types("/redo d")
    assert {name: content for name, (content, _) in files(work).items()} == {"a": b"mine\n", "c": b"later\n"}


async def test_many_files_are_packed_and_still_come_back_and_go_with_their_session(work):
    async with chat_in(work) as first:
        await first.runs("echo kept > a")
    (work / "many").mkdir()
    for number in range(MANY):
        (work / f"many/{number}").write_text(f"PRIVATE {number}")
    before = files(work)
    async with chat_in(work) as second:
        await second.runs("rm -r many")
        assert [*(work.parent / "home/undo").glob("*/objects/pack/*.pack")]
        await second.types("/undo")
    assert files(work) == before
    async with open_harness(profile="minimal", home=work.parent / "home") as harness:
        await harness.kernel.get(Sessions).delete(second.agent.id)
    assert b"PRIVATE" not in stored(work)
    assert b"kept" in stored(work)


async def test_a_folder_that_was_empty_stays_and_the_shell_goes_back_with_the_turn(work):
    (work / "empty/inner").mkdir(parents=True)
    async with chat_in(work) as chat:
        await chat.runs("rm a; mkdir -p a/b new; touch new/a empty/inner/b; cd empty")
        await chat.types("/undo")
        assert sorted(str(path.relative_to(work)) for path in work.rglob("*")) == [
            "a",
            "empty",
            "empty/inner",
        ]
        await chat.runs("touch here")
    assert (work / "here").exists()
    assert (work / "a").read_text() == "old\n"


async def test_a_diff_shows_no_secret(work, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "not-a-real-key-123456")
    (work / "a").write_text("key = not-a-real-key-123456\n")
    async with chat_in(work) as chat:
        assert " key = [secret]\n+new" in await chat.runs("echo new >> a")
