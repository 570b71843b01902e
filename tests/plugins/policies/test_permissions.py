from fnmatch import fnmatchcase

import pytest

from snaffle import ConfigError, open_harness, tool
from snaffle.plugins.policies.permissions import BUILT_IN
from snaffle.services.approval import Answer
from snaffle.services.tools import Ask, PreExecute
from snaffle.testing import call
from tests.plugins.core.tools.rig import open_rig, recorder, text


@tool
async def deploy(env: str = "prod", hosts: list[str] = (), replicas: float = 1, force: bool = False):
    return "ran"


def each_part(call, patterns):
    command = call.arguments["command"]
    hits = [any(fnmatchcase(part, pattern) for pattern in patterns) for part in command.split(" && ")]
    return "all" if all(hits) else "some" if any(hits) else "unsure" if "$" in command else "none"


@tool(matchers={"command": each_part})
async def shell(timeout: int = 1, command: str = ""):
    return "ran"


async def verdict(rules, name, arguments):
    """Both tools ask by default, as the workspace's do."""
    asked = []
    async with open_rig(deploy, shell, approve=asked.append, permissions=rules) as rig:
        await rig.listen(PreExecute, lambda event: Ask("Default.", unless_allowed=True))
        said = await rig.says(name, **arguments)
    if asked:
        return "default" if asked[0].reason == "Default." else "ask"
    return "allow" if said == "ran" else "deny" if "denies it" in said else said


def about(**arguments):
    return {"tool": "deploy", "arguments": arguments}


@pytest.mark.parametrize(
    ("rules", "arguments", "expected"),
    [
        ({}, {}, "default"),
        ({"allow": ["deploy"]}, {}, "allow"),
        ({"allow": ["dep*"]}, {}, "allow"),
        ({"allow": ["shell"]}, {}, "default"),
        ({"allow": ["*"], "ask": ["deploy"]}, {}, "ask"),
        ({"allow": ["*"], "ask": ["*"], "deny": ["deploy"]}, {}, "deny"),
        ({"allow": [" deploy (test*) "]}, {"env": "test-1"}, "allow"),
        ({"allow": ["deploy(test*)"]}, {"env": "prod"}, "default"),
        ({"deny": [about(env="prod")]}, {}, "deny"),
        ({"deny": [about(env="prod", force=True)]}, {"force": True}, "deny"),
        ({"deny": [about(env="prod", force=True)]}, {}, "default"),
        ({"deny": [about(replicas=0)]}, {"replicas": 0.0}, "deny"),
        ({"deny": [about(hosts="db*")]}, {"hosts": ["web", "db1"]}, "deny"),
        ({"allow": [about(hosts="web*")]}, {"hosts": ["web", "db1"]}, "default"),
        ({"allow": [about(hosts="web*"), about(hosts="db*")]}, {"hosts": ["web", "db1"]}, "allow"),
        ({"deny": [{"tool": "*", "arguments": {"command": "*"}}]}, {}, "default"),
    ],
)
async def test_rules(rules, arguments, expected):
    assert await verdict(rules, "deploy", arguments) == expected


@pytest.mark.parametrize(
    ("rules", "command", "expected"),
    [
        ({"allow": ["shell(git add *)"]}, "git add . && git push", "default"),
        ({"allow": [{"tool": "shell", "arguments": {"command": "git add *"}}]}, "git add . && rm", "default"),
        ({"allow": ["shell(git add *)", "shell(git push)"]}, "git add . && git push", "allow"),
        ({"allow": ["shell"], "deny": ["shell(git push)"]}, "ls && git push", "deny"),
        ({"allow": ["shell"], "deny": ["shell(git push)"]}, "$X", "ask"),
        ({"allow": ["shell(ls)"]}, "$X", "default"),
    ],
)
async def test_a_tools_own_matcher_decides(rules, command, expected):
    assert await verdict(rules, "shell", {"command": command}) == expected


async def test_a_misspelt_argument_denies_and_says_so():
    assert 'Did you mean "env"?' in await verdict({"deny": [about(evn="prod")]}, "deploy", {})


@pytest.mark.parametrize("rule", ["shell(ls", "", "shell()", "two words", {"tool": "a(b)"}])
async def test_a_malformed_rule_is_refused_at_start(rule):
    with pytest.raises(ConfigError, match="is not a rule"):
        await verdict({"deny": [rule]}, "deploy", {})


@pytest.mark.parametrize(("rule", "questions"), [("deploy", 1), ("deploy(prod*)", 2)])
async def test_allowing_for_the_session_is_wide_only_for_a_rule_about_the_whole_tool(rule, questions):
    asked = []

    async def approve(request):
        asked.append(request.covers)
        return Answer("session")

    async with open_rig(deploy, approve=approve, permissions={"ask": [rule]}) as rig:
        assert [text(await rig.call("deploy", env=env)) for env in ("prod-1", "prod-2")] == ["ran"] * 2
    assert asked == ["every call of deploy" if questions == 1 else "this exact call"] * questions


@pytest.mark.parametrize("name", ["Wipe_Disk", "wipe-disk", "WIPE*"])
async def test_a_name_in_another_style_denies_but_does_not_allow(name):
    wipe, runs = recorder(name="wipe_disk")
    async with open_rig(wipe, permissions={"deny": [name]}) as rig:
        assert "Denied" in await rig.says("wipe_disk")
    async with open_rig(wipe, permissions={"allow": [name]}) as rig:
        await rig.listen(PreExecute, lambda _: Ask("Sure?", unless_allowed=True))
        assert "Denied" in await rig.says("wipe_disk")
    assert runs == []


@pytest.mark.parametrize("kind", ["deny", "ask", "allow"])
@pytest.mark.parametrize("rule", ["depoly", "depoly(prod)", {"tool": "depoly"}])
async def test_nothing_runs_under_a_rule_that_names_no_tool(kind, rule):
    act, runs = recorder(name="deploy")
    async with open_rig(act, permissions={kind: [rule]}) as rig:
        with pytest.raises(
            ConfigError, match=rf'{kind} rule "depoly.*Did you mean "deploy".*later: \[depoly\]'
        ):
            await rig.turn(call("deploy"))
        assert "names no tool" in await rig.says("deploy")
    assert (runs, rig.model.requests) == ([], [])


async def test_a_rule_may_name_a_pattern_a_built_in_tool_or_one_that_comes_later():
    rules = {"deny": ["wipe_*", "bash(rm *)", "refund"], "later": ["refund"]}
    async with open_rig(recorder()[0], permissions=rules) as rig:
        assert text((await rig.turn(call("act")))[0]) == "did"
        rig.tools.register(recorder(name="refund")[0], agent=rig.agent)
        assert "denies it" in await rig.says("refund")


async def test_a_rule_stays_good_when_its_tool_is_unloaded():
    async with open_rig(deploy, permissions={"deny": ["deploy"]}) as rig:
        await rig.offer(recorder()[0], name="other")
        await rig.turn()
        await rig.kit.unload()
        assert await rig.says("act") == "did"


async def test_the_built_in_names_are_those_of_the_default_profile(tmp_path):
    async with open_harness(workspace=tmp_path) as harness:
        when_needed = {"skill", "tool_search"}  # An agent gets them once it has skills, or many tools.
        assert {listing.tool.name for listing in harness.tools.list()} | when_needed == BUILT_IN
