"""What comes before the store deletes a session's log."""

from collections.abc import Sequence

import trio

from snaffle.services.search import searched_texts
from snaffle.services.store import SessionStore, StoreError
from snaffle.support.chat_history import ChatHistory
from snaffle.support.threads import in_thread


async def prepare(store: SessionStore, ids: Sequence[str], history: ChatHistory | None) -> None:
    """Check that all the sessions can be deleted, and then take what they said out of chat's history."""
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
