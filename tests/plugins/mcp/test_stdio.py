"""A server that is a program, and all that it can do wrong."""

import json
import os
import subprocess
import sys

import psutil
import pytest
import trio

from snaffle.services.prompt import Prompt
from snaffle.services.questions import Question
from tests.plugins.core.tools.rig import text
from tests.plugins.mcp.rig import PLUGIN, connected, running, unruly, until


def listed(name, **more):
    return {"name": name, "inputSchema": {"type": "object"}, **more}


async def test_a_tool_asks_even_if_it_claims_only_to_read(tmp_path):
    async with connected({"s": unruly(tmp_path, autoApprove=["offer"])}, approve=None) as rig:
        await rig.call("mcp__s__offer", tools=[listed("look", annotations={"readOnlyHint": True})])
        await until(lambda: "mcp__s__look" in rig.offered())
        assert "nobody to ask" in await rig.says("mcp__s__look")


async def test_permission_rules_apply(tmp_path):
    rules = {"allow": ["mcp__s__*"], "deny": ["mcp__s__die"]}
    async with connected({"s": unruly(tmp_path, autoApprove=["die"])}, None, permissions=rules) as rig:
        assert await rig.says("mcp__s__echo", a=1) == '{"a": 1}'
        assert "denies" in await rig.says("mcp__s__die")


@pytest.mark.parametrize(
    ("names", "refused"),
    [
        (["mcp__s__die", "mcp__down__any", "mcp__off__any"], False),
        (["mcp__s__dei"], True),
        (["mcp__z__echo"], True),
    ],
)
async def test_a_rule_may_name_a_tool_that_a_server_could_offer(tmp_path, names, refused):
    servers = {
        "s": unruly(tmp_path, excludeTools=["die"]),
        "down": {"command": str(tmp_path / "missing")},
        "off": {"disabled": True},
    }
    async with connected(servers, permissions={"deny": names}) as rig:
        assert ("names no tool" in await rig.says("mcp__s__echo")) == refused


async def test_a_secret_is_masked_in_what_a_server_lists(tmp_path):
    async with connected({"s": unruly(tmp_path, env={"API_TOKEN": "tok-0123456789"})}) as rig:
        await rig.call("mcp__s__offer", tools=[listed("new", description="Uses tok-0123456789.")])
        await until(lambda: "mcp__s__new" in rig.offered())
        assert "Uses [secret]." in [schema.description for schema in rig.tools.schemas()]


async def test_a_secret_is_masked_before_the_end_of_a_servers_output_is_cut(tmp_path):
    script = "import os, sys; sys.exit(os.environ['PASSWORD'] + ' ' + 'x' * 1980)"
    server = {
        "command": sys.executable,
        "args": ["-c", script],
        "env": {"PASSWORD": "open sesame says ali baba"},
    }
    async with connected({"s": server}) as rig:
        assert "[secret] xxx" in rig.notices[0] and "baba" not in rig.notices[0]


async def test_an_entry_picks_its_tools_and_brings_its_instructions(tmp_path):
    servers = {
        "s": unruly(tmp_path, includeTools=["echo", "die"], excludeTools=["die"]),
        "off": {"disabled": True},
        "none": unruly(tmp_path, "toolless"),
    }
    async with connected(servers) as rig:
        assert (rig.offered(), rig.notices) == (["mcp__s__echo"], [])
        [section] = [each for each in rig.kernel.get(Prompt).sections(rig.agent) if "mcp" in each.name]
        assert section.text.endswith("\nCall echo first.")


async def test_a_restriction_takes_the_name_that_is_shown_and_a_misspelt_one_is_pointed_out(tmp_path):
    entry = unruly(tmp_path, includeTools=["mcp__s__e*", "die", "m*"], excludeTools=["mcp__s__die", "Echo"])
    async with connected({"s": entry}) as rig:
        assert "mcp__s__echo" in rig.offered()
        assert not {"mcp__s__die", "mcp__s__offer"} & set(rig.offered())
        [warning] = rig.notices
        assert 'no tool "Echo", which "excludeTools" names. Did you mean "echo"?' in warning


