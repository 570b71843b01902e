"""What `snaffle mcp login` does: signs in to one server in the browser."""

from collections.abc import Sequence

from mcp import Client
from mcp.client.oauth import Challenge, UserAuth, authorize_in_browser

from snaffle.kernel import SnaffleError
from snaffle.plugins.mcp.entry import Server
from snaffle.plugins.mcp.failures import explain
from snaffle.plugins.mcp.http import open_http
from snaffle.plugins.mcp.oauth import TokenStore, auth_for


async def login(server: Server, store: TokenStore, scopes: Sequence[str] = ()) -> None:
    """Sign in, with `scopes` on top of those that the server asks for, and store the tokens."""
    signed_in = False

    async def sign_in(auth: UserAuth, challenge: Challenge | None) -> None:
        nonlocal signed_in
        signed_in = True
        if scopes:
            said = challenge or Challenge(server_url=server.url)
            more = {"error": "insufficient_scope", "scope": " ".join([*said.scopes, *scopes])}
            challenge = Challenge(server_url=server.url, params=said.params | more)
        await authorize_in_browser(auth, challenge)

    auth = auth_for(server, store, sign_in)
    try:
        # A refused request says best where to sign in. Some servers refuse nothing until a tool is called.
        async with Client(
            open_http(server, auth), mode="legacy" if server.kind == "sse" else "auto"
        ) as client:
            if client.server_capabilities.tools:
                await client.list_tools()
        if not signed_in and server.oauth.grant == "authorization_code":
            await auth.authorize()
    except Exception as error:
        raise SnaffleError(f"The sign-in failed. {explain(error)}") from None
