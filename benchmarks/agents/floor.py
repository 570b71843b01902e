"""A bare loop on trio, httpx2's transport and msgspec, with no events, validation or retries.

It keeps no log, except that where the peers do, it syncs each call to a file before the tool runs.
"""

import contextlib
import os
import ssl

import httpx2
import msgspec
import trio

from benchmarks.agents import FUNCTIONS, OnText, base_url, log_file, measure, on_trio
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
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
idle: list[httpx2.AsyncHTTPTransport] = []  # one for each stream, since a shared pool slows as they are added
log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND) if (path := log_file()) else None


async def ask(messages: list[msgspec.Raw], on_text: OnText) -> tuple[str, Call | None]:
    transport = idle.pop() if idle else httpx2.AsyncHTTPTransport(tls)
    body = msgspec.json.encode({"model": "x", "stream": True, "messages": messages, "tools": SCHEMAS})
    text, call, rest = [], None, b""
    response = await transport.handle_async_request(httpx2.Request("POST", URL, content=body))
    async with contextlib.aclosing(response):
        async for data in response.stream:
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
    idle.append(transport)
    return "".join(text), call


async def turn(prompt: str, on_text: OnText) -> str:
    messages = [raw({"role": "system", "content": INSTRUCTIONS}), raw({"role": "user", "content": prompt})]
    while True:
        text, call = await ask(messages, on_text)
        if call is None:
            return text
        messages.append(raw({"role": "assistant", "tool_calls": [call]}))
        if log:
            os.write(log, b"\n".join(messages[-2:]) + b"\n")
            await trio.to_thread.run_sync(getattr(os, "fdatasync", os.fsync), log)
        result = await TOOLS[call.function.name](**msgspec.json.decode(call.function.arguments))
        messages.append(raw({"role": "tool", "tool_call_id": call.id, "content": result}))


trio.run(measure, turn, on_trio)
