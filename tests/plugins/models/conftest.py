import os

import pytest

from tests.model_server import ModelServer


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.upper().endswith("_PROXY")]:
        monkeypatch.delenv(name)


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server
