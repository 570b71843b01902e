"""The model calls its tools from Python, under the same policies and with the same log."""

import ast
import contextlib
from typing import Annotated, Literal, TypedDict

import psutil
import pytest
import trio

from snaffle import Answer, ToolError, Tools, define_tool, tool
from snaffle.plugins.code_mode.signatures import python_names, signature
from snaffle.services.content import Content, Image, Text, text_of
from snaffle.services.history import request_at
from snaffle.services.log import ToolCalled, ToolResult, ToolSchema
from snaffle.services.modes import Modes
from snaffle.services.tools import Progress
from snaffle.testing import call, replay
from tests.agent_rig import of, scripted, texts


class Order(TypedDict):
    id: int
    total: float


@tool(parallel=True, render=lambda _, order: "An order.")
async def get_order(id: Annotated[int, "Its number."]) -> Order:
    """Look an order up."""
    if id < 0:
        raise ToolError("There is no such order.")
    return Order(id=id, total=id * 1.5)


def row(**config):
    return {"insert": [{"id": "code-mode", "name": "snaffle.plugins.code_mode", "config": config}]}


def rules(**config):
    return {"id": "permissions", "config": config}


def recording(**options):
    done = []

    @tool(render=lambda *_: "Refunded.", **options)
    async def refund(id: int) -> None:
        done.append(id)

    return refund, done


def workers():
    return [each for each in psutil.Process().children() if each.name() == "monty"]


@contextlib.asynccontextmanager
async def coding(code, *tools, rows=(), config=None, **options):
    script = [call("run_code", code=code), "Done."] if isinstance(code, str) else code
    async with scripted(script, *tools, overrides=[row(**config or {}), *rows], **options) as (
        harness,
        model,
    ):
        yield harness, model, await harness.agent()
        assert not harness.kernel.errors
    assert not workers()


async def run(code, *tools, **options):
    async with coding(code, *tools, **options) as (_, _, agent):
        await agent.run("Go.")
    return of(ToolResult, agent.session.events)[-1]


async def says(code, *tools, **options):
    return text_of((await run(code, *tools, **options)).content)


async def test_calls_give_values_are_logged_and_stay_out_of_the_history():
    code = "got = await asyncio.gather(*[get_order(id=n) for n in range(20)])\nprint(got[1])\nlen(got)"
    async with coding(code, get_order) as (_, model, agent):
        await agent.run("Go.")
    events = agent.session.events
    assert texts(model.requests[1].messages)[2:] == ["{'id': 1, 'total': 1.5}\n20"]
    outer, *inner = of(ToolCalled, events)
    assert [(each.parent, each.arguments) for each in inner] == [
        (outer.call_id, {"id": n}) for n in range(20)
    ]
    assert len(of(ToolResult, events)) == 21
    assert request_at(events, 2).tools == model.requests[1].tools


async def test_gathered_calls_overlap_and_others_keep_their_order():
    arrived, everyone = [], trio.Event()

    @tool(parallel=True)
    async def meet() -> int:
        arrived.append(1)
        if len(arrived) == 3:
            everyone.set()
        await everyone.wait()
        return len(arrived)

    refund, done = recording()
    code = "await asyncio.gather(meet(), meet(), meet(), *[refund(n) for n in range(9)])"
    assert await says(code, meet, refund) == repr([3] * 3 + [None] * 9)
    assert done == list(range(9))


async def test_a_call_is_on_disk_before_it_runs_and_a_crash_repeats_none(home, tmp_path):
    saved = []

    @tool
    async def refund(id: int) -> None:
        [log] = home.rglob("*.jsonl")
        saved.append((log, log.read_bytes()))

    async with coding("await refund(id=1)\nawait refund(id=2)", refund) as (_, _, agent):
        await agent.run("Go.", key="k")
    log, at_the_crash = saved[1]
    assert b'"arguments":{"id":2}' in at_the_crash
    log.write_bytes(at_the_crash)
    async with coding(["Sorry."], refund) as (harness, _, _):
        again = await harness.agent(session=agent.id)
        assert (await again.run("Go.", key="k")).text == "Sorry."
    assert len(saved) == 2
    assert [each.is_error for each in of(ToolResult, again.session.events)] == [False, True, True]


