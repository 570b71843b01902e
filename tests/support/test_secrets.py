import pytest

from snaffle.support.secrets import redacted


@pytest.mark.parametrize(
    "config",
    [
        {"api_key": "hunter2"},
        {"password": 2222},
        {"tokens": ["hunter2"]},
        {"secrets": {"db": "hunter2"}},
        {"headers": {"Authorization": "Bearer hunter2"}},
        {"env": [{"name": "GITHUB_TOKEN", "value": "hunter2"}]},
        {"api_key": "${KEY:-hunter2}"},
        {"note": "${API_KEY:-hunter2}"},
        {"url": "postgres://me:hunter2@db/x"},
        {"url": "postgres://me:a@hunter2@db/x"},
        {"url": "https://hunter2hunter2hunter2@example.com"},
        {"url": "https://example.com/mcp?a=1&access_token=hunter2"},
        {"url": "https://example.com/mcp?key=hunter2"},
        {"dsn": "host=db password='a hunter2'"},
        {"args": ["--token", "hunter2"]},
        {"args": ["--api-key=hunter2"]},
        {"args": ["--header", "Authorization: Bearer hunter2"]},
        {"command": "server --token hunter2"},
        {"note": "sk-proj-ab2_cdef-ghij2klm"},
        {"account": "9f2c4e1a7b3d2f60a1b2c3d4e5f60718"},
        {"hook": "https://hooks.example.com/services/T/B/aB2dEf2hIjKlMnOpQrStUvWx"},
        {"headers": {"X-Team": "Bearer hunter2hunter"}},
        {"pem": "-----BEGIN RSA PRIVATE KEY-----\nab2\n-----END RSA PRIVATE KEY-----"},
    ],
    ids=str,
)
def test_secrets_are_hidden(config):
    shown = str(redacted(config))
    assert "[secret]" in shown
    assert "2" not in shown


def test_the_rest_is_shown():
    config = {
        "api_key": "${KEY}",
        "api_key_env": "MY_KEY",
        "max_tokens": 100,
        "model": "compatible/Qwen/Qwen3-Coder-480B-A35B-Instruct-FP8",
        "folder": "./task-runner-for-the-build-2024/InternationalisationTables",
        "auth": False,
        "headers": {"Authorization": "Bearer ${KEY}"},
        "url": "postgres://me:${PASSWORD}@db/x?sslmode=require",
        "args": ["--port", "80"],
    }
    assert redacted(config) == config
