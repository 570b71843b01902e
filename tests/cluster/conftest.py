import os

import pytest

from tests.cluster.servers import open_postgres, open_temporal


@pytest.fixture(autouse=True)
def no_servers_of_the_user(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("PG", "TEMPORAL_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(tmp_path / "temporal.toml"))


@pytest.fixture(scope="session")
def postgres():
    with open_postgres() as server:
        yield server


@pytest.fixture
def url(postgres):
    return postgres.new_database()


@pytest.fixture(scope="session")
def temporal():
    with open_temporal() as address:
        yield address
