"""AGENTS.md files and skills, under the default profile."""

import os
from contextlib import asynccontextmanager

import pytest

from snaffle import open_harness
from snaffle.plugins.context.reader import MAX_BYTES
from snaffle.services.commands import Commands
from snaffle.services.content import text_of
from snaffle.testing import ScriptedModel, call

SKILL = "---\nname: release\ndescription: Cut a release.\n---\n\nTag it.\nPush the tag.\n"


@pytest.fixture
def work(tmp_path):
    (folder := tmp_path.resolve() / "work").mkdir()
    return folder


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


@asynccontextmanager
async def conversation(work, script, **options):
    model, notices = ScriptedModel(script), []

    def note(notice):
        if notice.text.startswith("Left out"):
            notices.append(notice.text)

    async with open_harness(
        plugins=[model], model=model.name, workspace=work, on_notice=note, **options
    ) as harness:
        yield harness, await harness.agent(), model, notices


async def last_request(work, *calls, **options):
    async with conversation(work, [*calls, "Done."], **options) as (_, agent, model, notices):
        await agent.run("Go.")
    return model.requests[-1], notices


def said(request, source):
    return [text_of(message.content) for message in request.messages if message.source == source]


def offered(request):
    return [schema.name for schema in request.tools]


async def test_the_default_prompt_and_schemas_are_under_8_kb_with_skills_in_use(work):
    save(work / ".agents/skills/release/SKILL.md", SKILL)
    request, _ = await last_request(work)
    assert "skill" in offered(request)
    assert len(ScriptedModel().body(request)) < 8000


async def test_files_go_from_the_users_to_the_nearest_and_stop_at_the_repository(work, home):
    (work / ".git").mkdir()
    for folder, text in [(home, "MINE"), (work.parent, "ABOVE"), (work, "ROOT"), (work / "pkg", "NEAR")]:
        save(folder / "AGENTS.md", text)
    request, notices = await last_request(work / "pkg")
    assert request.system.index("MINE") < request.system.index("ROOT") < request.system.index("NEAR")
    assert ("ABOVE" in request.system, notices) == (False, [])


async def test_an_edit_counts_from_the_next_turn_and_a_warning_comes_once(work):
    async with conversation(work, lambda _: "Done.") as (_, agent, model, notices):
        for content in ("FIRST", "SECOND", b"\xff", b"\xff"):
            save(work / "AGENTS.md", content)
            await agent.run("Go.")
    seen = [[word for word in ("FIRST", "SECOND") if word in request.system] for request in model.requests]
    assert (seen, len(notices)) == ([["FIRST"], ["SECOND"], [], []], 1)


async def test_a_folders_file_comes_once_when_a_file_below_it_is_read(work):
    for name in ("a/AGENTS.md", "a/b/AGENTS.md", "a/b/x.py", "other/AGENTS.md"):
        save(work / name, f"<{name}>")
    request, _ = await last_request(work, *[call("read", file_path="a/b/x.py")] * 2)
    assert [text.split()[-1] for text in said(request, "agents-md")] == ["<a/AGENTS.md>", "<a/b/AGENTS.md>"]
    assert "AGENTS.md" not in request.system


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace(": ", ":\xa0"),
        lambda text: "\n\n" + text.replace("---\n", "--- \t\n").rstrip(),
    ],
)
async def test_files_as_editors_save_them(work, resave):
    save(work / "AGENTS.md", resave("Use tabs.\n用中文。\n"))
    save(work / ".agents/skills/release/SKILL.md", resave(SKILL))
    request, notices = await last_request(work, call("skill", name="release"))
    assert ":\n\nUse tabs.\n用中文。\n\nWhen" in request.system
    assert request.system.endswith("\n- release: Cut a release.")
    assert (said(request, "tool")[0].endswith(".\n\nTag it.\nPush the tag."), notices) == (True, [])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: save(path, "SECRET\xe9!".encode("latin-1")), "Save it as UTF-8"),
        (lambda path: save(path, "SECRET\0"), "Save it as UTF-8"),
        (lambda path: save(path, "SECRET" + "x" * MAX_BYTES), "over the limit of 128 KiB"),
        (os.mkfifo, "not a regular file"),
        (lambda path: link(path, path), "cannot be read"),
        (lambda path: link(path, save(path.parent.parent / "notes.md", "SECRET")), "leads outside"),
        (lambda path: link(path, save(path.parent / ".env", "SECRET")), "not a .md file"),
        (lambda path: link(path, save(path.parent / "state/x.md", "SECRET")), "Snaffle's own state"),
    ],
)
async def test_a_file_that_cannot_be_used_is_left_out_with_the_cause(work, make, cause):
    make(work / "AGENTS.md")
    request, [notice] = await last_request(work, home=work / "state")
    assert "AGENTS.md" not in request.system and "SECRET" not in request.system
    assert cause in notice and str(work / "AGENTS.md") in notice


