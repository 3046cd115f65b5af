"""A prediction request from start to finish, whichever route or protocol it came by."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

from ..runtime import Predictor, load
from ..runtime.errors import OverloadedError, UnknownModelError
from ..runtime.repository import Repository
from ..tasks.errors import InputError, LimitError, quote
from ..tasks.generation import GenerationParameters
from .errors import DeadlineError
from .settings import ServerSettings
from .streaming import Tokens

T = TypeVar("T")

#: The tasks behind each typed route.
ROUTE_TASKS = {
    "classify": ("classification", "multi-label", "regression"),
    "qa": ("qa",),
    "ner": ("ner",),
    "generate": ("generation",),
}
# Up to here, tokenising takes about a millisecond, and a thread would cost more than it saves.
_INLINE_CHARS = 4096
_CHARS_PER_TEXT = 128  # the fixed cost of a text, in the same unit
_MAX_WAITING_CHARS = 32 * 1024 * 1024


class Handlers:
    def __init__(self, models: Mapping[str, Predictor], settings: ServerSettings) -> None:
        self.models = models
        self._settings = settings
        # Large requests take turns on a thread, which bounds the tokenizer's memory. Decoding has
        # its own, so that finished work never waits behind new work.
        self._tokenising = ThreadPoolExecutor(1, "maskwell-tokenise")
        self._decoding = ThreadPoolExecutor(1, "maskwell-decode")
        self._waiting_chars = 0

    @classmethod
    def load(cls, settings: ServerSettings) -> "Handlers":
        names = Repository(settings.repository).names()
        return cls({name: load(name, settings.repository) for name in names}, settings)

    def find(self, name: str) -> Predictor:
        if name not in self.models:
            raise UnknownModelError(
                f"there is no model {quote(name)}; this server has "
                f"{', '.join(self.models) or 'none'}"
            )
        return self.models[name]

    def find_for_route(self, route: str, name: str | None) -> Predictor:
        fitting = [each.name for each in self.models.values() if each.task in ROUTE_TASKS[route]]
        if name is None and not fitting:
            raise UnknownModelError(f"this server has no model for /{route}; export one")
        if name is None and len(fitting) > 1:
            raise InputError(f"several models serve /{route}; set model to one of {fitting}")
        model = self.find(fitting[0] if name is None else name)
        if model.name not in fitting:
            raise InputError(f"{name} is a {model.task} model; /{route} takes one of {fitting}")
        return model

    async def predict(
        self,
        model: Predictor,
        inputs: Sequence[Any],
        parameters: Mapping[str, Any],
        listener: Callable[[int], None] | None = None,
    ) -> list[Any]:
        """One result per input. Cancelling the call takes its work out of the queue."""
        settings, pipeline = self._settings, model.pipeline
        if len(inputs) > settings.max_request_inputs:
            raise LimitError(
                f"the request has {len(inputs):,} inputs and the limit is "
                f"{settings.max_request_inputs:,}; split it into smaller requests"
            )
        chars = sum(map(_weigh, inputs))
        if self._waiting_chars > _MAX_WAITING_CHARS and chars > _INLINE_CHARS:
            raise OverloadedError("too many large requests are waiting; retry shortly")

        async def on(thread: ThreadPoolExecutor, work: Callable[..., T], *arguments: Any) -> T:
            if chars <= _INLINE_CHARS:
                return work(*arguments)
            return await asyncio.get_running_loop().run_in_executor(thread, work, *arguments)

        try:
            async with asyncio.timeout(settings.timeout_s):
                self._waiting_chars += chars
                try:
                    limit = settings.max_request_tokens
                    request = await on(
                        self._tokenising, pipeline.prepare, inputs, parameters, limit
                    )
                finally:
                    self._waiting_chars -= chars
                request = replace(request, listener=listener)
                logits = await asyncio.wrap_future(pipeline.submit(request, wait=False))
                return await on(self._decoding, pipeline.decode, request, logits)
        except TimeoutError:
            raise DeadlineError(
                f"there was no result within {settings.timeout_s:g} s; send less at once, or "
                "retry when the server is less busy"
            ) from None

    async def stream(self, model: Predictor, item: Any, parameters: Mapping[str, Any]) -> Tokens:
        """Closing it takes its work out of the batch."""
        if model.task != "generation" or isinstance(item, list):
            raise InputError("a stream is of one input to a generation model; leave out stream")
        chosen = GenerationParameters.parse(parameters).model_dump(exclude_none=True)
        if chosen.setdefault("num_beams", 1) > 1:
            raise InputError("beam search has no text until it ends; leave out num_beams or stream")
        loop = asyncio.get_running_loop()
        tokens: asyncio.Queue[int | None] = asyncio.Queue()

        def listener(token: int) -> None:
            loop.call_soon_threadsafe(tokens.put_nowait, token)

        work = asyncio.ensure_future(self.predict(model, [item], chosen, listener))
        work.add_done_callback(lambda _: tokens.put_nowait(None))
        try:
            while (token := await tokens.get()) is not None:
                yield token
            yield work.result()[0]
        finally:
            work.cancel()

    def close(self) -> None:
        for thread in (self._tokenising, self._decoding):
            thread.shutdown(cancel_futures=True)
        for model in self.models.values():
            model.close()


def describe(model: Predictor) -> dict[str, Any]:
    settings = model.manifest.settings
    return {
        "name": model.name,
        "version": model.version,
        "task": model.task,
        "precision": model.manifest.precision,
        "runner": model.pipeline.runner.name,
        **settings.model_dump(
            include={"max_length", "labels", "null_threshold", "mask_token", "width", "directions"}
        ),
    }


def _weigh(item: Any) -> int:
    """Roughly what an input, not yet checked, will cost to tokenise."""
    texts = list(item.values()) if isinstance(item, dict) else [item]
    texts += [choice for each in texts if isinstance(each, list) for choice in each]
    return sum(_CHARS_PER_TEXT + len(text) for text in texts if isinstance(text, str))
