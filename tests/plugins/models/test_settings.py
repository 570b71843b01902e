"""Settings, output schemas and PDFs on each API, and the providers that are built in as data."""

import json
import re

import attrs
import msgspec
import pytest

from snaffle.kernel import Context
from snaffle.services.content import Document, ToolCall
from snaffle.services.llm import ModelTransport, NoModel, Unsupported
from snaffle.services.model_settings import ModelSettings
from tests.plugins.models.rig import CITY, at, open_llm, request, result, said, user
from tests.plugins.models.test_sdk_types import ADAPTERS, conforms

PDF = Document("application/pdf", b"%PDF-1.4", "a.pdf")
SDKS = {
    "chat/x": ("openai.types.chat.completion_create_params", "CompletionCreateParamsStreaming"),
    "responses/x": ("openai.types.responses.response_create_params", "ResponseCreateParamsStreaming"),
    "messages/x": ("anthropic.types.message_create_params", "MessageCreateParamsStreaming"),
}


def asking(model, *messages, schema=None, **settings):
    return attrs.evolve(request(model, *messages), settings=ModelSettings(**settings), output_schema=schema)


def sent(model, *messages, **options):
    return json.loads(ADAPTERS[model].body(asking(model, *messages, **options)))


def mocked(seen):
    """Return a plugin that answers every provider's requests in this process."""
    import httpx2

    def answer(outgoing):
        seen.append(outgoing)
        reply = {"choices": [{"message": {"content": "ok"}}]}
        return httpx2.Response(200, json={"output": []} if "responses" in outgoing.url.path else reply)

    def apply(ctx: Context):
        ctx.provide(ModelTransport, httpx2.MockTransport(answer))

    return apply


def test_settings_survive_the_log_and_merge():
    base = ModelSettings(temperature=1, stop=["a"], extra_body={"a": (1,)})
    assert msgspec.json.decode(msgspec.json.encode(base), type=ModelSettings) == base
    merged = ModelSettings(temperature=0, extra_body={"b": None}).over(base)
    assert merged.given() == {"temperature": 0, "stop": ("a",), "extra_body": {"a": [1], "b": None}}


@pytest.mark.parametrize(
    "bad", [{"temperature": "0"}, {"max_tokens": 0}, {"stop": "END"}, {"extra_body": {"a": print}}]
)
def test_a_bad_setting_is_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        ModelSettings(**bad)


@pytest.mark.parametrize("model", SDKS)
@pytest.mark.parametrize("choice", ["auto", "none", "required", "weather"])
def test_settings_a_schema_and_pdfs_fit_the_sdks_types(model, choice):
    history = user("Read", PDF), said(model, ToolCall("c", "weather")), result("c", PDF)
    options = {"max_tokens": 77, "reasoning_effort": "high", "parallel_tool_calls": False}
    body = sent(model, *history, schema=CITY, tool_choice=choice, **options)
    module, name = SDKS[model]
    assert conforms(body, getattr(pytest.importorskip(module), name))
    text = json.dumps(body)
    assert text.count("JVBERi0xLjQ=") == 2
    assert all(word in text for word in ('tokens": 77', 'effort": "high"', "json_schema", "tool_choice"))


@pytest.mark.parametrize("model", SDKS)
def test_a_requests_settings_go_over_the_config_and_extra_body_over_both(model):
    configured = {"temperature": 1, "top_p": 1, "user": "u", "reasoning": {"summary": "auto"}}
    replace = msgspec.structs.replace if isinstance(ADAPTERS[model], msgspec.Struct) else attrs.evolve
    adapter = replace(ADAPTERS[model], extra=configured)
    options = {"temperature": 0, "top_p": 0.5, "extra_body": {"top_p": 0.1, "user": None}}
    body = json.loads(adapter.body(asking(model, reasoning_effort="low", **options)))
    assert (body["temperature"], body["top_p"], "user" in body) == (0, 0.1, False)
    assert body["reasoning"]["summary"] == "auto"


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        ("responses/x", {"stop": ["a"]}, "does not take stop"),
        ("messages/x", {"seed": 1}, "does not take seed"),
        ("messages/x", {"schema": {"type": "array"}}, "output_schema"),
        ("chat/x", {"tool_choice": "wether"}, "on offer are: weather"),
    ],
)
def test_what_an_api_cannot_take_is_a_clear_error(model, options, words):
    with pytest.raises(Unsupported, match=words):
        sent(model, **options)


