"""Generated text as server-sent events, in the shape of Hugging Face's text-generation stream."""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing
from typing import Any

from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from ..tasks.generation import Generation
from .errors import error_response

#: Token ids as they are chosen, and then the whole result.
Tokens = AsyncGenerator[int | dict[str, Any], None]


class EventStream(StreamingResponse):
    """`first` has been awaited already, so a refused request gets its own status."""

    def __init__(
        self,
        task: Generation,
        first: int | dict[str, Any],
        rest: Tokens,
        headers: Mapping[str, str],
    ) -> None:
        self._rest = rest
        headers = {**headers, "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(_events(task, first, rest), 200, headers, "text/event-stream")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._rest):  # at once, if the client leaves
            await super().__call__(scope, receive, send)


async def _events(task: Generation, item: int | dict[str, Any], rest: Tokens) -> AsyncIterator[str]:
    ids: list[int] = []
    sent = ""
    try:
        while isinstance(item, int):
            ids.append(item)
            # A character that spans several tokens waits for its last byte.
            text = task.text_of(ids).rstrip("\ufffd").rstrip()
            yield _event({"token": {"id": item, "text": text[len(sent) :]}, "generated_text": None})
            sent = max(sent, text, key=len)
            item = await anext(rest)
        last = {"id": task.settings.special.end, "text": item["generated_text"][len(sent) :]}
        yield _event({"token": last, **item})
    except Exception as error:  # the status has been sent
        yield _event(json.loads(bytes(error_response(error).body)))


def _event(content: Any) -> str:
    return f"data: {json.dumps(content, separators=(',', ':'))}\n\n"