async def test_a_denial_and_a_failure_can_be_caught():
    refund, done = recording()
    code = """
for function in (refund, get_order):
    try:
        await function(id=-1)
    except PermissionError as error:
        print("denied", error)
    except RuntimeError as error:
        print("failed", error)
"""
    assert (await says(code, refund, get_order, rows=[rules(deny=["refund"])])).splitlines() == [
        'denied Denied by permissions: The rule "refund" denies it.',
        "failed There is no such order.",
    ]
    assert not done


@pytest.mark.parametrize("refusal", [False, Answer("later")])
async def test_each_call_is_approved_and_the_wait_is_not_the_codes_time(refusal):
    (refund, done), asked = recording(), []

    async def approve(request):
        asked.append((request.call.parent.name, request.call.arguments["id"]))
        if len(asked) > 1:
            return refusal
        await trio.sleep(1.5)  # Longer than both limits below, which is what is being tested.
        return True

    rows = [rules(ask=["refund"]), {"id": "timeouts", "config": {"default": 1}}]
    code = "await refund(id=1)\nawait refund(id=2)"
    said = await says(code, refund, rows=rows, config={"seconds": 1}, approve=approve)
    assert (asked, done) == ([("run_code", 1), ("run_code", 2)], [1])
    assert "At line 2" in said
    assert "PermissionError: Denied" in said
    assert said.endswith("[Its calls: 1 of refund failed; 1 of refund succeeded.]")


async def test_a_stop_withdraws_the_question_and_the_call_does_not_run():
    refund, done = recording()

    async def approve(request):
        request.call.agent.stop()
        await trio.sleep_forever()

    code = "await asyncio.gather(refund(id=1), refund(id=2))"
    async with coding(code, refund, rows=[rules(ask=["refund"])], approve=approve) as (_, _, agent):
        assert (await agent.run("Go.")).reason == "stopped"
    inner, outer = of(ToolResult, agent.session.events)
    assert (text_of(inner.content), inner.parent) == ("The turn ended before this call ran.", outer.call_id)
    assert not done


async def test_in_plan_mode_the_code_may_only_read(tmp_path):
    (tmp_path / "a.txt").write_text("one")
    code = "print((await read(file_path='a.txt'))['lines'])\nawait write(file_path='a.txt', content='two')"
    async with coding(code, profile="default", workspace=tmp_path) as (harness, model, agent):
        await harness.kernel.get(Modes).set(agent, "plan")
        await agent.run("Go.")
    said = texts(model.requests[1].messages)[-1]
    assert said.startswith("['one']")
    assert "In plan mode you may only read" in said
    assert (tmp_path / "a.txt").read_text() == "one"


async def test_secrets_are_masked_in_what_the_code_receives(monkeypatch):
    monkeypatch.setenv("ACME_API_KEY", secret := "sk-0123456789abcdefghij")

    @tool
    async def settings(fail: bool = False) -> dict:
        if fail:
            raise ToolError(secret)
        return {"key": secret, "port": 80}

    code = """
got = await settings()
try:
    await settings(fail=True)
except RuntimeError as error:
    print(got["port"], str(error)[::-1], got["key"][::-1])
"""
    said = await says(code, settings)
    assert said.startswith("80 ")
    assert secret[::-1][:8] not in said


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("print('a')\n1 / 0", "a\nTraceback (most recent call last):\n  At line 2"),
        ("x = 1\ny = (", "At line 2"),
        ("await get_ordr(id=1)", "NameError"),
        ("await run_code(code='1')", "NameError"),
        ("await get_order(id='one')", "Invalid arguments"),
        ("await get_order(1, id=1)", "too many arguments"),
        ("await get_order(id=len)", "RuntimeError"),
        ("open(FILE).read()", "PermissionError"),
        ("import os\nos.environ", "not supported"),
        ("import socket", "ModuleNotFoundError"),
        ("while True: pass", "time limit exceeded"),
        ("import time\ntime.sleep(5)", "line 2: it may sleep for 0.5 s"),
        ("'a' * 10**8", "MemoryError"),
        (
            "for n in range(9):\n  try: await get_order(id=n)\n  except Exception: pass",
            "line 2: it may make 3",
        ),
        ("a = ['x' * 1000]\nfor _ in range(60): a = [a, a]\na", "at most 32 MiB"),
    ],
)
async def test_an_error_or_a_limit_ends_the_code_and_says_why(code, said, tmp_path):
    (file := tmp_path / "notes.txt").write_text("private")
    config = {"seconds": 0.5, "memory_mb": 32, "max_calls": 3}
    result = await run(code.replace("FILE", repr(str(file))), get_order, config=config)
    assert result.is_error
    assert said in text_of(result.content)


