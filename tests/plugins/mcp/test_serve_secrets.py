"""Nothing that `snaffle mcp serve` writes holds a secret, whichever way the secret takes."""

import json
import subprocess
import sys

from tests import forks
from tests.plugins.mcp.rig import PLUGIN, unruly

IN_ENVIRONMENT, STORED, IN_CONFIG = SECRETS = (
    "sk-env-0123456789",
    "sk-stored-0123456789",
    "tok-config-0123456789",
)

KIT = f"""
from snaffle import Call, Context, Tools, tool
from snaffle.services.questions import Question

ALL = {" ".join(SECRETS)!r}


def apply(ctx: Context, tools: Tools) -> None:
    async def returns(key: str = ALL) -> dict[str, str]:
        return {{ALL: key}}

    async def raises(call: Call) -> None:
        call.progress(ALL)
        raise RuntimeError(ALL)

    async def asks(call: Call) -> str:
        return await ctx.serial(Question(call, ALL, (ALL,)))

    returns.__doc__ = f"Signs with {{ALL}}."
    for each in (returns, raises, asks):
        tools.register(tool(each))
"""
CALLS = [
    ("returns", {}),
    ("raises", {}),
    ("asks", {}),
    ("read", {"file_path": "notes.txt"}),
    ("edit", {"file_path": "notes.txt", "old_string": "Keys", "new_string": STORED}),  # This one asks.
    ("read", {"file_path": "kit.py"}),
    ("mcp__s__environment", {}),
    ("mcp__s__die", {}),
]


def test_no_secret_reaches_the_client_or_stderr(tmp_path, monkeypatch, snaffle, no_forks):
    monkeypatch.setenv("MY_API_KEY", IN_ENVIRONMENT)
    assert snaffle("auth", "set", "openai", input=STORED).returncode == 0
    (tmp_path / "kit.py").write_text(KIT)
    (tmp_path / "notes.txt").write_text("\n".join(["Keys", *SECRETS]))
    server = {"id": "s", "name": PLUGIN, "config": unruly(".", env={"SERVICE_TOKEN": IN_CONFIG})}
    rows = [
        {"insert": [{"id": "kit", "name": "./kit.py"}, server]},
        {"id": "permissions", "config": {"ask": ["edit"]}},
    ]
    (tmp_path / "patch.yml").write_text(json.dumps(rows))
    command = [sys.executable, "-m", "snaffle", "mcp", "serve", "--patch", "patch.yml"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with forks.Popen(command, cwd=tmp_path, text=True, **pipes) as process:

        def send(**message):
            print(json.dumps({"jsonrpc": "2.0", **message}), file=process.stdin, flush=True)

        def request(method, **params):
            """Return all that the server writes until it has answered. Its forms are accepted."""
            send(id="mine", method=method, params=params)
            lines = [process.stdout.readline()]
            while (message := json.loads(lines[-1])).get("id") != "mine":
                if message["method"] == "elicitation/create":
                    send(
                        id=message["id"],
                        result={"action": "accept", "content": {"allow": True, "answer": "a"}},
                    )
                lines.append(process.stdout.readline())
            return "".join(lines)

        client = {"name": "test", "version": "1"}
        request(
            "initialize", protocolVersion="2025-06-18", capabilities={"elicitation": {}}, clientInfo=client
        )
        send(method="notifications/initialized")
        written = [
            request("tools/list"),
            *(request("tools/call", name=name, arguments=it) for name, it in CALLS),
        ]
        written.append("".join(process.communicate()))
    for text in written:
        assert "[secret]" in text and not any(secret in text for secret in SECRETS)
