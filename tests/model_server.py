"""A real chat-completions server on loopback, whose replies a test scripts.

    with ModelServer([call("greet", name="Ada"), "Done."]) as server:
        ...  # --model compatible/x --base-url {server.url}
        assert server.requests[1].tool_results == ["Hello, Ada!"]

A script is a list of replies, or a function from a `Received` to a reply. A reply is a string, a `Call`,
a list of calls, a `Reply`, a `Raw`, or a function that returns one of these. Like a real provider, the
server answers 400 to a history in which calls and results do not pair up.
"""

import contextlib
import itertools
import json
import socket
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import trio


@dataclass
class Call:
    name: str
    arguments: dict | str = field(default_factory=dict)
    """A string is sent as it stands, so it may be broken JSON."""
    id: str | None = None


def call(tool, /, **arguments):
    return Call(tool, arguments)


class Hold:
    """Keeps a stream open, from the moment it is `reached` until `release()` or the server's end."""

    def __init__(self):
        self.reached = threading.Event()
        self.released = threading.Event()

    def release(self):
        self.released.set()

    def wait(self, timeout=60):
        assert self.reached.wait(timeout), "no request reached the hold"

    async def wait_async(self, timeout=60):
        await trio.to_thread.run_sync(self.wait, timeout, abandon_on_cancel=True)


@dataclass
class Reply:
    text: str | Sequence[str | Hold] = ""
    """A list gives one chunk for each piece, and may have holds between them."""
    calls: Sequence[Call] = ()
    reasoning: str = ""
    finish: str | None = None
    usage: tuple[int, int] = (10, 5)
    """Input and output tokens."""
    delay: float = 0
    """Seconds before the response starts."""
    hold: Hold | None = None
    """Waits after the text, before the calls and the end."""
    cut: bool = False
    """Drops the connection where the reply would have ended."""


@dataclass
class Raw:
    body: bytes | Iterable[bytes | Hold]
    """An iterable, which may be endless, is sent piece by piece."""
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    content_type: str = "text/event-stream"
    cut: bool = False


def failure(status, message="scripted failure", headers=None, **fields):
    body = json.dumps({"error": {"message": message, **fields}}).encode()
    return Raw(body, status, headers or {}, "application/json")


def sse(*events):
    """Frame each value as one server-sent event. Strings are sent as they stand."""
    return "".join(f"data: {e if isinstance(e, str) else json.dumps(e)}\n\n" for e in events).encode()


def chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


@dataclass
class Received:
    path: str
    headers: dict[str, str]
    """By lower-case name."""
    raw: bytes
    port: int
    """The client's port, which tells one connection from another."""

    @cached_property
    def body(self):
        return json.loads(self.raw)

    @property
    def messages(self):
        return self.body["messages"]

    @property
    def tools(self):
        return [tool["function"]["name"] for tool in self.body.get("tools", [])]

    @property
    def system(self):
        return "".join(self._texts("system"))

    @property
    def user_texts(self):
        return self._texts("user")

    @property
    def tool_results(self):
        return self._texts("tool")

    def _texts(self, role):
        contents = [message["content"] for message in self.messages if message["role"] == role]
        return [c if isinstance(c, str) else "".join(part.get("text", "") for part in c) for c in contents]


def history_fault(messages):
    """Say why a chat-completions provider would refuse these messages, if it would."""
    unanswered, seen = set(), set()
    for message in messages:
        if message["role"] == "tool":
            if message["tool_call_id"] not in unanswered:
                return f"the result for {message['tool_call_id']!r} follows no call"
            unanswered.remove(message["tool_call_id"])
        elif unanswered:
            break
        elif not message.get("content") and not message.get("tool_calls"):
            return f"an empty {message['role']} message"
        for made in message.get("tool_calls", ()):
            if not made["id"] or made["id"] in seen:
                return f"the call id {made['id']!r} is empty or repeated"
            try:
                json.loads(made["function"]["arguments"]).keys()
            except (ValueError, AttributeError):
                return f"the arguments of {made['id']!r} are not a JSON object"
            unanswered.add(made["id"])
            seen.add(made["id"])
    return f"calls without a result: {sorted(unanswered)}" if unanswered else None