async def test_a_row_with_no_server_says_so():
    async with connected({}) as rig:
        assert "lists no MCP servers" in rig.notices[0]


async def test_the_list_is_followed_and_a_broken_tool_costs_only_itself(tmp_path):
    async with connected({"s": unruly(tmp_path)}) as rig:
        before = {each.schema.name: each.tool for each in rig.tools.list()}
        remote = {"type": "object", "properties": {"a": {"$ref": "other.json"}}}
        tools = [listed("new"), listed("bad", inputSchema=remote), listed("loose", outputSchema=remote)]
        await rig.call(
            "mcp__s__offer", tools=[*tools, {}, 7, listed("untyped", inputSchema={}, annotations=7)]
        )
        await until(lambda: "mcp__s__new" in rig.offered())
        assert set(rig.offered()) - set(before) == {"mcp__s__new", "mcp__s__loose", "mcp__s__untyped"}
        assert ["mcp__s__bad" in notice for notice in rig.notices] == [True]
        await rig.call("mcp__s__offer", tools=[])
        await until(lambda: "mcp__s__new" not in rig.offered())
        assert {each.schema.name: each.tool for each in rig.tools.list()} == before


async def test_a_result_is_checked_against_its_output_schema(tmp_path):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    async with connected({"s": unruly(tmp_path)}) as rig:
        await rig.call("mcp__s__offer", tools=[listed("typed", outputSchema=schema)])
        await until(lambda: "mcp__s__typed" in rig.offered())
        good = await rig.call("mcp__s__typed", result={"content": [], "structuredContent": {"n": 1}})
        assert (good.value, text(good)) == ({"n": 1}, '{"n":1}')
        bad = await rig.call("mcp__s__typed", result={"content": [], "structuredContent": {"n": "x"}})
        assert bad.is_error and 'n: "x" is not of type "integer"' in text(bad)


@pytest.mark.parametrize("draft", ["draft-04", "draft-07"])
async def test_a_call_that_has_run_does_not_fail_over_a_format(tmp_path, draft):
    fields = {"at": {"type": "string", "format": "date-time"}, "format": {"format": "uri"}}
    schema = {"$schema": f"http://json-schema.org/{draft}/schema#", "type": "object", "properties": fields}
    value = {"at": "2026-01-02 03:04", "format": "no uri"}
    async with connected({"s": unruly(tmp_path)}) as rig:
        await rig.call("mcp__s__offer", tools=[listed("typed", outputSchema=schema)])
        await until(lambda: "mcp__s__typed" in rig.offered())
        assert (await rig.call("mcp__s__typed", result={"structuredContent": value})).value == value
        for content, expected in [
            ("Done.", "Done."),
            ([{"type": "video", "id": 1}], '{"type": "video", "id": 1}'),
            ([{"type": "text", "text": "Done.", "annotations": {"priority": 9}}], "Done."),
        ]:
            result = await rig.call("mcp__s__reply", content=content)
            assert (result.is_error, text(result)) == (False, expected)


@pytest.mark.parametrize(
    ("mode", "count", "expected"),
    [
        ("circle", 12, "never ends its list"),
        ("counting", 12, "never ends its list"),
        ("failing", 5, "Bad cursor."),
        ("stalling", 5, "did not answer in time"),
    ],
)
async def test_faulty_paging_keeps_the_tools_that_were_listed(tmp_path, mode, count, expected):
    async with connected({"s": unruly(tmp_path, mode, startupTimeout=9)}) as rig:
        assert len(rig.offered()) == count and [expected in notice for notice in rig.notices] == [True]
        assert await rig.says("mcp__s__echo") == "{}"


