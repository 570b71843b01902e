"""A bare loop on trio, httpx2 and msgspec, with no events, validation, log or retries."""

import httpx2
import msgspec
import trio

from benchmarks.agents import FUNCTIONS, OnText, base_url, measure, on_trio
from benchmarks.workloads import INSTRUCTIONS


class Function(msgspec.Struct):
    name: str = ""
    arguments: str = ""


class Call(msgspec.Struct):
    function: Function
    id: str = ""
    type: str = "function"


class Delta(msgspec.Struct):
    content: str = ""
    tool_calls: tuple[Call, ...] = ()


class Choice(msgspec.Struct):
    delta: Delta


class Chunk(msgspec.Struct):
    choices: list[Choice]


def raw(value: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))


TOOLS = {function.__name__: function for function in FUNCTIONS}
PARAMETERS = {"type": "object", "properties": {"key": {"type": "string"}, "limit": {"type": "integer"}}}
SCHEMAS = raw(
    [
        {"type": "function", "function": {"name": name, "description": f.__doc__, "parameters": PARAMETERS}}
        for name, f in TOOLS.items()
    ]
)
URL = httpx2.URL(f"{base_url()}/chat/completions")
decode = msgspec.json.Decoder(Chunk).decode
tls = httpx2.create_ssl_context()
idle: list[httpx2.AsyncClient] = []  # one client a stream, since a shared pool slows as streams are added


async def ask(messages: list[msgspec.Raw], on_text: OnText) -> tuple[str, Call | None]:
    client = idle.pop() if idle else httpx2.AsyncClient(verify=tls, timeout=None)
    body = msgspec.json.encode({"model": "x", "stream": True, "messages": messages, "tools": SCHEMAS})
    text, call, rest = [], None, b""
    async with client.stream("POST", URL, content=body) as response:
        async for data in response.aiter_bytes():
            *events, rest = (rest + data).split(b"\n\n")
            for event in events:
                for choice in () if event == b"data: [DONE]" else decode(event[6:]).choices:
                    if piece := choice.delta.content:
                        text.append(piece)
                        on_text(piece)
                    for part in choice.delta.tool_calls:
                        if call:
                            call.function.arguments += part.function.arguments
                        else:
                            call = part
    idle.append(client)
    return "".join(text), call


async def turn(prompt: str, on_text: OnText) -> str:
    messages = [raw({"role": "system", "content": INSTRUCTIONS}), raw({"role": "user", "content": prompt})]
    while True:
        text, call = await ask(messages, on_text)
        if call is None:
            return text
        result = await TOOLS[call.function.name](**msgspec.json.decode(call.function.arguments))
        messages.append(raw({"role": "assistant", "tool_calls": [call]}))
        messages.append(raw({"role": "tool", "tool_call_id": call.id, "content": result}))


trio.run(measure, turn, on_trio)