async def test_native_output_depends_on_the_provider_the_model_and_the_schema():
    async with open_llm({"ollama": {"structured_output": True}}) as llm:
        assert {p.name for p in llm.providers() if p.native_output("new", CITY)} == {
            *("openai", "anthropic", "azure-openai", "ollama")
        }
        assert not llm.provider("openai").native_output("gpt-4-turbo", CITY)
        assert not llm.provider("openai").native_output("new", {"type": "object"})


async def test_a_pdf_that_the_provider_cannot_take_fails_its_prompt_and_no_later_one(server):
    server.script = ["Hello."]
    async with open_llm(at(server, "ollama"), retries={}) as llm:
        with pytest.raises(Unsupported, match="does not take PDFs"):
            await llm.stream(request("ollama/x", user(PDF)))
        await llm.stream(request("ollama/x", user(PDF), user("Never mind.")))
    assert "A PDF is left out" in server.requests[0].user_texts[0]


@pytest.mark.parametrize(
    ("name", "variable", "url"),
    [
        ("gemini", "GEMINI", "generativelanguage.googleapis.com/v1beta/openai/chat/completions"),
        ("openrouter", "OPENROUTER", "openrouter.ai/api/v1/chat/completions"),
        ("azure-openai", "AZURE_OPENAI", "mine.example/openai/v1/responses"),
        ("moonshot", "MOONSHOT", "api.moonshot.ai/v1/chat/completions"),
        ("qwen", "DASHSCOPE", "dashscope-intl.aliyuncs.com/compatible-mode/v1/chat/completions"),
        ("groq", "GROQ", "api.groq.com/openai/v1/chat/completions"),
        ("mistral", "MISTRAL", "api.mistral.ai/v1/chat/completions"),
    ],
)
async def test_a_built_in_provider_needs_only_its_key_and_is_never_the_default(
    name, variable, url, monkeypatch
):
    monkeypatch.setenv(f"{variable}_API_KEY", "made-up-key")
    monkeypatch.setenv("AZURE_OPENAI_BASE_URL", "https://mine.example/openai/v1/")
    async with open_llm(plugins=[mocked(seen := [])]) as llm:
        with pytest.raises(NoModel, match=name):
            llm.resolve()
        await llm.stream(request(llm.resolve(f"{name}/m")))
    assert (str(seen[0].url), seen[0].headers["authorization"]) == (f"https://{url}", "Bearer made-up-key")


async def test_mistral_gets_its_own_field_names_and_call_ids(server):
    server.script = ["Hi"]
    history = user("Hi"), said("other/x", ToolCall("call_1_0", "weather")), result("call_1_0", "ok")
    async with open_llm(at(server, "mistral")) as llm:
        await llm.stream(asking("mistral/m", *history, seed=4))
    body = server.requests[0].body
    assert body["random_seed"] == 4 and not body.keys() & {"seed", "stream_options"}
    assert re.fullmatch(r"[a-zA-Z0-9]{9}", body["messages"][-1]["tool_call_id"])


async def test_ones_own_server_under_a_built_in_name_does_not_get_the_services_key(server, monkeypatch):
    monkeypatch.setenv("DASHSCOPE_API_KEY", "made-up-key")
    server.script = ["Hi"]
    async with open_llm(at(server, "qwen", default_model="m")) as llm:
        await llm.stream(request(llm.resolve()))
    assert "authorization" not in server.requests[0].headers


@pytest.mark.parametrize("entry", ["made-up-key", {"key": "made-up-key"}])
async def test_an_unbound_key_that_a_gateway_shares_stays_away_from_the_built_in_url(entry, tmp_path):
    (keys := tmp_path / "credentials.json").write_text(json.dumps({"DEEPSEEK_API_KEY": entry}))
    keys.chmod(0o600)
    config = {"DeepSeek": {"base_url": "https://gateway.example/v1", "default_model": "m"}}
    async with open_llm(config, home=tmp_path, plugins=[mocked(seen := [])]) as llm:
        with pytest.raises(NoModel, match=r'"DeepSeek" uses it too.*snaffle auth set'):
            await llm.stream(request("deepseek/m"))
        await llm.stream(request(llm.resolve()))
    assert [(each.url.host, each.headers["authorization"]) for each in seen] == [
        ("gateway.example", "Bearer made-up-key")
    ]
