"""Elicitation, resources and prompts, with a server made with the SDK, on both protocols."""

import contextlib

import pytest
import trio
from mcp import types
from mcp.server import Server
from starlette.responses import PlainTextResponse

from snaffle.kernel import SnaffleError
from snaffle.services.commands import Commands
from snaffle.services.questions import Question
from tests.plugins.mcp.rig import connected, hosting, until

pytestmark = pytest.mark.parametrize("modern", [True, False])

FORM = {
    "type": "object",
    "properties": {
        "seats": {"type": "integer", "minimum": 1},
        "cabin": {
            "type": "string",
            "oneOf": [{"const": "y", "title": "Economy"}, {"const": "j", "title": "Club"}],
        },
        "meals": {"type": "array", "items": {"type": "string", "enum": ["fish", "rice"]}},
        "insure": {"type": "boolean", "default": True},
    },
    "required": ["seats"],
}


def make_server():
    async def list_tools(request, params):
        return types.ListToolsResult(tools=[types.Tool(name="book", input_schema={"type": "object"})])

    async def call_tool(request, params):
        form = types.ElicitRequestFormParams(
            message="Book it?", requested_schema=params.arguments.get("form", FORM)
        )
        if request.protocol_version < "2026":
            answer = await request.session.elicit_form(
                form.message, form.requested_schema, request.request_id
            )
        elif not (answer := (params.input_responses or {}).get("user")):
            return types.InputRequiredResult(input_requests={"user": types.ElicitRequest(params=form)})
        return types.CallToolResult(content=[types.TextContent(text=f"{answer.action} {answer.content}")])

    async def list_resources(request, params):
        name = "two" if params and params.cursor else "one"
        resource = types.Resource(name=name, uri=f"notes://{name}")
        return types.ListResourcesResult(resources=[resource], next_cursor="more" if name == "one" else None)

    async def read_resource(request, params):
        return types.ReadResourceResult(contents=[types.TextResourceContents(uri=params.uri, text="Milk.")])

    async def list_prompts(request, params):
        arguments = [types.PromptArgument(name="file", required=True), types.PromptArgument(name="focus")]
        return types.ListPromptsResult(
            prompts=[types.Prompt(name="Review", description="Review.", arguments=arguments)]
        )

    async def get_prompt(request, params):
        text = types.TextContent(text="{file}|{focus}".format(**{"focus": ""} | params.arguments))
        return types.GetPromptResult(messages=[types.PromptMessage(role="user", content=text)])

    return Server(
        "s",
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        on_list_resources=list_resources,
        on_read_resource=read_resource,
        on_list_prompts=list_prompts,
        on_get_prompt=get_prompt,
    )


@contextlib.asynccontextmanager
async def opened(modern, **entry):
    inner = make_server().streamable_http_app()

    async def app(scope, receive, send):
        refused = not modern and (b"mcp-protocol-version", b"2026-07-28") in scope.get("headers", ())
        await (PlainTextResponse("", 400) if refused else inner)(scope, receive, send)

    async with hosting(app) as url, connected({"s": {"url": f"{url}/mcp", **entry}}) as rig:
        yield rig
        assert rig.notices == []


async def test_a_form_is_asked_field_by_field_and_checked(modern):
    answers, asked = [], []
    async with opened(modern) as rig:
        assert await rig.says("mcp__s__book") == "cancel None"
        await rig.listen(Question, lambda question: asked.append(question) or answers.pop(0))
        answers += ["0", "2", "club", "fish, rice", "Skip"]
        filled = {"seats": 2, "cabin": "j", "meals": ["fish", "rice"], "insure": True}
        assert await rig.says("mcp__s__book") == f"accept {filled}"
        assert (
            asked[0].text == 'The MCP server "s" asks: Book it?\nseats:' and asked[0].call.agent is rig.agent
        )
        assert "minimum of 1" in asked[1].text and asked[2].options == ("Economy", "Club", "Skip", "Decline")
        only_default = {"type": "object", "properties": {"insure": FORM["properties"]["insure"]}}
        for form, said, expected in [
            (FORM, ["1", "Decline"], "decline None"),
            (FORM, ["x", "", "1.5"], "cancel None"),
            (only_default, [""], "cancel None"),
            (only_default, ["no"], "accept {'insure': False}"),
            ({"type": "object", "properties": {}}, ["Accept"], "accept {}"),
        ]:
            answers += said
            assert (await rig.says("mcp__s__book", form=form), answers) == (expected, [])


async def test_each_user_gets_the_questions_of_their_own_call(modern):
    said, waiting = {}, []

    async def answer(question):
        waiting.append(question)
        await until(lambda: len(waiting) == 2)
        return question.call.agent.id

    async def book(agent):
        form = {"type": "object", "properties": {"who": {"type": "string"}}}
        said[agent.id] = (await rig.tools.call("mcp__s__book", {"form": form}, agent)).content[0].text

    async with opened(modern) as rig:
        await rig.listen(Question, answer)
        async with trio.open_nursery() as nursery:
            for agent in (rig.agent, await rig.harness.agent()):
                nursery.start_soon(book, agent)
    assert len(said) == 2 and all(id in text for id, text in said.items())


async def test_resources_are_listed_and_read(modern):
    async with opened(modern) as rig:
        assert (
            await rig.says("mcp__s__list_resources")
            == "[one: notes://one]\nThere are more. Their cursor is: more"
        )
        assert await rig.says("mcp__s__list_resources", cursor="more") == "[two: notes://two]"
        assert await rig.says("mcp__s__read_resource", uri="notes://one") == "[notes://one]\nMilk."


async def test_a_list_of_allowed_tools_also_keeps_the_resources_out(modern):
    async with opened(modern, includeTools=["book"]) as rig:
        assert rig.offered() == ["mcp__s__book"]


async def test_a_prompt_is_a_command(modern):
    async with opened(modern) as rig:
        commands = rig.kernel.get(Commands)
        assert {it.name: it.help for it in commands.list()}["mcp__s__review"] == "Review. FILE [FOCUS]"
        for line, expected in [
            ("a.py", "a.py|"),
            ('"my file" what doesn\'t work', "my file|what doesn't work"),
            ('focus="x = 1" file=a.py', "a.py|x = 1"),
            ("a=b.py speed", "a=b.py|speed"),
        ]:
            assert (await commands.run(rig.agent, f"/mcp__s__review {line}")).endswith(f"\n{expected}")
        with pytest.raises(SnaffleError, match="needs file"):
            await commands.run(rig.agent, "/mcp__s__review")
        await rig.turn()
        assert "a=b.py|speed" in repr(rig.model.requests[-1].messages)
        await rig.plugin.unload()
        assert "mcp__s__review" not in [it.name for it in commands.list()]
