"""Bearer keys, and the middleware through which every HTTP request enters."""

import hashlib
import hmac
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .calls import recording
from .errors import UnauthorizedError, error_response

if TYPE_CHECKING:
    from .handlers import Handlers

_HEALTH_PATHS = ("/livez", "/healthz", "/readyz")


class Keys:
    def __init__(self, keys: Sequence[str]) -> None:
        self._digests = list(map(_digest, keys))

    def client_of(self, authorization: str | None) -> str:
        """A name for the key's holder, which does not give the key away."""
        if not self._digests:
            return "anyone"
        scheme, _, key = (authorization or "").partition(" ")
        offered = _digest(key.strip())
        # Digests have one length, and every one is compared, so the time tells nothing.
        matches = [hmac.compare_digest(offered, each) for each in self._digests]
        if scheme.lower() != "bearer" or not any(matches):
            raise UnauthorizedError("the key is missing or wrong; send 'Authorization: Bearer KEY'")
        return offered[:8].hex()


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()


class Entrance:
    def __init__(self, app: ASGIApp, handlers: Callable[[], "Handlers"]) -> None:
        self._app, self._handlers = app, handlers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (
            scope["path"] in _HEALTH_PATHS and scope["method"] != "POST"
        ):
            return await self._app(scope, receive, send)
        headers, handlers = Headers(scope=scope), self._handlers()
        is_logged = handlers.settings.access_log and scope["path"] != "/metrics"
        with recording("http", headers.get("x-request-id"), is_logged) as call:

            async def send_with_id(message: Message) -> None:
                if message["type"] == "http.response.start":
                    own = (b"x-request-id", call.request_id.encode())
                    message["headers"] = [*message.get("headers", ()), own]
                await send(message)

            try:
                await handlers.admit(
                    headers.get("authorization"), counted=scope["method"] == "POST"
                )
            except Exception as error:
                return await error_response(error)(scope, receive, send_with_id)
            return await self._app(scope, receive, send_with_id)