async def test_the_model_is_told_of_a_call_that_it_forgot_to_await():
    refund, done = recording()
    assert await says("refund(id=1)\nNone", refund) == "[Its calls: 1 of refund not run.]"
    assert not done
    said = await says("get_order(id=-1)\nawait refund(id=1)", refund, get_order)
    assert said == "[Its calls: 1 of get_order failed; 1 of refund succeeded.]"


@pytest.mark.parametrize("how", ["stop", "timeout", "unload"])
@pytest.mark.parametrize("code", ["await hang()", "print('on', flush=True)\nwhile True: pass"])
async def test_a_stop_a_timeout_or_an_unload_ends_the_code_and_its_calls(how, code):
    running, live = trio.Event(), []

    @tool
    async def hang() -> None:
        live.append(1)
        running.set()
        try:
            await trio.sleep_forever()
        finally:
            live.pop()

    rows = [{"id": "timeouts", "config": {"tools": {"run_code": 0.5}}}] if how == "timeout" else []
    options = {"rows": rows, "config": {"seconds": 1000}, "on": {Progress: lambda _: running.set()}}
    async with coding(code, hang, **options) as (harness, _, agent):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(agent.run, "Go.")
            if how != "timeout":
                await running.wait()
            if how == "stop":
                agent.stop()
            elif how == "unload":
                await next(each for each in harness.kernel.plugins() if each.name == "code-mode").unload()
        results = of(ToolResult, agent.session.events)
        assert [each.is_error for each in results] == [True] * len(of(ToolCalled, agent.session.events))
        assert "may still be running" not in text_of(results[-1].content)
        assert not live


async def test_a_session_replays_though_its_calls_come_in_another_order():
    def shop(slow):
        others = trio.Event()

        @tool(parallel=True)
        async def look(id: int) -> int:
            if id == slow:
                await others.wait()
            elif id > 10:
                others.set()
            return id + 10

        return look

    code = "async def twice(n): return await look(await look(n))\nawait asyncio.gather(twice(1), twice(2))"
    async with coding(code, shop(slow=1)) as (_, _, agent):
        await agent.run("Go.")

    def today(tools: Tools):
        tools.register(shop(slow=2))

    replayed = await replay(agent.session.events, profile="minimal", plugins=[today], overrides=[row()])
    assert (replayed.calls, replayed.differences) == (5, [])


@pytest.mark.parametrize(
    ("direct", "offered"), [(True, ["get_order", "refund", "run_code"]), (False, ["refund", "run_code"])]
)
async def test_config_chooses_whether_tools_are_offered_directly(direct, offered):
    refund, _ = recording(pinned=True)
    async with coding(["Hi."], get_order, refund, config={"direct": direct}) as (_, model, agent):
        await agent.run("Go.")
    tools = model.requests[0].tools
    assert [each.name for each in tools] == offered
    assert "async def get_order(id: " in tools[-1].description
    assert "'total': float" in tools[-1].description
    assert ("Look an order up." in tools[-1].description) == (not direct)


