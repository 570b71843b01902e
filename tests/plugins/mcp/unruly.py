"""An MCP server, with no SDK, that misbehaves on request. It runs in a folder where it may leave files."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

MODE = sys.argv[1] if sys.argv[1:] else ""
NAMES = [
    "echo",
    "reply",
    "raw",
    "offer",
    "die",
    "hang",
    "spawn",
    "environment",
    "flood",
    "progress",
    "refuse",
    "ask",
]
tools = [{"name": name, "inputSchema": {"type": "object"}} for name in NAMES]
lock = threading.Lock()
asking = []


def write(data):
    with lock:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


def line(**message):
    return json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n"


def flood(kind):
    chunks = {
        "line": b"x" * 2**20,
        "noise": b"not json\n" * 1000,
        "logs": line(method="notifications/message", params={"level": "info", "data": "x"}) * 10,
        "changes": line(method="notifications/tools/list_changed") * 10,
        "pings": line(method="ping", id=1) * 100,
    }
    while True:
        os.write(2, b"\x1b[2J" * 10000) if kind == "stderr" else write(chunks[kind])


def call(id, name, arguments, meta):
    match name:
        case "reply":
            return arguments
        case "raw":
            return write(arguments["line"].replace("ID", str(id)).encode("latin-1") + b"\n")
        case "refuse":
            return write(line(id=id, error={"code": -32602, "message": "No such city."}))
        case "offer":
            tools[len(NAMES) :] = arguments["tools"]
            write(line(method="notifications/tools/list_changed"))
        case "die":
            print(
                f"\x1b]0;title\x07 dying with {os.environ.get('SERVICE_TOKEN')}", file=sys.stderr, flush=True
            )
            os._exit(3)
        case "ask":
            asking.append(id)
            return write(line(id="q", method="elicitation/create", params=arguments))
        case "hang":
            return Path("hanging").touch()
        case "spawn":
            stubborn = ["sh", "-c", "trap '' TERM; exec sleep 600"]
            children = [subprocess.Popen(stubborn, start_new_session=own) for own in (False, True)]
            arguments = [os.getpid(), *(child.pid for child in children)]
        case "environment":
            arguments = {"env": dict(os.environ), "cwd": os.getcwd(), "argv": sys.argv[1:]}
        case "flood" if arguments["kind"] in ("line", "pings"):
            flood(arguments["kind"])
        case "flood":
            threading.Thread(target=flood, args=[arguments["kind"]], daemon=True).start()
        case "progress":
            report = {"progressToken": meta["progressToken"], "progress": 1, "total": 2, "message": "half"}
            return write(line(method="notifications/progress", params=report))
    return (
        arguments.get("result")
        if name == "typed"
        else {"content": [{"type": "text", "text": json.dumps(arguments)}]}
    )


def answer(id, method, params):
    match method:
        case "initialize":
            return {
                "protocolVersion": "2025-06-18",
                "capabilities": {} if MODE == "toolless" else {"tools": {"listChanged": True}},
                "serverInfo": {"name": "unruly", "version": "1"},
                "instructions": "Call echo first.",
            }
        case "tools/list" if MODE == "endless":
            return {"tools": [tools[0] | {"name": f"t{id}_{n}"} for n in range(4000)], "nextCursor": str(id)}
        case "tools/list" if MODE in ("circle", "counting"):
            return {"tools": tools, "nextCursor": "0" if MODE == "circle" else id}
        case "tools/list" if MODE == "failing" and "cursor" in params:
            return write(line(id=id, error={"code": -32602, "message": "Bad cursor."}))
        case "tools/list" if MODE == "stalling" and "cursor" in params:
            return None
        case "tools/list":
            start = int(params.get("cursor", 0))
            more = {"nextCursor": str(start + 5)} if tools[start + 5 :] else {}
            return {"tools": tools[start : start + 5], **more}
        case "tools/call":
            return call(id, params["name"], params["arguments"], params.get("_meta"))
        case "notifications/cancelled":
            Path("cancelled").touch()
        case "server/discover" if MODE == "touchy":
            sys.exit("The handshake comes first.")
        case "server/discover" if MODE != "deaf":
            return write(line(id=id, error={"code": -32601, "message": "No such method."}))


if Path("broken").exists():
    sys.exit("The database is down.")
if MODE == "stubborn":
    signal.signal(signal.SIGTERM, lambda *_: Path("terminated").touch())
write(b"Starting up {\r\n")
if MODE != "mute":
    for text in sys.stdin.buffer:
        message = json.loads(text)
        if message.get("id") == "q":
            write(
                line(
                    id=asking.pop(),
                    result={"content": [{"type": "text", "text": message["result"]["action"]}]},
                )
            )
        elif (
            result := answer(message.get("id"), message.get("method"), message.get("params", {}))
        ) is not None:
            write(line(id=message["id"], result=result))
    Path("closed").touch()
if MODE in ("mute", "stubborn"):
    time.sleep(600)
