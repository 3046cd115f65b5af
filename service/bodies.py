"""Request bodies: their size limit, their JSON, and their outer shape."""

import asyncio
import json
from typing import Any

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..tasks.errors import LimitError, quote_all
from ..tasks.validation import Parameters, kind_of
from .calls import current_call
from .errors import CLIENT_LEFT, DeadlineError, MalformedRequestError, error_response
from .schemas import TYPED_REQUESTS

_INFERENCE_SHAPE = 'send {"inputs": ..., "parameters": {...}}'
# For feature extraction, InferenceClient puts these at the top level.
_BESIDE_INPUTS = ("normalize", "truncate", "truncation_direction")


class CheckBodies:
    """Reads each body before its route does.

    BentoML has no size limit, and it answers a bad body on a typed route by logging a traceback
    that quotes the user's text, so such a body must not reach it.
    """

    def __init__(self, app: ASGIApp, max_bytes: int, timeout_s: float) -> None:
        self._app = app
        self._max_bytes, self._timeout_s = max_bytes, timeout_s

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # An upload has its own limit, and is not held in memory.
        if scope["type"] != "http" or scope["method"] != "POST" or scope["path"] == "/fine-tunes":
            return await self._app(scope, receive, send)
        try:
            async with asyncio.timeout(self._timeout_s):
                body = await self._read(scope, receive)
            if body is None:
                current_call().outcome = "cancelled"
                return await Response(status_code=CLIENT_LEFT)(scope, receive, send)
            if schema := TYPED_REQUESTS.get(scope["path"]):
                body = _checked_typed_body(body, schema)
                MutableHeaders(scope=scope)["content-type"] = "application/json"
        except TimeoutError:
            late = DeadlineError(f"the body did not arrive within {self._timeout_s:g} s; resend it")
            return await error_response(late)(scope, receive, send)
        except Exception as error:
            return await error_response(error)(scope, receive, send)

        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, replay, send)

    async def _read(self, scope: Scope, receive: Receive) -> bytes | None:
        """None if the client left before it had sent everything."""
        declared = int(Headers(scope=scope).get("content-length", 0))  # a chunked body has none
        body = bytearray()
        more = True
        while max(declared, len(body)) <= self._max_bytes:
            if not more:
                return bytes(body)
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            more = message.get("more_body", False)
        raise LimitError(
            f"the body is over the limit of {self._max_bytes:,} bytes; "
            "split it into smaller requests"
        )


def parse_inference_body(body: bytes) -> tuple[Any, dict[str, Any], bool]:
    """The inputs, the parameters, and whether to stream."""
    content = parse_object(body, _INFERENCE_SHAPE)
    if not isinstance(is_stream := content.pop("stream", False), bool | None):
        raise MalformedRequestError(f"'stream' is {kind_of(is_stream)}; write true or false")
    beside = {name: content.pop(name) for name in _BESIDE_INPUTS if name in content}
    if unknown := [name for name in content if name not in ("inputs", "parameters")]:
        raise MalformedRequestError(f"unknown field {quote_all(unknown, 3)}; {_INFERENCE_SHAPE}")
    if "inputs" not in content:
        raise MalformedRequestError(f"'inputs' is missing; {_INFERENCE_SHAPE}")
    parameters = content.get("parameters")
    if not isinstance(parameters, dict | None):
        raise MalformedRequestError(f"'parameters' is {kind_of(parameters)}; {_INFERENCE_SHAPE}")
    return content["inputs"], beside | (parameters or {}), bool(is_stream)


def _checked_typed_body(body: bytes, schema: type[Parameters]) -> bytes:
    content = parse_object(body, f"send an object with {', '.join(schema.model_fields)}")
    return schema.parse(content).model_dump_json().encode()


def parse_object(body: bytes, remedy: str) -> dict[str, Any]:
    try:
        content = json.loads(body)
    except RecursionError:
        raise MalformedRequestError(f"the JSON is nested too deeply; {remedy}") from None
    except ValueError as error:
        raise MalformedRequestError(f"the body is not UTF-8 JSON ({error}); {remedy}") from None
    if not isinstance(content, dict):
        raise MalformedRequestError(f"the body is {kind_of(content)}; {remedy}")
    return content
