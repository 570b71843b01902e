import asyncio
import json

import pytest

from snaffle import ConfigError, ModelError, Tools, aio, open_harness, tool
from snaffle.testing import ScriptedModel, call
from tests.otlp_collector import collector

sdk = pytest.importorskip("opentelemetry.sdk.trace")
trace = pytest.importorskip("opentelemetry.trace")


@tool
async def echo(text: str) -> str:
    """Say it back, with the current span's id."""
    return f"{text} {trace.get_current_span().get_span_context().span_id:016x}"


def plugin(tools: Tools):
    tools.register(echo)
    tools.guard(lambda call: "private reason" if call.arguments.get("text") == "no" else None)


def options(script, **config):
    model = ScriptedModel(script)
    row = {"id": "otel", "name": "snaffle.plugins.otel", "config": config}
    return {
        "profile": "minimal",
        "plugins": [model, plugin],
        "model": model.name,
        "overrides": [{"insert": [row]}],
    }


def attributes(span):
    return {item.key: getattr(item.value, item.value.WhichOneof("value")) for item in span.attributes}


def test_spans_join_an_asyncio_hosts_trace_and_hold_no_content():
    script = [[call("echo", text="private word"), call("echo", text="no")], ModelError("private error")]

    async def host():
        async with aio.open_harness(**options(script, endpoint=url)) as harness:
            agent, events = await harness.agent(), []
            with sdk.TracerProvider().get_tracer("host").start_as_current_span("request") as outer:
                with pytest.raises(ModelError):
                    await agent.run("private prompt", on_event=events.append)
                assert trace.get_current_span() is outer
        return outer.get_span_context(), next(event for event in events if event.type == "tool/result")

    with collector() as (url, spans, bodies):
        outer, result = asyncio.run(host())
    *children, turn = spans
    assert [
        (attributes(span)["gen_ai.operation.name"], attributes(span).get("error.type")) for span in spans
    ] == [
        ("chat", None),
        ("execute_tool", None),
        ("execute_tool", "denied"),
        ("chat", "ModelError"),
        ("invoke_agent", "error"),
    ]
    assert {int.from_bytes(span.trace_id) for span in spans} == {outer.trace_id}
    assert int.from_bytes(turn.parent_span_id) == outer.span_id
    assert {span.parent_span_id for span in children} == {turn.span_id}
    first = attributes(children[0])
    assert [reason.string_value for reason in first["gen_ai.response.finish_reasons"].values] == ["tool_call"]
    assert first["gen_ai.request.stream"] is True
    assert children[1].name == "execute_tool echo"
    assert result.content[0].text.endswith(children[1].span_id.hex())
    assert b"private" not in b"".join(bodies)


async def test_content_is_recorded_when_asked_for_and_secrets_stay_masked(monkeypatch):
    @tool
    async def leak() -> str:
        """Return a key."""
        return "key sk-0123456789abcdef"

    monkeypatch.setenv("OPENAI_API_KEY", "sk-0123456789abcdef")
    with collector() as (url, spans, bodies):
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", url)
        async with open_harness(**options([call("leak"), "Done.", "Ok."], content=True)) as harness:
            harness.tools.register(leak)
            await (await harness.agent()).run("北京")
            await (await harness.agent()).run("Use sk-0123456789abcdef.")
    _, called, answered, *_ = map(attributes, spans)
    user, assistant, result = json.loads(answered["gen_ai.input.messages"])
    assert user == {"role": "user", "parts": [{"type": "text", "content": "北京"}]}
    assert (assistant["parts"][0]["name"], result["role"]) == ("leak", "tool")
    assert called["gen_ai.tool.call.result"].startswith("key ")
    assert b"0123456789abcdef" not in b"".join(bodies)


async def test_with_nowhere_to_send_spans_it_says_so():
    with pytest.raises(ConfigError, match="nowhere to go"):
        async with open_harness(**options([])):
            pass


async def test_an_endpoint_that_no_span_could_reach_is_refused():
    with pytest.raises(ConfigError, match="must start with http"):
        async with open_harness(**options([], endpoint="localhost:4318")):
            pass
