"""Read a coordinator's status over HTTP, with the standard library so that it starts quickly."""

import json
import os
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPException, HTTPResponse
from urllib.error import HTTPError
from urllib.parse import urlsplit

from localsgd_common.address import is_loopback
from localsgd_common.errors import AccessError, NetworkError, ProtocolError, SettingsError
from localsgd_common.status import Status

TIMEOUT_SECONDS = 10
RETRY_SECONDS = 1


def fetch_status(url: str) -> Status:
    with _get(url, "/status") as response:
        return Status.model_validate_json(response.read())


def fetch_holdup(url: str) -> str:
    """Return who holds the run up, in words."""
    with _get(url, "/timeline") as response:
        return str(json.load(response).get("summary", ""))


def follow_status(url: str) -> Iterator[Status]:
    """Yield each new status. A coordinator that goes away shows as waiting until it is back."""
    status = fetch_status(url)
    yield status
    while True:
        with suppress(NetworkError), _get(url, "/events") as stream:
            for line in stream:
                if line == b"event: status\n" and (data := stream.readline()).endswith(b"\n"):
                    status = Status.model_validate_json(data.removeprefix(b"data: "))
                    yield status
        unreachable = {"state": "waiting", "reason": f"waiting for {url} to answer again"}
        yield status.model_copy(update=unreachable)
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
        if error.code in (401, 403):
            detail = error.reason
            with suppress(ValueError, KeyError, TypeError):
                detail = json.load(error)["detail"]
            raise AccessError(f"{url} refused the request: {detail}") from None
        raise NetworkError(f"{url} answered {error.code} {error.reason}") from None
    except (OSError, HTTPException) as error:
        raise NetworkError(
            f"no coordinator answers at {url}: {getattr(error, 'reason', None) or repr(error)}; "
            "--dir reads a run from its folder"
        ) from None
    except ValueError:
        raise ProtocolError(f"what answers at {url} is not a localsgd coordinator") from None