async def test_the_code_has_the_agents_own_tools_and_no_hidden_one():
    refund, done = recording()
    async with coding("print(await get_order(id=2))\nawait refund(id=1)", refund) as (harness, model, _):
        await (await harness.agent(tools=[get_order, "run_code"])).run("Go.")
    assert "refund" not in model.requests[0].tools[-1].description
    assert texts(model.requests[1].messages)[-1].startswith("{'id': 2, 'total': 3.0}")
    assert not done


async def test_under_search_only_what_is_found_is_described_also_after_search_reloads():
    many = [
        define_tool(name=f"table-{n}", description=f"Read ledger{n}.", parameters=None, execute=lambda _: 7)
        for n in range(200)
    ]
    script = [call("tool_search", query="ledger42"), call("run_code", code="await table_42()"), "Done."]
    async with coding(script, *many, config={"direct": False}) as (harness, model, agent):
        await next(each for each in harness.kernel.plugins() if each.name == "tool-search").reload()
        await agent.run("Go.")
    first, second, last = model.requests
    assert [each.name for each in second.tools] == ["run_code", "tool_search"]
    assert [each.tools[0].description.count("def table_") for each in (first, second)] == [0, 1]
    assert texts(last.messages)[-1] == "7"


async def test_repeats_are_counted_of_the_code_and_not_of_its_calls():
    script = [call("run_code", code="await get_order(id=1)\nawait get_order(id=-1)")] * 9
    async with coding(script, get_order) as (_, model, agent):
        reply = await agent.run("Go.")
    assert "the same failing call of run_code 5 times" in reply.detail
    assert texts(model.requests[-1].messages)[-1].count("has now failed") == 1


async def test_content_is_text_to_the_code_and_is_described_so():
    @tool
    async def blocks() -> list[Content]:
        return [Text("a"), Text("b")]

    @tool
    async def either() -> Order | Text:
        return Text("c")

    @tool(render=lambda *_: "Not found.")
    async def find() -> Order | None: ...

    async with coding("[await blocks(), await either(), await find()]", blocks, either, find) as (
        _,
        model,
        agent,
    ):
        await agent.run("Go.")
    assert texts(model.requests[1].messages)[-1] == "['ab', 'c', None]"
    lines = model.requests[0].tools[-1].description.splitlines()
    assert {"async def blocks() -> str", "async def either() -> Order | str"} <= {*lines}


async def test_an_image_reaches_the_model_if_the_code_shows_it():
    @tool
    async def shot(n: int) -> Image:
        return Image("image/png", bytes([n]))

    result = await run("await shot(n=1)\nawait shot(n=2)", shot)
    assert result.content[1:] == (Image("image/png", b"\x02"),)


async def test_the_workspace_tools_work_from_code_and_say_what_they_return(tmp_path):
    code = "await write(file_path='a.txt', content='one\\ntwo')\n(await read(file_path='a.txt'))['lines']"
    async with coding(code, profile="default", workspace=tmp_path) as (_, model, agent):
        await agent.run("Go.")
    assert texts(model.requests[1].messages)[-1] == "['one', 'two']"
    [offer] = [each for each in model.requests[0].tools if each.name == "run_code"]
    assert "'exit_code': int" in offer.description


def test_every_tool_gets_a_name_that_python_can_call():
    names = python_names(["a-b", "a_b", "2fa", "sum", "import", "read"])
    assert list(names.values()) == ["a_b_", "a_b", "_2fa", "sum_", "import_", "read"]


class Node(TypedDict):
    children: list["Node"]


def test_a_signature_has_the_types_of_the_schemas():
    @tool
    def walk(top: Node, way: Literal["up", "down"] = "up", depth: int | None = None) -> dict[str, float]: ...

    written = signature("walk", ToolSchema("walk", "", walk.parameters), walk.output.schema, docs=True)
    assert written.splitlines()[0] == "Node = {'children': list[Node]}"
    [_, function] = ast.parse(f"{written}: ...").body
    assert [each.arg for each in function.args.args] == ["top", "way", "depth"]
    assert ast.unparse(function.returns) == "dict[str, float]"
