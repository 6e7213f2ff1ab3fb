"""Read a coordinator's status over HTTP, with the standard library so that it starts quickly."""

import json
import os
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPException, HTTPResponse
from urllib.error import HTTPError
from urllib.parse import quote, urlsplit

from pydantic import TypeAdapter

from localsgd_common.address import is_loopback
from localsgd_common.errors import AccessError, NetworkError, ProtocolError, SettingsError
from localsgd_common.hub import HubStatus
from localsgd_common.status import Status

TIMEOUT_SECONDS = 10
RETRY_SECONDS = 1
_ANY_STATUS: TypeAdapter[Status | HubStatus] = TypeAdapter(Status | HubStatus)


def fetch_status(url: str) -> Status | HubStatus:
    with _get(url, "/status") as response:
        return _ANY_STATUS.validate_json(response.read())


def run_url(hub_url: str, name: str) -> str:
    return f"{hub_url.removesuffix('/').removesuffix('/status')}/runs/{quote(name, safe='')}/"


def fetch_holdup(url: str) -> str:
    """Return who holds the run up, in words. A hub's run has no timeline until it begins."""
    with suppress(NetworkError), _get(url, "/timeline") as response:
        return str(json.load(response).get("summary", ""))
    return ""


def follow_status(url: str) -> Iterator[Status | HubStatus]:
    """Yield each new status. A coordinator that goes away shows as waiting until it is back."""
    status = fetch_status(url)
    yield status
    while True:
        with suppress(NetworkError), _get(url, "/events") as stream:
            for line in stream:
                if line == b"event: status\n" and (data := stream.readline()).endswith(b"\n"):
                    status = status.model_validate_json(data.removeprefix(b"data: "))
                    yield status
        reason = f"waiting for {url} to answer again"
        away = {"state": "waiting"} if isinstance(status, Status) else {}
        yield status.model_copy(update=away | {"reason": reason})
        time.sleep(RETRY_SECONDS)


@contextmanager
def _get(url: str, path: str) -> Iterator[HTTPResponse]:
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
    except ValueError as error:
        raise SettingsError(f"{url!r} is not a URL: {error}") from None
    if parts.username is not None:
        raise SettingsError("leave the password out of the URL, and set LOCALSGD_TOKEN")
    if parts.scheme not in ("http", "https") or not parts.hostname or url.startswith("."):
        raise SettingsError(f"{url!r} is not an HTTP URL; give a run folder as --dir")
    root = parts.path.removesuffix("/").removesuffix("/status")
    request = urllib.request.Request(f"{parts.scheme}://{parts.netloc}{root}{path}")
    if token := os.environ.get("LOCALSGD_TOKEN", "").strip():
        if not (token.isascii() and token.isprintable()):
            raise AccessError("LOCALSGD_TOKEN does not hold a token")
        request.add_unredirected_header("Authorization", f"Bearer {token}")
    # A proxy from the environment would look for the coordinator on its own machine.
    proxies = urllib.request.ProxyHandler({} if is_loopback(parts.hostname) else None)
    try:
        with urllib.request.build_opener(proxies).open(request, timeout=TIMEOUT_SECONDS) as reply:
            yield reply
    except HTTPError as error:
        detail = error.reason
        with suppress(ValueError, KeyError, TypeError, OSError, HTTPException):
            detail = json.load(error)["detail"]
        if error.code in (401, 403):
            raise AccessError(f"{url} refused the request: {detail}") from None
        raise NetworkError(f"{url} answered {error.code} {detail}") from None
    except (OSError, HTTPException) as error:
        raise NetworkError(
            f"no coordinator answers at {url}: {getattr(error, 'reason', None) or repr(error)}; "
            "--dir reads a run from its folder"
        ) from None
    except ValueError:
        raise ProtocolError(f"what answers at {url} is not a localsgd coordinator") from None
