import pytest

from snaffle.plugins.jsonl_store import JsonlStore
from snaffle.testing.stores import StoreContract


class TestContract(StoreContract):
    @pytest.fixture
    def store(self, tmp_path):
        return JsonlStore(tmp_path / "sessions")

    @pytest.fixture
    def replica(self, store):
        return JsonlStore(store.folder)
