"""Errors as HTTP replies."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

from ..runtime.errors import ModelError, OverloadedError, UnknownModelError
from ..tasks.errors import InputError, LimitError, MaskwellError

logger = logging.getLogger("maskwell")


class MalformedRequestError(InputError):
    """A body that is not the JSON that the route takes."""


class DeadlineError(MaskwellError):
    """No result within the server's time limit."""


_STATUSES: dict[type[Exception], tuple[int, str]] = {  # subclasses come before their bases
    MalformedRequestError: (400, "malformed_request"),
    LimitError: (413, "too_large"),
    InputError: (422, "invalid_input"),
    UnknownModelError: (404, "not_found"),
    OverloadedError: (429, "overloaded"),
    ModelError: (503, "model_unavailable"),
    DeadlineError: (504, "deadline_exceeded"),
}


def json_response(
    content: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    # ASCII only, so that no text, however broken, can fail to encode.
    body = json.dumps(content, separators=(",", ":"), allow_nan=False)
    return Response(body, status, headers, media_type="application/json")


def failure(
    status: int, error_type: str, message: str, headers: Mapping[str, str] | None = None
) -> Response:
    return json_response({"error": message, "error_type": error_type}, status, headers)


def error_response(error: Exception) -> Response:
    for kind, (status, error_type) in _STATUSES.items():
        if isinstance(error, kind):
            headers = {"Retry-After": "1"} if status == 429 else None
            return failure(status, error_type, str(error), headers)
    logger.error("A request failed", exc_info=error)
    return failure(500, "internal_error", "the server failed; its log has the cause")
