"""Signs in with OAuth. The SDK runs the flow, and sends a token only to the URL that it is for."""

import shlex
from collections.abc import Awaitable, Callable
from pathlib import Path

import pydantic
from mcp.client.auth.extensions.client_credentials import SignedJWTParameters
from mcp.client.oauth import (
    AssertionProvider,
    AuthorizationHandler,
    AuthorizationRequiredError,
    Challenge,
    FileOAuthStore,
    Grant,
    OAuthApp,
    OAuthError,
    RegisteredClient,
    ServerSettings,
    StoredTokens,
    StoreKey,
    UserAuth,
    authorize_in_browser,
    client_credentials,
    jwt_bearer,
)

from snaffle.plugins.mcp.entry import OAuth, Server
from snaffle.services.credentials import Credentials, origin_of
from snaffle.support.threads import in_thread

FOLDER = "mcp-oauth"
"""Under the home folder."""
_CLIENT_NAME, _USER = "Snaffle", "local"


class TokenStore:
    """The SDK's owner-only file of tokens. Each token that passes through here is masked from then on."""

    def __init__(self, home: Path, credentials: Credentials) -> None:
        self._folder, self._credentials = home / FOLDER, credentials
        self._file = FileOAuthStore(self._folder, encryption_key=None)
        self._masked: set[str] = set()

    async def get(self, key: StoreKey, /) -> str | None:
        """Return a stored value. Until the first sign-in there is no file to look in."""
        value = await self._file.get(key) if self._folder.exists() else None
        self._mask(key, value)
        return value

    async def compare_and_set(
        self, key: StoreKey, expected: str | None, value: str | None, ttl: int | None, /
    ) -> bool:
        """Store a value, unless another process has changed it meanwhile."""
        self._mask(key, value)
        self._folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        return await self._file.compare_and_set(key, expected, value, ttl)

    def _mask(self, key: StoreKey, value: str | None) -> None:
        if key.kind != "tokens" or not value:
            return
        try:
            tokens = StoredTokens.model_validate_json(value).tokens
        except pydantic.ValidationError:  # The SDK passes over it too, and has the user sign in again.
            return
        if tokens:
            secret = tokens.client and tokens.client.client_secret
            for each in (tokens.access_token, tokens.refresh_token, tokens.extra.get("id_token"), secret):
                if isinstance(each, str) and each not in self._masked:
                    self._masked.add(each)
                    self._credentials.protect(each)


def stored_auth(server: Server, store: TokenStore) -> UserAuth:
    """Return the way to this server's stored tokens, which starts no sign-in."""
    return OAuthApp(_CLIENT_NAME, store=store).auth(server.url, user_id=_USER)


def auth_for(server: Server, store: TokenStore, sign_in: AuthorizationHandler) -> UserAuth:
    """Return what adds the token to this server's requests. `sign_in` is called when the user has to act."""
    oauth, stored = server.oauth, stored_auth(server, store)
    issuer, grant = oauth.issuer, _grant(oauth)

    async def settings(_: object) -> ServerSettings:
        nonlocal issuer
        client = None
        if oauth.clientId:
            # A registered client stays with the issuer of its first sign-in, whatever the server says later.
            if not issuer and (tokens := await stored.get_tokens()):
                issuer = tokens.authorization_server.issuer
            if issuer:
                client = RegisteredClient(
                    issuer=issuer,
                    client_id=oauth.clientId,
                    client_secret=oauth.clientSecret,
                    assertion_provider=_signer(oauth),
                )
        return ServerSettings(
            client=client,
            issuer=issuer,
            grant=grant,
            scopes=(oauth.scopes or ()) if grant else oauth.scopes,
            resource=oauth.resource,
            redirect_uri=oauth.redirectUri,
            allow_fixed_redirect_uri=bool(oauth.redirectUri or oauth.clientMetadataUrl),
        )

    async def handle(auth: UserAuth, challenge: Challenge | None) -> None:
        nonlocal issuer
        if not issuer and (oauth.clientId or oauth.tokenUrl):
            found = (await stored.discover()).authorization_server
            if oauth.tokenUrl and origin_of(oauth.tokenUrl) != origin_of(found.token_endpoint):
                raise OAuthError('It names another authorization server than its "tokenUrl" does')
            issuer = found.issuer
        await sign_in(auth, challenge)

    app = OAuthApp(
        _CLIENT_NAME,
        store=store,
        authorization_handler=handle,
        client_metadata_url=oauth.clientMetadataUrl,
        server_settings=settings,
    )
    return app.auth(server.url, user_id=_USER)


def _grant(oauth: OAuth) -> Grant | None:
    if file := oauth.assertionFile:

        async def read(_: object) -> str:
            return (await in_thread(file.read_text)).strip()

        return jwt_bearer(read)
    return client_credentials if oauth.grant == "client_credentials" else None


def _signer(oauth: OAuth) -> AssertionProvider | None:
    if not (oauth.privateKey and oauth.clientId):
        return None
    return SignedJWTParameters(
        issuer=oauth.clientId,
        subject=oauth.clientId,
        signing_key=oauth.privateKey,
        signing_algorithm=oauth.signingAlgorithm,
    ).create_assertion_provider()


def with_consent(name: str, agrees: Callable[[str], Awaitable[bool | None]]) -> AuthorizationHandler:
    """Return a way to sign in that opens the browser only if the user agrees, and else says what to run."""

    async def sign_in(auth: UserAuth, challenge: Challenge | None) -> None:
        more = challenge.scopes if challenge and challenge.insufficient_scope else ()
        needs = f"needs a sign-in{' that allows ' + ' '.join(more) if more else ''}"
        if not await agrees(f"{needs}. Open your browser for it?"):
            command = shlex.join(["snaffle", "mcp", "login", name, *(f"--scope={each}" for each in more)])
            raise AuthorizationRequiredError(
                f'It {needs}. Run `{command}`, or give it a token under "headers"'
            )
        await authorize_in_browser(auth, challenge)

    return sign_in
