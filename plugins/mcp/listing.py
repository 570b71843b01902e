"""Finds out what a server offers, however faulty its paging is."""

from collections.abc import Awaitable, Callable
from typing import Any

import attrs
import pydantic
import trio
from mcp import Client, MCPError, types
from mcp.client.oauth import OAuthError
from mcp.shared.exceptions import ConnectionClosedError

from snaffle.plugins.mcp.failures import explain
from snaffle.plugins.mcp.pipes import Broken

MAX_ITEMS = 10_000
MAX_IDLE_PAGES = 20
"""Pages in a row that bring nothing new."""


@attrs.frozen
class Catalog:
    """What a server offers at one moment."""

    tools: list[types.Tool]
    prompts: list[types.Prompt]
    has_resources: bool
    instructions: str | None


@attrs.frozen
class Lister:
    """Reads one connection's lists. Only the first page of tools is vital: any other may fail or hang."""

    client: Client
    patience: float
    """Seconds for a page that is not vital."""
    warn: Callable[[str], None]

    async def catalog(self) -> Catalog:
        """Return all that the server says it has."""
        client, has = self.client, self.client.server_capabilities
        tools = await self._all(client.list_tools, "tools") if has.tools else []
        prompts = await self._all(client.list_prompts, "prompts") if has.prompts else []
        resources = has.resources is not None and (
            await self._any(client.list_resources, "resources")
            or await self._any(client.list_resource_templates, "resource_templates")
        )
        return Catalog(tools, prompts, resources, client.instructions)

    async def _all(self, fetch: Callable[..., Awaitable[Any]], field: str) -> list[Any]:
        items: dict[str, Any] = {}
        cursors: set[str] = set()
        page = await fetch() if field == "tools" else await self._page(fetch, field, None)
        idle = 0
        while page:
            known = len(items)
            for item in getattr(page, field):
                items.setdefault(item.name, item)
            if len(items) > MAX_ITEMS:
                raise Broken(f"It lists more than {MAX_ITEMS:,} {field}.")
            if not (cursor := page.next_cursor):
                break
            idle = 0 if len(items) > known else idle + 1
            if cursor in cursors or idle > MAX_IDLE_PAGES:
                self.warn(f"never ends its list of {field}. The {len(items)} that it gave are used.")
                break
            cursors.add(cursor)
            page = await self._page(fetch, field, cursor)
        return list(items.values())

    async def _any(self, fetch: Callable[..., Awaitable[Any]], field: str) -> bool:
        page = await self._page(fetch, field, None)
        return bool(page and (getattr(page, field) or page.next_cursor))

    async def _page(self, fetch: Callable[..., Awaitable[Any]], field: str, cursor: str | None) -> Any:
        why = "It did not answer in time."
        try:
            with trio.move_on_after(self.patience):
                return await fetch(cursor=cursor)
        except ConnectionClosedError:
            raise
        except (MCPError, OAuthError, pydantic.ValidationError) as error:
            if isinstance(error, MCPError) and error.code == types.METHOD_NOT_FOUND and not cursor:
                return None
            why = explain(error)
        self.warn(f"did not list all of its {field.replace('_', ' ')}. {why}")
        return None
