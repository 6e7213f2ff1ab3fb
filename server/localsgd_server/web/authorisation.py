"""Who may read or change what over HTTP."""

import base64
import hmac
import re
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from localsgd_common.address import is_loopback, split_address
from localsgd_common.settings import Settings

_WEIGHTS = re.compile("(/runs/[^/]*)?/model")
_NEEDS_TOKEN = (
    "this needs the token in the run's or hub's access/token: "
    "send it as `Authorization: Bearer`, or set LOCALSGD_TOKEN for `localsgd status`"
)


def guard(app: ASGIApp, token: str, settings: Settings) -> ASGIApp:
    """Wrap `app`, so that a request that is not allowed never reaches it."""
    on_loopback = is_loopback(split_address(settings.http)[0])
    open_status = on_loopback or settings.public_status
    names = {name.lower() for name in settings.http_hosts}

    def refusal(scope: Scope) -> JSONResponse | None:
        headers = Headers(scope=scope)
        # Any web page can point a name of its own at 127.0.0.1, and then read what answers.
        if (on_loopback or names) and not _is_known(headers.get("host", ""), names):
            detail = "the Host header must be localhost, a loopback address or in `http_hosts`"
            return JSONResponse({"detail": detail}, 403)
        reading = scope.get("method") in ("GET", "HEAD")
        path = scope["path"]
        if reading and (path == "/healthz" or (open_status and not _WEIGHTS.match(path))):
            return None
        if has_token(headers, token, reading):
            return None
        scheme = "Basic" if reading else "Bearer"
        challenge = f'{scheme} realm="localsgd: the password is the token"'
        return JSONResponse({"detail": _NEEDS_TOKEN}, 401, {"WWW-Authenticate": challenge})

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        refused = None if scope["type"] == "lifespan" else refusal(scope)
        await (refused or app)(scope, receive, send)

    return guarded


def has_token(headers: Headers, token: str, reading: bool = True) -> bool:
    return hmac.compare_digest(_offered_token(headers, reading), token.encode())


def _is_known(host_header: str, names: set[str]) -> bool:
    try:
        host = urlsplit(f"//{host_header}").hostname or ""
    except ValueError:
        return False
    return is_loopback(host) or host in names


def _offered_token(headers: Headers, reading: bool) -> bytes:
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return credentials.strip().encode()
    # A browser adds a remembered password to any site's form, so a password only lets one read.
    if scheme.lower() == "basic" and reading:
        try:
            return base64.b64decode(credentials).partition(b":")[2]
        except ValueError:
            return b""
    return b""