class ModelServer:
    def __init__(self, script=(), *, tls=None):
        self.script = script if callable(script) else list(script)
        """A list is used up from the front, and a test may add to it at any time."""
        self.requests: list[Received] = []
        self._lock = threading.Lock()
        self._ids = itertools.count(1)
        self._stopping = threading.Event()
        self._sockets = set()
        self._http = _Server(("127.0.0.1", 0), _Handler)
        self._http.model = self
        if tls:
            self._http.socket = tls.wrap_socket(self._http.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._http.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self._stopping.set()
        self._http.shutdown()
        self._http.server_close()
        self.drop_connections()

    def drop_connections(self):
        for connection in list(self._sockets):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _answer(self, request):
        with self._lock:
            self.requests.append(request)
            if request.path.endswith("/chat/completions") and (fault := history_fault(request.messages)):
                return failure(400, f"invalid history: {fault}")
            if callable(self.script):
                reply = self.script
            else:
                reply = self.script.pop(0) if self.script else failure(400, "the script has run out")
        while callable(reply):
            reply = reply(request)
        match reply:
            case Raw():
                return reply
            case str():
                reply = Reply(reply)
            case Call():
                reply = Reply(calls=[reply])
            case list() | tuple():
                reply = Reply(calls=reply)
        self._stopping.wait(reply.delay)
        return Raw(self._pieces(reply), cut=reply.cut)

    def _pieces(self, reply):
        yield sse(chunk(role="assistant"))
        if reply.reasoning:
            yield sse(chunk(reasoning_content=reply.reasoning))
        for piece in [reply.text] if isinstance(reply.text, str) else reply.text:
            yield piece if isinstance(piece, Hold) else sse(chunk(content=piece))
        if reply.hold:
            yield reply.hold
        for index, made in enumerate(reply.calls):
            text = made.arguments if isinstance(made.arguments, str) else json.dumps(made.arguments)
            call_id = f"call_{next(self._ids)}" if made.id is None else made.id
            head = {"name": made.name, "arguments": text[: len(text) // 2]}
            yield sse(
                chunk(tool_calls=[{"index": index, "id": call_id, "type": "function", "function": head}]),
                chunk(tool_calls=[{"index": index, "function": {"arguments": text[len(text) // 2 :]}}]),
            )
        if not reply.cut:
            usage = dict(zip(("prompt_tokens", "completion_tokens"), reply.usage, strict=True))
            finish = reply.finish or ("tool_calls" if reply.calls else "stop")
            yield sse(chunk(finish), {"choices": [], "usage": usage}, "[DONE]")


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024
    block_on_close = False


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        sockets = self.server.model._sockets
        sockets.add(self.connection)
        try:
            with contextlib.suppress(OSError):  # Clients are killed and cancelled on purpose.
                super().handle()
        finally:
            sockets.discard(self.connection)

    def do_POST(self):
        model = self.server.model
        length = int(self.headers["content-length"])
        if len(raw := self.rfile.read(length)) < length:
            raise ConnectionResetError
        headers = {name.lower(): value for name, value in self.headers.items()}
        reply = model._answer(Received(self.path, headers, raw, self.client_address[1]))
        self.send_response(reply.status)
        sent = {"content-type": reply.content_type, "transfer-encoding": "chunked", **reply.headers}
        for name, value in sent.items():
            self.send_header(name, value)
        self.end_headers()
        for piece in [reply.body] if isinstance(reply.body, bytes) else reply.body:
            if isinstance(piece, Hold):
                piece.reached.set()
                while not piece.released.wait(0.05) and not model._stopping.is_set():
                    pass
            elif piece:
                self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
        if reply.cut:
            self.close_connection = True
        else:
            self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *args):
        pass
