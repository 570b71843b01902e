"""All three adapters against llama.cpp's server, with the GGUF model that `$SNAFFLE_GGUF` names."""

import json
import os
import re
import shutil
import subprocess
import threading

import pytest

from snaffle.services.content import ToolCall, text_of
from snaffle.services.llm import ContextOverflow
from tests.plugins.providers.rig import open_llm, request, result, said, user

MODEL, SERVER = os.environ.get("SNAFFLE_GGUF"), shutil.which("llama-server")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not (MODEL and SERVER), reason="needs llama-server and SNAFFLE_GGUF"),
]

# ChatML with tools, for which the templates of small models have no place.
TEMPLATE = """\
{% if tools %}<|im_start|>system
You can call these functions: <tools>{{ tools | tojson }}</tools>
Write a call as <tool_call>{"name": NAME, "arguments": OBJECT}</tool_call><|im_end|>
{% endif %}{% for message in messages %}<|im_start|>{{ 'user' if message.role == 'tool' else message.role }}
{{ message.content or '' }}{% for call in message.tool_calls or [] %}<tool_call>\
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>\
{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


@pytest.fixture(scope="module")
def url():
    options = ["--host", "127.0.0.1", "--port", "0", "-c", "2048", "-np", "1", "-t", "1", "--jinja"]
    command = [SERVER, "-m", MODEL, *options, "--chat-template", TEMPLATE, "--temp", "0", "-n", "80"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, errors="replace") as server:
        try:
            lines = (re.search(r"listening on (http\S+)", line) for line in server.stderr)
            found = next(filter(None, lines))
            threading.Thread(target=server.stderr.read, daemon=True).start()
            yield f"{found[1]}/v1"
        finally:
            server.kill()


@pytest.mark.parametrize(
    "api, must_call", [("chat", "required"), ("messages", {"type": "any"}), ("responses", "required")]
)
async def test_a_real_server_makes_a_call_and_takes_the_history_back(url, api, must_call):
    free = {"api": api, "base_url": url}
    async with open_llm({"free": free, "forced": {**free, "body": {"tool_choice": must_call}}}) as llm:
        history = [user("Hello"), said("other/x", "Hello!"), user("What is the weather in Paris?")]
        first = await llm.stream(request("forced/x", *history))
        call = next(block for block in first.content if isinstance(block, ToolCall))
        assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Paris"})
        assert first.usage.input > first.usage.output > 0

        history += [said("free/x", call), result(call.call_id, "It is 24 degrees."), user("How warm is it?")]
        chunks = []
        second = await llm.stream(request("free/x", *history, tools=()), chunks.append)
        assert "24" in text_of(second.content) == "".join(chunk.text for chunk in chunks)

        with pytest.raises(ContextOverflow):
            await llm.stream(request("free/x", user("word " * 3000)))
