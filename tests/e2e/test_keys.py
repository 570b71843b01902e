"""Which server receives a key that `snaffle auth` has stored."""

import json

import pytest

from tests.model_server import ModelServer, Raw

KEY = "sk-0123456789abcdef"


@pytest.fixture
def servers():
    with ModelServer(lambda received: "OK") as meant, ModelServer(lambda received: "OK") as other:
        yield meant, other


def keys_at(server):
    return [request.headers.get("authorization", "").removeprefix("Bearer ") for request in server.requests]


def test_a_key_is_for_its_providers_origin_and_not_for_another_base_url(snaffle, servers, home):
    meant, other = servers
    (home / "patch.yml").write_text(f"- {{id: providers, config: {{deepseek: {{base_url: '{meant.url}'}}}}}}")
    assert meant.url.removesuffix("/v1") in snaffle("auth", "set", "deepseek", input=KEY).stderr
    assert snaffle("run", "Hi", "--model", "deepseek").returncode == 0
    refused = snaffle("run", "Hi", "--model", "deepseek", "--base-url", other.url)
    assert refused.returncode != 0 and "snaffle auth set DEEPSEEK_API_KEY --base-url" in refused.stderr
    assert (keys_at(meant), keys_at(other)) == ([KEY], [])


def test_a_key_with_no_known_server_stays_with_the_first_that_it_is_sent_to(snaffle, servers):
    assert snaffle("auth", "set", "compatible", input=KEY).returncode == 0
    assert [snaffle("run", "Hi", server=server).returncode for server in servers] == [0, 0]
    assert [keys_at(server) for server in servers] == [[KEY], [""]]


def test_a_key_from_an_earlier_version_works_where_it_did_after_another_is_stored(snaffle, servers, home):
    (home / "credentials.json").touch(0o600)
    (home / "credentials.json").write_text(json.dumps({"COMPATIBLE_API_KEY": KEY}))
    assert snaffle("auth", "set", "OTHER_API_KEY", input="sk-other-0123456789").returncode == 0
    assert [snaffle("run", "Hi", server=server).returncode for server in servers] == [0, 0]
    assert [keys_at(server) for server in servers] == [[KEY], [KEY]]


def test_a_line_of_an_environment_file_is_not_stored_as_a_key(snaffle, home):
    run = snaffle("auth", "set", "deepseek", input=f"DEEPSEEK_API_KEY={KEY}")
    assert (run.returncode, "after the =" in run.stderr, KEY in run.stderr) == (2, True, False)
    assert not (home / "credentials.json").exists()


def test_a_redirect_takes_no_key_along(snaffle, servers):
    with ModelServer([Raw(b"", 307, {"location": f"{servers[1].url}/chat/completions"})]) as moved:
        snaffle("auth", "set", "compatible", "--base-url", moved.url, input=KEY)
        assert snaffle("run", "Hi", server=moved).returncode == 1
    assert (keys_at(moved), keys_at(servers[1])) == ([KEY], [])


def test_a_variable_that_two_servers_share_needs_to_be_told_which(snaffle, servers, home):
    config = f"{{DeepSeek: {{base_url: '{servers[1].url}'}}}}"
    (home / "patch.yml").write_text(f"- {{id: providers, config: {config}}}")
    run = snaffle("auth", "set", "DEEPSEEK_API_KEY", input=KEY)
    assert (run.returncode, "--base-url" in run.stderr) == (2, True)
    assert not (home / "credentials.json").exists()
