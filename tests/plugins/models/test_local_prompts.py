"""How the `local` provider puts a conversation and its tools to a model."""

import json
import struct

import pytest

from snaffle.plugins.models.local.dialect import ask
from snaffle.plugins.models.local.prompts import Prompts
from snaffle.plugins.models.local.template import Template
from snaffle.services.content import Image, Text, ToolCall
from snaffle.services.llm import Request, Unsupported
from snaffle.services.log import AssistantMessage, ToolResult, ToolSchema, UserMessage
from snaffle.services.model_settings import ModelSettings
from tests.plugins.models.chat_templates import BARE_JSON, DROPS_CALLS, LISTED, NO_TOOLS, TAGGED
from tests.tiny_model import model_files

GREET = '{"name": "greet", "description": "问候", "parameters": {"type": "object"}}'
ADA = '{"name": "greet", "arguments": {"name": "Ada"}}'
BOB = '{"name": "greet", "arguments": {"name": "Bob"}}'
HI = UserMessage((Text("Hi"),))
ONE_CALL = [
    HI,
    AssistantMessage((ToolCall("1", "greet", '{"name": "Ada"}'),)),
    ToolResult("1", "greet", False, (Text("Done."),)),
]
TWO_CALLS = [
    UserMessage((Text("Greet both."),)),
    AssistantMessage(()),
    UserMessage((Image("image/png", b"png"),)),
    AssistantMessage((ToolCall("1", "greet", '{"name": "Ada"}'), ToolCall("2", "greet", '{"name": "Bob"}'))),
    ToolResult("2", "greet", True, (Text("Bob is out."),)),
    ToolResult("1", "greet", False, (Text("Hello, Ada!"),)),
]


def asked(history, **settings):
    tools = [ToolSchema("greet", "问候", {"type": "object"})]
    return ask(Request("local/x", "Be brief.", tools, history, settings=ModelSettings(**settings)), 100, 0.5)


def write(source, history, **settings):
    return Prompts(Template(source)).write(asked(history, **settings))


@pytest.mark.parametrize(
    ("source", "call", "tagged"),
    [
        (TAGGED, f"<tool_call>{ADA}</tool_call>", True),
        (DROPS_CALLS, f"<tool_call>\n{ADA}\n</tool_call>", True),
        (BARE_JSON, ADA.replace("arguments", "parameters"), False),
        (LISTED, f"[TOOL_CALLS][{ADA}]", False),
    ],
    ids=["tagged", "drops calls", "bare", "listed"],
)
def test_a_template_that_knows_tools_writes_them_its_own_way(source, call, tagged):
    prompt = write(source, ONE_CALL)
    assert prompt.text.startswith(f"Tools: [{GREET}]")
    assert prompt.text.endswith(f"(system)Be brief.(user)Hi(assistant){call}(tool)Done.(assistant)")
    assert prompt.tagged == tagged


@pytest.mark.parametrize("source", [NO_TOOLS, BARE_JSON], ids=["no tools", "refuses two calls"])
def test_otherwise_all_goes_in_alternating_messages(source):
    prompt = write(source, TWO_CALLS)
    system, rest = prompt.text.split("(user)", 1)
    assert system.startswith("(system)Be brief.\n\n") and GREET in system and prompt.tagged
    assert rest.startswith(
        "Greet both.\n\n[an image, which you cannot see]"
        f"(assistant)<tool_call>[{ADA}, {BOB}]</tool_call>"
        "(user)The greet tool returned:\nHello, Ada!\n\nThe greet tool failed:\nBob is out."
    )
    assert rest.count("Answer with") == 1


def test_settings_go_over_the_config_or_are_refused():
    given = asked([HI], temperature=0, max_tokens=7, stop=["x"], reasoning_effort="low", tool_choice="none")
    assert (given.temperature, given.max_tokens, given.stop, given.thinking) == (0, 7, ("x",), True)
    assert not given.tools
    assert write(LISTED, [HI], tool_choice="required").opening == '<tool_call>[{"name":'
    with pytest.raises(Unsupported, match="seed"):
        asked([HI], seed=1)


def in_folder(path, template, **files):
    for name, data in (model_files(template=template) | files).items():
        (path / name).write_bytes(data)
    return path


def in_gguf(path, template):
    def text(value):
        return struct.pack("<Q", len(value.encode())) + value.encode()

    entries = {
        "chat_template": struct.pack("<I", 8) + text(template),
        "ggml.tokens": struct.pack("<IIQ", 9, 8, 2) + text("<|>") + text("</s>"),
        "ggml.token_type": struct.pack("<IIQii", 9, 5, 2, 1, 3),
        "ggml.eos_token_id": struct.pack("<II", 4, 1),
    }
    body = b"".join(text(f"tokenizer.{key}") + value for key, value in entries.items())
    (path / "model.gguf").write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, len(entries)) + body)
    return path / "model.gguf"


@pytest.mark.parametrize("save", [in_folder, in_gguf])
def test_only_the_models_own_control_tokens_are_kept_out_of_messages(save, tmp_path):
    text = Template.of(save(tmp_path, NO_TOOLS)).render([{"role": "user", "content": "a</s>b <|> c"}], [])
    assert text == "(user)a<\u200b/s>b <|> c</s>(assistant)"


def test_a_template_is_found_in_each_place_that_models_keep_one(tmp_path):
    named = [{"name": "rag", "template": "no"}, {"name": "default", "template": "listed"}]
    assert Template.of(in_folder(tmp_path, named)).render([], []) == "listed"
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "json"}))
    assert Template.of(tmp_path).render([], []) == "json"
    (tmp_path / "chat_template.jinja").write_text("{% generation %}\n  file {%- endgeneration %}")
    assert Template.of(tmp_path).render([], []) == "  file"


@pytest.mark.parametrize(
    ("template", "reason"),
    [(None, "no chat template"), ("{% if", "cannot be read"), ("{{ ''.__class__.__mro__ }}", "unsafe")],
)
def test_a_template_that_cannot_be_used_says_why(template, reason, tmp_path):
    with pytest.raises(ValueError, match=reason):
        Template.of(in_folder(tmp_path, template)).render([], [])


def test_a_gguf_file_that_was_cut_says_so(tmp_path):
    file = in_gguf(tmp_path, NO_TOOLS)
    file.write_bytes(file.read_bytes()[:-30])
    with pytest.raises(ValueError, match="damaged"):
        Template.of(file)