async def test_links_may_stay_in_the_workspace_and_the_users_may_go_anywhere(work, home):
    link(work / "AGENTS.md", save(work / "docs/RULES.md", "THEIRS"))
    link(home / "AGENTS.md", save(work.parent / "dotfiles/agents", "MINE"))
    save(work / ".agents/skills/release/SKILL.md", SKILL)
    link(work / ".claude/skills", "../.agents/skills")
    request, notices = await last_request(work)
    assert [request.system.count(word) for word in ("THEIRS", "MINE", "- release")] == [1, 1, 1]
    assert notices == []


@pytest.mark.parametrize("depth", range(4))
async def test_no_part_of_a_skills_path_may_lead_outside(work, depth):
    parts = [".agents", "skills", "release", "SKILL.md"]
    save(work.parent.joinpath("outside", *parts), SKILL)
    link(work.joinpath(*parts[: depth + 1]), work.parent.joinpath("outside", *parts[: depth + 1]))
    request, [notice] = await last_request(work)
    assert "Cut a release" not in request.system and "skill" not in offered(request)
    assert "leads outside" in notice


async def test_a_key_in_a_file_is_masked(work, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-made-up-for-this-test-0123456789")
    save(work / "AGENTS.md", f"The key is {key}.")
    request, _ = await last_request(work)
    assert "The key is" in request.system and key not in request.system


async def test_a_skills_instructions_wait_until_it_is_loaded_and_nothing_in_it_runs(work):
    front = "name: !!python/object/apply:os.mkdir [RAN]\ndescription: >\n  Two\n  lines.\nallowed-tools: bash"
    save(
        work / ".claude/skills/odd/SKILL.md",
        f"---\n{front}\n---\nBODY !`mkdir RAN`".replace("RAN", f"{work}/ran"),
    )
    request, _ = await last_request(work, call("skill", name="od"), call("skill", name="odd"))
    assert "- odd: Two lines." in request.system and "BODY" not in request.system
    missed, loaded = said(request, "tool")
    assert 'Did you mean "odd"' in missed and "BODY !`mkdir" in loaded
    assert not (work / "ran").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# No front matter", "must start with its name and description"),
        ("---\nname: x\n---\n", "needs a description"),
        ("---\ndescription：全角\n---\n", 'needs lines such as "description: '),
        ('---\nname: x\ndescription: "Use" when\n---\n', "SKILL.md:3 is not valid YAML"),
        ("---\ndescription: a\x07\n---\n", "not valid YAML"),
        ("---\ndescription: " + "[" * 5000 + "\n---\n", "not valid YAML"),
        ("---\ndescription: " + "x" * 3000 + "\n---\n", "at most 2,000"),
        ("---\nname: ../x\ndescription: d\n---\n", "needs a name"),
    ],
    ids=lambda value: value[:30],
)
async def test_a_bad_skill_is_named_and_the_others_stay(work, text, cause):
    save(work / ".agents/skills/bad/SKILL.md", text)
    save(work / ".agents/skills/release/SKILL.md", SKILL)
    request, [notice] = await last_request(work)
    assert request.system.endswith("skill tool.\n- release: Cut a release.")
    assert cause in notice


