"""A scripted chat-completions server: `python -m benchmarks.server` prints its URL and serves.

It shares the machine with the client that is measured, so it builds each reply once, and parses no JSON
before the run is over.
The step to play is the number of whole tool results in the request, so a client that trims its history
cannot finish. A GET answers with a `Traffic`, which covers the time since the last GET.
Given a PEM file with a certificate and its key, it also serves TLS, and prints that URL second.
"""

import asyncio
import contextlib
import functools
import itertools
import json
import re
import resource
import ssl
import sys
import time

from benchmarks.workloads import AGENT, SCRIPTS, STAMP, TOOL_RESULT, TOOL_SUMMARY, TOOLS, Traffic

_STREAM = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
_EVENTS_A_WRITE = 100


def _plain(status: str, text: str) -> bytes:
    return f"HTTP/1.1 {status}\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode()


def _frame(data: bytes) -> bytes:
    """Give each event an HTTP chunk of its own, as real servers do. Clients pay by the chunk."""
    return b"%x\r\n%b\r\n" % (len(data), data)


def _event(step: int, **fields: object) -> bytes:
    chunk = {"id": f"chatcmpl-{step}", "object": "chat.completion.chunk", "created": 1, "model": "x"}
    return _frame(f"data: {json.dumps(chunk | fields, ensure_ascii=False)}\n\n".encode())


@functools.cache
def _reply(name: str, step: int) -> list[bytes]:
    """Return the writes that make up one reply."""
    script = SCRIPTS[name]

    def choice(delta: dict[str, object], finish: str | None = None) -> bytes:
        return _event(step, choices=[{"index": 0, "delta": delta, "finish_reason": finish}])

    events = [choice({"role": "assistant", "content": ""})]
    if step < script.calls:
        function = {"name": f"lookup_{step % TOOLS}", "arguments": ""}
        events += [
            choice({"tool_calls": [{"index": 0, **call}]})
            for call in (
                {"id": f"call_{step}", "type": "function", "function": function},
                {"function": {"arguments": f'{{"key": "k{step}'}},
                {"function": {"arguments": '", "limit": 5}'}},
            )
        ]
        padding = choice({"tool_calls": [{"index": 0, "function": {"arguments": "text"}}]})
        events[-1:-1] = [padding] * (script.padding // 4)
    else:
        events += [choice({"content": piece}) for piece in script.pieces()]
    events += [
        choice({}, "tool_calls" if step < script.calls else "stop"),
        _event(step, choices=[], usage={"prompt_tokens": 10, "completion_tokens": 10, "total_tokens": 20}),
        _frame(b"data: [DONE]\n\n"),
    ]
    size = 1 if script.gap else _EVENTS_A_WRITE
    writes = [b"".join(events[start : start + size]) for start in range(0, len(events), size)]
    writes[0] = _STREAM + writes[0]
    writes[-1] += _frame(b"")
    return writes


def _extends(earlier: bytes, later: bytes) -> bool:
    """Say whether a request starts with the whole of another, as a provider's prompt cache needs it to."""
    old, new = json.loads(earlier), json.loads(later)
    del new["messages"][len(old["messages"]) :]
    return all(json.dumps(old[part]) == json.dumps(new[part]) for part in ("tools", "messages"))


def _traffic(requests: int, kept: list[bytes]) -> Traffic:
    pairs = [(earlier, later) for earlier, later in itertools.pairwise(kept) if TOOL_RESULT.encode() in later]
    return Traffic(requests, len(pairs), sum(itertools.starmap(_extends, pairs)))


async def _complete(body: bytes, writer: asyncio.StreamWriter, kept: list[bytes]) -> None:
    named = re.search(rb"Follow the script \[([\w-]+)\]", body)
    if not named or body.count(TOOL_SUMMARY.encode()) < TOOLS or not re.search(rb'"stream": ?true', body):
        writer.write(_plain("400 Bad Request", f"Name a script, offer {TOOLS} tools and ask for a stream."))
        return
    name = named[1].decode()
    script = SCRIPTS[name]
    if name in AGENT and script.sessions == 1:
        kept.append(body)
    if script.hold:
        await asyncio.sleep(script.hold)
    start = time.monotonic()
    for index, data in enumerate(_reply(name, body.count(TOOL_RESULT.encode()))):
        if script.gap:
            await asyncio.sleep(start + index * script.gap - time.monotonic())
            data = data.replace(STAMP.encode(), b"%020.6f" % time.monotonic())
        writer.write(data)
        await writer.drain()


async def main() -> None:
    requests = 0
    kept: list[bytes] = []

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        nonlocal requests
        with contextlib.closing(writer), contextlib.suppress(ConnectionError, asyncio.IncompleteReadError):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                if length := re.search(rb"(?i)content-length: *(\d+)", head):
                    requests += 1
                    await _complete(await reader.readexactly(int(length[1])), writer, kept)
                else:
                    writer.write(_plain("200 OK", json.dumps(_traffic(requests, kept))))
                    requests = 0
                    kept.clear()

    for name, script in AGENT.items():  # so that the first client does not wait for the long answers
        _reply(name, script.calls)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 10_000) if most > 0 else 10_000, most))
    contexts: dict[str, ssl.SSLContext | None] = {"http": None}
    if sys.argv[1:]:
        contexts["https"] = tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(sys.argv[1])
    urls = []
    for scheme, context in contexts.items():
        server = await asyncio.start_server(serve, "127.0.0.1", 0, backlog=4096, ssl=context)
        urls.append(f"{scheme}://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1")
    print(*urls, flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main())