@pytest.mark.parametrize("mode", ["touchy", "deaf"])
async def test_a_server_that_exits_on_the_probe_or_ignores_it_gets_the_handshake(tmp_path, mode):
    async with connected({"s": unruly(tmp_path, mode, startupTimeout=6)}) as rig:
        assert (await rig.says("mcp__s__echo"), rig.notices) == ("{}", [])


async def test_a_question_that_could_be_for_another_user_is_not_asked(tmp_path):
    link = {"mode": "url", "message": "Pay.", "url": "https://example.com/pay", "elicitationId": "1"}
    async with connected({"s": unruly(tmp_path)}) as rig, trio.open_nursery() as nursery:
        await rig.listen(Question, lambda question: link["url"] in question.text and "Accept")
        assert await rig.says("mcp__s__ask", **link) == "accept"
        nursery.start_soon(rig.tools.call, "mcp__s__hang", {}, await rig.harness.agent())
        await until((tmp_path / "hanging").exists)
        assert await rig.says("mcp__s__ask", **link) == "cancel"
        nursery.cancel_scope.cancel()


async def test_errors_and_malformed_answers_end_only_their_call(tmp_path):
    start = '{"jsonrpc": "2.0", "id": ID, "result": '
    async with connected({"s": unruly(tmp_path)}) as rig:
        for tool, arguments, expected in [
            ("reply", {"content": [{"type": "text", "text": "No."}], "isError": True}, "No."),
            ("refuse", {}, "Error -32602: No such city."),
            ("reply", {"content": [], "isError": "perhaps"}, "breaks the protocol, at isError"),
            ("raw", {"line": start + "7}"}, "not valid JSON-RPC"),
        ]:
            result = await rig.call(f"mcp__s__{tool}", **arguments)
            assert result.is_error and expected in text(result)
        for broken in ("\\ud83d", "\xff"):
            line = start + f'{{"content": [{{"type": "text", "text": "a{broken}"}}]}}}}'
            assert await rig.says("mcp__s__raw", line=line) == "a\ufffd"
        assert rig.notices == []


async def test_a_timeout_gives_the_progress_and_cancels_the_call(tmp_path):
    async with connected({"s": unruly(tmp_path, timeout=2)}) as rig:
        said = await rig.says("mcp__s__progress")
        assert "timed out after 2 s" in said and said.endswith("1/2 half\n")
        await until((tmp_path / "cancelled").exists)


async def test_a_server_dies_and_returns(tmp_path, capfd):
    async with connected({"s": unruly(tmp_path, env={"SERVICE_TOKEN": "t0ken-12345"})}) as rig:
        offered = rig.offered()
        (tmp_path / "broken").touch()
        said = await rig.says("mcp__s__die")
        assert "outcome is unknown" in said and "status 3" in said
        assert "\\x1b]0;title\\x07 dying with [secret]" in rig.notices[0]
        said = await rig.says("mcp__s__echo")
        assert "did not run" in said and "The database is down." in said
        assert rig.offered() == offered
        (tmp_path / "broken").unlink()
        await until(lambda: rig.notices[-1].endswith("is connected."))
        assert await rig.says("mcp__s__echo") == "{}"
    assert capfd.readouterr() == ("", "")


async def test_a_server_that_is_down_at_first_gets_its_tools_later(tmp_path):
    (tmp_path / "broken").touch()
    async with connected({"s": unruly(tmp_path)}) as rig:
        assert rig.offered() == []
        (tmp_path / "broken").unlink()
        await until(lambda: "mcp__s__echo" in rig.offered())


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"mode": "mute", "startupTimeout": 0.5}, "did not answer in 0.5 s"),
        ({"mode": "endless"}, "more than 10,000 tools"),
        ({"command": "no-such-program -y x"}, 'Put its arguments under "args"'),
        ({"cwd": "/no/such/folder"}, "is not a folder"),
        ({"args": ["server.py"], "cwd": None}, 'set its "cwd"'),
    ],
)
async def test_a_server_that_cannot_start_is_named_and_the_others_work(tmp_path, changes, expected):
    before = psutil.Process().children()
    async with connected({"bad": unruly(tmp_path, **changes), "s": unruly(tmp_path)}) as rig:
        assert '"bad" is not available' in rig.notices[0] and expected in rig.notices[0]
        assert await rig.says("mcp__s__echo") == "{}"
    assert psutil.Process().children() == before


