"""Puts what went wrong with a server into a sentence."""

from collections.abc import Iterator, Sequence

import httpx2
import pydantic
from mcp import MCPError
from mcp.client.oauth import OAuthError, PreRegistrationRequiredError
from mcp.shared.exceptions import ConnectionClosedError

from snaffle.plugins.mcp.http import explain_status
from snaffle.plugins.mcp.pipes import Broken


def explain(error: BaseException, refused: Sequence[httpx2.Response] = ()) -> str:
    """Return why a request or a connection failed. `refused` has the HTTP errors on the way."""
    cause = _cause(error)
    if isinstance(cause, ConnectionClosedError):
        cause = cause.__cause__ or cause
    match cause:
        case Broken():
            why = str(cause)
        case PreRegistrationRequiredError():
            why = (
                f"Register an application with {cause.issuer}, and give its entry"
                ' "oauth": {"clientId": ..., "redirectUri": ...}.'
            )
        case OAuthError():
            why = f"{str(cause).removesuffix('.')}."
        case httpx2.HTTPStatusError():
            why = explain_status(cause.response)
        case httpx2.RequestError():
            why = f"The request to it failed: {str(cause).removesuffix('.') or type(cause).__name__}."
        case MCPError():
            why = f"{explain_status(refused[-1]) if refused else ''} Error {cause.code}: {cause.message}"
        case pydantic.ValidationError():
            first = cause.errors()[0]
            why = f"Its answer breaks the protocol, at {'.'.join(map(str, first['loc']))}: {first['msg']}."
        case _:
            why = f"{type(cause).__name__}: {cause}"
    return "\n".join([why.strip(), *_notes(error)])


def _cause(error: BaseException) -> BaseException:
    """Of what the SDK's tasks raise together, the transport's own account is the best."""
    if not isinstance(error, BaseExceptionGroup):
        return error
    return max(map(_cause, error.exceptions), key=lambda each: isinstance(each, Broken))


def _notes(error: BaseException) -> Iterator[str]:
    yield from getattr(error, "__notes__", ())
    for inner in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
        yield from _notes(inner)