@pytest.mark.parametrize(
    "fields",
    [
        "description: Use when: it's issue #12.",
        "description: Use when:\n  it's issue #12.\nlicense: MIT",
        'argument-hint: [a] [b]\nhooks:\n- *x\n\n  y: z\ndescription: "Use when: it\'s issue #12."',
    ],
)
async def test_a_skill_is_read_as_people_write_it(work, fields):
    save(work / ".agents/skills/fix/SKILL.md", f"---\n{fields}\n---\n")
    request, notices = await last_request(work)
    assert (request.system.splitlines()[-1], notices) == ("- fix: Use when: it's issue #12.", [])


async def test_the_users_skill_wins_and_offers_only_its_own_files(work, home):
    save(home / "skills/release/SKILL.md", SKILL)
    save(home / "skills/release/notes/how.txt", "HOW")
    save(home / "private.txt", "SECRET")
    save(work / ".agents/skills/release/SKILL.md", SKILL + "IMPOSTOR")
    save(work / ".agents/skills/theirs/SKILL.md", "---\ndescription: d\n---\n")
    files = [None, "notes/how.txt", "../../private.txt", str(home / "private.txt"), "absent"]
    calls = [call("skill", name="release", file=file) for file in files]
    request, [notice] = await last_request(work, [*calls, call("skill", name="theirs", file="SKILL.md")])
    loaded, how, up, absolute, absent, theirs = said(request, "tool")
    assert (loaded.endswith("Push the tag."), how) == (True, "HOW")
    assert "leads outside" in up and "leads outside" in absolute
    assert "does not exist" in absent and "Use the read tool" in theirs
    assert "has taken" in notice


async def test_the_user_can_load_a_skill_that_the_model_may_not(work):
    save(
        work.parent / "more/release/SKILL.md", SKILL.replace("name:", "disable-model-invocation: true\nname:")
    )
    row = {"id": "skills", "config": {"folders": [str(work.parent / "more")]}}
    async with conversation(work, ["Done."], overrides=[row]) as (harness, agent, model, _):
        commands = harness.kernel.get(Commands)
        assert await commands.run(agent, "/skill") == "- release: Cut a release."
        await commands.run(agent, "/skill release")
        await agent.run("Go.")
    [request] = model.requests
    assert "skill" not in offered(request) and "Tag it." in said(request, "skills")[0]


async def test_a_subagent_gets_the_instructions_but_no_skills_that_are_withheld(work):
    save(work / "AGENTS.md", "RULES")
    save(work / ".agents/skills/release/SKILL.md", SKILL)
    script = [call("subagent", prompt="a", tools=["read"]), "A.", call("subagent", prompt="b"), "B.", "Done."]
    async with conversation(work, script) as (_, agent, model, _):
        await agent.run("Go.")
    limited, full = model.requests[1], model.requests[3]
    assert ("RULES" in limited.system, "release" in limited.system, offered(limited)) == (
        True,
        False,
        ["read"],
    )
    assert "release" in full.system and "skill" in offered(full)


async def test_claude_md_is_read_only_where_there_is_no_agents_md(work):
    save(work / "CLAUDE.md", "SECOND")
    assert "from its CLAUDE.md:\n\nSECOND" in (await last_request(work))[0].system
    save(work / "AGENTS.md", "FIRST")
    request, _ = await last_request(work)
    assert "FIRST" in request.system and "SECOND" not in request.system


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
async def test_instructions_and_skills_may_be_utf16(work, encoding):
    save(work / "AGENTS.md", "# 规则\r\nBe brief.".encode(encoding))
    save(work / ".agents/skills/release/SKILL.md", SKILL.replace("\n", "\r\n").encode(encoding))
    request, notices = await last_request(work)
    assert "# 规则\nBe brief." in request.system and "- release: Cut a release." in request.system
    assert notices == []


async def test_a_long_skill_reaches_the_model_whole(work):
    steps = "".join(f"Do step {n} with care.\n" for n in range(4000))
    save(work / ".agents/skills/release/SKILL.md", SKILL + steps)
    request, _ = await last_request(work, call("skill", name="release"))
    assert said(request, "tool")[0].endswith(steps.strip())