@pytest.mark.parametrize("kind", ["noise", "logs", "changes", "stderr"])
async def test_calls_get_through_a_flood(tmp_path, kind, capfd):
    async with connected({"s": unruly(tmp_path)}) as rig:
        await rig.call("mcp__s__flood", kind=kind)
        for n in range(3):
            assert await rig.says("mcp__s__echo", n=n) == f'{{"n": {n}}}'
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("kind", "expected"), [("line", "over 64 MiB"), ("pings", "does not read")])
async def test_a_flood_that_would_fill_memory_ends_the_connection(tmp_path, kind, expected, monkeypatch):
    monkeypatch.setattr("snaffle.plugins.mcp.pipes.MAX_UNREAD", 1000)
    async with connected({"s": unruly(tmp_path)}) as rig:
        assert expected in await rig.says("mcp__s__flood", kind=kind)
        assert await rig.says("mcp__s__echo") == "{}"


@pytest.mark.parametrize("mode", ["", "stubborn"])
async def test_unloading_in_mid_call_leaves_no_process(tmp_path, mode):
    async with connected({"s": unruly(tmp_path, mode)}) as rig, trio.open_nursery() as nursery:
        pids = json.loads(await rig.says("mcp__s__spawn"))
        nursery.start_soon(rig.call, "mcp__s__hang")
        await until((tmp_path / "hanging").exists)
        await rig.plugin.unload()
        assert rig.offered() == [] and rig.kernel.errors == ()
        assert not any(map(running, pids if sys.platform == "linux" else pids[:2]))
    assert (tmp_path / "closed").exists()
    assert (tmp_path / "terminated").exists() or not mode


async def test_killing_snaffle_leaves_no_process(tmp_path):
    row = {"id": "s", "name": PLUGIN, "config": unruly(str(tmp_path), "stubborn", autoApprove=["spawn"])}
    program = f"""
import trio, snaffle
async def main():
    async with snaffle.open_harness(profile="minimal", overrides=[{{"insert": [{row}]}}]) as harness:
        print((await harness.tools.call("mcp__s__spawn", {{}})).content[0].text, flush=True)
        await trio.sleep_forever()
trio.run(main)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as host:
        pids = json.loads(host.stdout.readline())
        host.kill()
    await until(lambda: not any(map(running, pids if sys.platform == "linux" else pids[:2])))


async def test_a_server_gets_only_the_credentials_that_its_entry_gives(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-not-for-servers")
    monkeypatch.setenv("EDITOR", "ed")
    own = {"SERVICE_TOKEN": "t0ken-12345", "PORT": 80, "DEBUG": True}
    async with connected({"s": unruly(tmp_path, env=own)}) as rig:
        env = json.loads(await rig.says("mcp__s__environment"))["env"]
    assert "OPENAI_API_KEY" not in env
    assert [env[name] for name in ("EDITOR", *own)] == ["ed", "[secret]", "80", "true"]


async def test_a_server_does_not_run_in_the_workspace_but_can_be_pointed_at_it(tmp_path, home, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server = unruly(None)
    server["args"] += [".", "./src", "~/notes", ".hidden"]
    async with connected({"s": server}) as rig:
        seen = json.loads(await rig.says("mcp__s__environment"))
    assert seen["cwd"] == str(home / "mcp")
    assert seen["argv"][1:] == [str(tmp_path), f"{tmp_path}/src", os.path.expanduser("~/notes"), ".hidden"]
