"""Bearer keys, and the middleware through which every HTTP request enters."""

import hashlib
import hmac
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .calls import recording
from .errors import RoutesOffError, UnauthorizedError, error_response
from .page_routes import page_file
from .schemas import TYPED_REQUESTS

if TYPE_CHECKING:
    from .handlers import Handlers

_HEALTH_PATHS = ("/livez", "/healthz", "/readyz")
_PREDICTING_PATHS = ("/models/", *TYPED_REQUESTS)
_ROLLBACK_PATH = re.compile("/models/[^/]+/rollback")


class Keys:
    def __init__(self, api_keys: Sequence[str], admin_keys: Sequence[str]) -> None:
        self._api, self._admin = list(map(_digest, api_keys)), list(map(_digest, admin_keys))

    def client_of(self, authorization: str | None) -> str:
        """A name for the key's holder, which does not give the key away."""
        if digest := _match(authorization, self._api + self._admin):
            return digest[:8].hex()
        if self._api:
            raise UnauthorizedError("the key is missing or wrong; send 'Authorization: Bearer KEY'")
        return "anyone"

    def check_admin(self, authorization: str | None) -> None:
        if not self._admin:
            raise RoutesOffError(
                "the routes of versions and jobs are off; start the server with --admin-key, and "
                "for jobs with --fine-tuning"
            )
        if not _match(authorization, self._admin):
            raise UnauthorizedError("this needs the admin key; send 'Authorization: Bearer KEY'")


def _match(authorization: str | None, digests: Sequence[bytes]) -> bytes | None:
    if not authorization or not digests:
        return None
    scheme, _, key = authorization.partition(" ")
    offered = _digest(key.strip())
    # Digests have one length, and every one is compared, so the time tells nothing.
    matches = [hmac.compare_digest(offered, each) for each in digests]
    return offered if scheme.lower() == "bearer" and any(matches) else None


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()


def _is_prediction(scope: Scope) -> bool:
    """By prefix, so that no spelling of a path that a route accepts goes uncounted."""
    if scope["method"] != "POST" or _ROLLBACK_PATH.fullmatch(scope["path"]):
        return False
    return bool(scope["path"].startswith(_PREDICTING_PATHS))


class Entrance:
    def __init__(self, app: ASGIApp, handlers: Callable[[], "Handlers"]) -> None:
        self._app, self._handlers = app, handlers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (
            scope["path"] in _HEALTH_PATHS and scope["method"] != "POST"
        ):
            return await self._app(scope, receive, send)
        headers, handlers = Headers(scope=scope), self._handlers()
        if page := page_file(scope, headers):
            return await page(scope, receive, send)
        is_logged = handlers.settings.access_log and scope["path"] != "/metrics"
        with recording("http", headers.get("x-request-id"), is_logged) as call:

            async def send_with_id(message: Message) -> None:
                if message["type"] == "http.response.start":
                    own = (b"x-request-id", call.request_id.encode())
                    message["headers"] = [*message.get("headers", ()), own]
                await send(message)

            try:
                await handlers.admit(headers.get("authorization"), counted=_is_prediction(scope))
            except Exception as error:
                return await error_response(error)(scope, receive, send_with_id)
            return await self._app(scope, receive, send_with_id)
