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
from tests.plugins.models.rig import open_llm, request, result, said, user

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
    command = [SERVER, "-m", MODEL, *options, "--chat-template", TEMPLATE, "--temp", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, errors="replace") as server:
        try:
            lines = (re.search(r"listening on (http\S+)", line) for line in server.stderr)
            found = next(filter(None, lines))
            threading.Thread(target=server.stderr.read, daemon=True).start()
            yield f"{found[1]}/v1"
        finally:
            server.kill()


@pytest.mark.parametrize(
    "api, limit", [("chat", "max_tokens"), ("messages", "max_tokens"), ("responses", "max_output_tokens")]
)
async def test_a_real_server_makes_a_call_and_takes_the_history_back(url, api, limit):
    async with open_llm({"llama": {"api": api, "base_url": url, "body": {limit: 40}}}) as llm:
        # A small model needs an example, which here is another provider's turn.
        example = said("other/x", ToolCall("functions.weather:0", "weather", '{"city": "Rome"}'))
        history = [user("Weather in Rome?"), example, result("functions.weather:0", "30 degrees")]
        history += [said("other/x", "It is 30 degrees."), user("Weather in Paris?")]
        first = await llm.stream(request("llama/x", *history))
        call = first.content[-1]
        assert isinstance(call, ToolCall), first
        assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Paris"})
        assert first.usage.input > first.usage.output > 0

        history += [said("llama/x", *first.content), result(call.call_id, "24 degrees")]
        chunks = []
        second = await llm.stream(request("llama/x", *history), chunks.append)
        assert "24" in text_of(second.content) == "".join(chunk.text for chunk in chunks)

        with pytest.raises(ContextOverflow):
            await llm.stream(request("llama/x", user("word " * 3000)))
