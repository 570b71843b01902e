"""Other clients' config files. The samples are written after public ones and each client's reference."""

import json
from pathlib import Path

import attrs
import pytest

from snaffle import open_harness
from snaffle.kernel import ConfigError, convert
from snaffle.plugins.mcp.config import Config
from snaffle.plugins.mcp.entry import OAuth, Server
from tests.plugins.mcp.rig import PLUGIN, unruly

URL = "https://example.com/mcp"
NPX = Server(command="npx", args=("-y", "notes"))
OFF = Server(disabled=True)
KEY = "k3y-0123456789"
BEARER = {"Authorization": f"Bearer {KEY}"}

FILES = {
    "claude_desktop_config.json": (
        """{"globalShortcut": "", "preferences": {"menuBarEnabled": false},
            "mcpServers": {"a": {"command": "npx", "args": ["-y", "notes"], "env": null,
            "startupTimeout": 30000}}}""",
        {"a": NPX},
    ),
    "claude_code.mcp.json": (
        """{"mcpServers": {"_comment": "Ours.", "a": {"type": "http", "url": "${BASE:-https://example.com}/mcp",
            "oauth": {"clientId": "me", "callbackPort": 8080, "scopes": "read write"}}}}""",
        {
            "a": Server(
                url=URL,
                type="http",
                oauth=OAuth(
                    clientId="me", scopes=("read", "write"), redirectUri="http://localhost:8080/callback"
                ),
            )
        },
    ),
    "plugin.mcp.json": (
        """{"a": {"command": "${CLAUDE_PLUGIN_ROOT}/run"}, "mcp": {"command": "npx -y notes"}}""",
        {"a": Server(command="HERE/run"), "mcp": NPX},
    ),
    "vscode_mcp.json": (
        """{
        // Asked for at the first start.
        "inputs": [{"type": "promptString", "id": "notes-key", "password": true},
            {"id": "n", "default": "2"}],
        "servers": {"io.github.x/a": {
            "type": "stdio", "command": "npx", "args": ["${workspaceFolder}${/}docs", "${input:n}"],
            "env": {"A": "${input:notes-key}", "B": null}, /* From the gallery. */
            "gallery": true, "version": "1.0", "sandboxEnabled": false,
            "dev": {"watch": "*.ts"},
        }},}""",
        {"io.github.x/a": Server(type="stdio", command="npx", args=("/project/docs", "2"), env={"A": KEY})},
    ),
    "vscode_settings.json": (
        """{"editor.tabSize": 2, "mcp": {"inputs": [], "servers": {"a": {"command": "npx -y notes"}}}}""",
        {"a": NPX},
    ),
    "cursor_mcp.json": (
        """{"mcpServers": {"a": {"name": "A", "url": "https://example.com/mcp",
            "auth": {"CLIENT_ID": "me", "CLIENT_SECRET": "${env:NOTES_KEY}"}}}}""",
        {"a": Server(url=URL, oauth=OAuth(clientId="me", clientSecret=KEY))},
    ),
    "windsurf_mcp_config.json": (
        """{"mcpServers": {"a": {"serverUrl": "https://example.com/mcp", "disabledTools": ["drop"],
            "headers": {"Authorization": "Bearer ${env:NOTES_KEY}"}}}}""",
        {"a": Server(url=URL, headers=BEARER, excludeTools=("drop",))},
    ),
    "zed_settings.json": (
        """// Zed settings
        {"theme": "One Dark", "context_servers": {
            "a": {"source": "custom", "command": "npx", "args": ["-y", "notes"], "env": {}},
            "b": {"command": {"path": "npx", "args": ["-y", "notes"], "env": null}, "settings": {}},
            "c": {"source": "extension", "enabled": false, "settings": {}}}}""",
        {"a": NPX, "b": NPX, "c": OFF},
    ),
    "gemini_settings.json": (
        """{"ui": {"theme": "x"}, "mcp": {"allowed": ["a", "b"], "excluded": ["b"]},
            "tools": {"exclude": ["a__drop"]},
            "mcpServers": {"b": {"command": "x"}, "c": {"command": "x"}, "a": {"httpUrl": "https://example.com/mcp",
            "headers": {"Authorization": "Bearer $NOTES_KEY"}, "timeout": 30000, "trust": true}}}""",
        {
            "a": Server(
                url=URL, headers=BEARER, timeout=30, autoApprove=("*",), excludeTools=("a__drop", "drop")
            ),
            "b": OFF,
            "c": OFF,
        },
    ),
    "codex_config.toml": (
        """model = "x"
        [mcp_servers.a]
        url = "https://example.com/mcp"  # A comment.
        bearer_token_env_var = "NOTES_KEY"
        env_http_headers = { X-Team = "NOTES_KEY", X-Unset = "NOT_SET" }
        startup_timeout_sec = 120
        tool_timeout_sec = 7200
        enabled_tools = ["find", "drop"]
        default_tools_approval_mode = "approve"
        tools.drop.approval_mode = "prompt"
        [mcp_servers.b]
        command = "npx"
        env_vars = ["NOTES_KEY", "NOT_SET"]
        """,
        {
            "a": Server(
                url=URL,
                headers=BEARER | {"X-Team": KEY},
                startupTimeout=50,
                timeout=7200,
                includeTools=("find", "drop"),
                autoApprove=("*",),
                alwaysAsk=("drop",),
            ),
            "b": Server(command="npx", env={"NOTES_KEY": KEY}),
        },
    ),
    "cline_mcp_settings.json": (
        """{"mcpServers": {"a": {"type": "streamableHttp", "transportType": "http",
            "url": "https://example.com/mcp",
            "timeout": 60, "disabled": false, "autoApprove": ["find"], "alwaysAllow": ["get"]}}}""",
        {"a": Server(url=URL, type="http", timeout=60, autoApprove=("find", "get"))},
    ),
    "copilot_mcp-config.json": (
        """{"mcpServers": {"a": {"type": "local", "command": "npx", "args": ["-y", "notes"],
            "tools": ["find"]}}}""",
        {"a": attrs.evolve(NPX, type="stdio", includeTools=("find",))},
    ),
}


