import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from snaffle.kernel import ConfigError, Context, open_kernel
from snaffle.plugins.core import credentials as row
from snaffle.plugins.core.credentials.keys import KeyFile
from snaffle.services.credentials import Credentials, KeyStore, looks_secret
from snaffle.services.host import Folders, Host

KEY = "sk-0123456789abcdef"


@contextlib.asynccontextmanager
async def open_credentials(home):
    def host(ctx: Context):
        ctx.provide(Host, Folders(home, home))

    async with open_kernel() as kernel:
        await kernel.load(host)
        await kernel.load(row)
        yield kernel, kernel.get(Credentials)


async def test_the_environment_comes_before_the_file_and_changes_are_seen_at_once(home, monkeypatch):
    async with open_credentials(home / "new") as (kernel, credentials):
        assert credentials.get("A_API_KEY") is None
        KeyFile(home / "new").set("A_API_KEY", f" {KEY}\r\n")
        monkeypatch.setenv("A_API_KEY", "")
        assert credentials.get("A_API_KEY") == KEY
        monkeypatch.setenv("A_API_KEY", "other")
        assert credentials.get("A_API_KEY") == "other"
        assert kernel.get(KeyStore).stored() == {"A_API_KEY": ()}
        assert [kernel.get(KeyStore).delete("A_API_KEY") for _ in range(2)] == [True, False]
    assert {path.name: path.stat().st_mode & 0o777 for path in home.rglob("*")} == {
        "new": 0o700,
        "credentials.json": 0o600,
    }


def test_keys_that_are_stored_at_the_same_time_are_all_kept(home):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: KeyFile(home).set(f"K{n}", KEY), range(32)))
    assert len(KeyFile(home).read()) == 32


async def test_a_file_that_others_can_read_is_refused_but_still_masked(home):
    async with open_credentials(home) as (kernel, credentials):
        kernel.get(KeyStore).set("A_API_KEY", KEY)
        (home / "credentials.json").chmod(0o644)
        with pytest.raises(ConfigError, match="chmod 600"):
            credentials.get("A_API_KEY")
        assert credentials.mask(KEY) == "[secret]"


@pytest.mark.parametrize("text", [f'{{"A": "{KEY}",}}', f'["{KEY}"]', f"A={KEY}"])
def test_a_damaged_file_is_named_and_never_quoted_or_overwritten(home, text):
    file = KeyFile(home)
    (home / "credentials.json").touch(0o600)
    (home / "credentials.json").write_text(text)
    with pytest.raises(ConfigError, match=r"credentials\.json") as caught:
        file.set("B", KEY)
    assert KEY not in str(caught.value)
    assert (home / "credentials.json").read_text() == text


def test_a_file_saved_by_an_editor_is_read(home):
    file = KeyFile(home)
    (home / "credentials.json").touch(0o600)
    assert file.read() == {}
    (home / "credentials.json").write_bytes(b'\xef\xbb\xbf{\r\n  "A": "b"\r\n}\r\n')
    assert file.read() == {"A": "b"}


@pytest.mark.parametrize("value", ["", "Bearer x", f"“{KEY}”", f'"{KEY}"', f"A={KEY}", "a\nb"])
def test_what_cannot_be_a_key_is_refused(home, value):
    with pytest.raises(ConfigError, match="key is"):
        KeyFile(home).set("A", value)


def test_secret_names_are_told_from_their_look_alikes():
    secret = "GITHUB_TOKEN AWS_SECRET_ACCESS_KEY PGPASSWORD MYSQL_PWD x-api-key Authorization apiKey password"
    plain = (
        "PWD OLDPWD PATH SSH_AUTH_SOCK GIT_CONFIG_KEY_0 max_tokens api_key_env TOKENIZERS_PARALLELISM monkey"
    )
    assert [name for name in f"{secret} {plain}".split() if looks_secret(name)] == secret.split()


async def test_secrets_are_masked_and_kept_from_children_and_ordinary_words_are_not(home, monkeypatch):
    variables = {
        "SOME_TOKEN": KEY,
        "LONGER_TOKEN": f"{KEY}-and-more",
        "COPIED": f"Bearer {KEY}",
        "DATABASE_URL": "postgres://me:Pa55w0rd!@db/app",
        "POSTGRES_PASSWORD": "postgres",
        "SIGNING_KEY": str(home),
    }
    kept = {
        "SORT_KEY": "created_at",
        "PARTITION_KEY": "customerId",
        "PLAIN": "a plain value",
        "FTP_PROXY": "http://me:Pr0xy-pass@proxy",
    }
    async with open_credentials(home) as (_kernel, credentials):
        credentials.known()
        for name, value in (variables | kept).items():
            monkeypatch.setenv(name, value)
        text = f"{KEY}-and-more {KEY} Pa55w0rd! Pr0xy-pass postgres created_at customerId {home}"
        assert (
            credentials.mask(text)
            == f"[secret] [secret] [secret] [secret] postgres created_at customerId {home}"
        )
        assert not variables.keys() & credentials.environment().keys()
        assert kept.items() <= credentials.environment().items()
        assert kept.keys() - credentials.environment(network=False).keys() == {"FTP_PROXY"}


async def test_a_secret_that_is_set_or_changed_later_is_masked_at_once(home, monkeypatch):
    async with open_credentials(home) as (kernel, credentials):
        assert credentials.mask("first-0123456789") == "first-0123456789"
        for value in ("first-0123456789", "second-0123456789"):
            monkeypatch.setenv("LATE_TOKEN", value)
            assert credentials.mask(value) == "[secret]"
        kernel.get(KeyStore).set("STORED_KEY", "third-0123456789")
        assert credentials.mask("third-0123456789") == "[secret]"


async def test_what_a_plugin_marks_as_secret_is_so_until_it_unloads(home, monkeypatch):
    monkeypatch.setenv("LOGIN", KEY)

    def plugin(credentials: Credentials):
        credentials.declare("LOGIN")
        credentials.protect("from-its-config")

    async with open_credentials(home) as (kernel, credentials):
        before = credentials.known()
        loaded = await kernel.load(plugin)
        assert credentials.known() - before == {KEY, "from-its-config"}
        assert "LOGIN" not in credentials.environment()
        await loaded.unload()
        assert credentials.known() == before
