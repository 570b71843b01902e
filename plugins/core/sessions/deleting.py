"""What comes before the store deletes a session's log."""

from collections.abc import Sequence
from pathlib import Path

import trio

from snaffle.kernel import SnaffleError
from snaffle.services.search import searched_texts
from snaffle.services.store import SessionStore, StoreError
from snaffle.support import snapshot_store
from snaffle.support.chat_history import ChatHistory
from snaffle.support.threads import in_thread


async def prepare(store: SessionStore, ids: Sequence[str], home: Path | None) -> None:
    """Check that all the sessions can be deleted, and then clear them from chat's history and from undo."""
    history = ChatHistory(home) if home else None
    said: set[str] = set()
    has_history = history is not None and history.file.exists()
    for id in ids:
        writer, lines = await store.open(id)
        with trio.CancelScope(shield=True):
            await writer.aclose()
        if has_history:
            await in_thread(said.update, (text for _, text in searched_texts(lines)))
    if history and has_history:
        try:
            await in_thread(history.forget, set(ids), said)
        except OSError as error:
            raise StoreError(f"Cannot clear {history.file}: {error.strerror}. Nothing was deleted.") from None
    if home:
        try:
            await snapshot_store.forget(home, ids)
        except (SnaffleError, OSError) as error:
            raise StoreError(f"Cannot clear {home / 'undo'}: {error}. No session was deleted.") from None