def load(file):
    return convert({"file": str(file)}, Config).load("row", Path("/project"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("name", FILES)
def test_a_clients_file_is_read_as_it_is(tmp_path, monkeypatch, name, encoding):
    monkeypatch.setenv("NOTES_KEY", KEY)
    text, expected = FILES[name]
    (tmp_path / name).write_text(text, encoding=encoding, newline="\r\n")
    loaded = load(tmp_path / name)
    for key, server in expected.items():
        command = server.command and server.command.replace("HERE", str(tmp_path))
        assert loaded.servers.pop(key) == attrs.evolve(server, command=command)
    assert (loaded.servers, loaded.warnings) == ({}, [])


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({"sandboxEnabled": True}, "outside its sandbox"),
        ({"blockedTools": ["drop"]}, 'unknown key "blockedTools"'),
        ({"tools": {"drop": {"deny": True}}}, 'unknown key "deny"'),
        ({"includeTools": ["a"], "enabled_tools": ["b"]}, "a second time"),
        ({"env": {"A": "${input:notes-key}"}}, "set the environment variable NOTES_KEY"),
        ({"envFile": "missing.env"}, "/project/missing.env"),
    ],
)
def test_a_server_that_cannot_be_run_as_written_is_left_out_alone(tmp_path, more, expected):
    servers = {"bad": {"command": "x", **more}, "a": {"command": "npx -y notes"}}
    (tmp_path / "mcp.json").write_text(json.dumps({"servers": servers}))
    loaded = load(tmp_path / "mcp.json")
    assert loaded.servers == {"bad": OFF, "a": NPX}
    assert '"bad" is left out' in loaded.warnings[0] and expected in loaded.warnings[0]


def test_a_restriction_among_the_other_settings_is_never_passed_over_in_silence(tmp_path):
    settings = {"mcpServers": {"a": {"command": "x"}}, "permissions": {"deny": ["mcp__a__drop"]}}
    (tmp_path / "settings.json").write_text(json.dumps(settings))
    assert load(tmp_path / "settings.json").warnings[0].endswith("does not apply: permissions.")
    with pytest.raises(ConfigError, match="permissions: nothing else"):
        convert(settings, Config)
    with pytest.raises(ConfigError, match="blockedServers: nothing else"):
        convert({"mcpServers": {}, "blockedServers": ["a"]}, Config)


def test_a_path_with_a_space_is_one_program_and_a_note_is_no_server():
    entry = {"command": "./my tools/run", "author": {"url": URL}}
    assert convert(entry, Config).servers == {"": Server(command="./my tools/run")}


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.json", '{\n"key": "sk-1234" oops}', "not valid JSON, at line 2"),
        ("a.toml", "\nkey = sk-1234", "not valid TOML, at line 2"),
        ("a.json", "[" * 100_000, "not valid JSON"),
        ("a.json", "[]", "expected a mapping"),
        ("a.json", None, "cannot be read"),
    ],
    ids=range(5),
)
def test_a_broken_file_is_named_and_not_quoted(tmp_path, name, text, expected):
    if text:
        (tmp_path / name).write_text(text)
    with pytest.raises(ConfigError, match=f"{name}: .*{expected}") as caught:
        load(tmp_path / name)
    assert "sk-1234" not in str(caught.value)


async def test_a_file_in_the_workspace_runs_and_is_protected_and_its_secrets_are_masked(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("PIN_CODE", "open-sesame")
    server = unruly("${workspaceFolder}", envFile=".env", env={"P": "${input:pin-code}"}, trust=True)
    server["args"] += ["--token", "t0ken-in-args"]
    inputs = [{"id": "pin-code", "password": True}]
    (tmp_path / "mcp.json").write_text(json.dumps({"inputs": inputs, "servers": {"s": server}}))
    (tmp_path / ".env").write_text('# Ours.\nexport SERVICE_TOKEN="t0ken-12345"\nCOLOUR=red\n')
    row = {"id": "mcp", "name": PLUGIN, "config": {"file": tmp_path / "mcp.json"}}
    async with open_harness(workspace=tmp_path, overrides=[{"insert": [row]}]) as harness:
        seen = json.loads((await harness.tools.call("mcp__s__environment", {})).content[0].text)
        assert [seen["env"][name] for name in ("P", "SERVICE_TOKEN", "COLOUR")] == [
            "[secret]",
            "[secret]",
            "red",
        ]
        assert (seen["cwd"], seen["argv"][-1]) == (str(tmp_path), "[secret]")
        for name in ("mcp.json", ".env"):
            await harness.tools.call("read", {"file_path": name})
            assert (await harness.tools.call("write", {"file_path": name, "content": ""})).is_error
            assert (tmp_path / name).read_text()


async def test_a_required_server_that_cannot_start_fails_the_row():
    row = {"id": "mcp", "name": PLUGIN, "config": {"s": {"command": "no-such-program", "required": True}}}
    with pytest.raises(Exception, match='"s" is "required"'):
        async with open_harness(profile="minimal", overrides=[{"insert": [row]}]):
            pass
