import os

import pytest

from tests.model_server import ModelServer


@pytest.fixture
def server(monkeypatch):
    for name in [name for name in os.environ if name.upper().endswith("_PROXY")]:
        monkeypatch.delenv(name)
    with ModelServer() as server:
        yield server
