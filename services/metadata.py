"""What a program stores with a session to find it by, such as `{"tenant": "acme"}`."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import msgspec

from snaffle.kernel import ConfigError
from snaffle.services.store import SessionInfo
from snaffle.support.nesting import too_deep

Metadata = Mapping[str, Any]
"""JSON values under string keys."""

MAX_METADATA = 16 * 1024
"""Bytes of JSON. It is in the log's first line, which every listing reads."""


@runtime_checkable
class MetadataIndex(Protocol):
    """A store that can find sessions by their metadata. Any other store's listing is filtered."""

    async def list_by_metadata(self, metadata: Metadata) -> Sequence[SessionInfo]:
        """List, newest first, the sessions that may have all of these entries. `Sessions` drops the rest."""


def checked(metadata: Metadata) -> dict[str, Any]:
    """Return a copy as the log will give it back, or raise `ConfigError`."""
    try:
        if not (isinstance(metadata, Mapping) and all(isinstance(key, str) for key in metadata)):
            raise TypeError("it is not a dict with strings for keys")
        copy: dict[str, Any] = msgspec.json.decode(json := msgspec.json.encode(dict(metadata)))
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"The metadata cannot be stored as JSON: {error}.") from None
    if len(json) > MAX_METADATA or too_deep(json, copy):
        raise ConfigError(
            f"The metadata is too deep or over {MAX_METADATA >> 10} KiB. Store an id in its place."
        )
    return copy


def entries(metadata: Metadata) -> set[bytes]:
    """Return each entry as JSON, in which equal entries are the same bytes, and 1 is not True."""
    return {msgspec.json.encode(entry, order="sorted") for entry in metadata.items()}
