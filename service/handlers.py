"""A prediction request from start to finish, whichever route or protocol it came by."""

import asyncio
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from prometheus_client import Histogram

from ..runtime import Predictor, load
from ..runtime.errors import OverloadedError, UnknownModelError
from ..runtime.pipeline import Request
from ..runtime.repository import Repository
from ..runtime.settings import RuntimeSettings
from ..tasks.errors import InputError, LimitError, quote
from ..tasks.generation import GenerationParameters
from ..tasks.validation import Parameters
from .access import Keys
from .calls import current_call
from .errors import DeadlineError
from .metrics import ModelMetrics
from .settings import ServerSettings
from .shared_state import SharedState, content_digest, result_keys, storable
from .streaming import Tokens

T = TypeVar("T")

#: The tasks behind each typed route or gRPC call.
ROUTE_TASKS = {
    "classify": ("classification", "multi-label", "regression"),
    "qa": ("qa",),
    "ner": ("ner",),
    "generate": ("generation",),
    "choose": ("multiple-choice",),
    "fill-mask": ("fill-mask",),
    "features": ("features",),
}
# Up to here, tokenising takes about a millisecond, and a thread would cost more than it saves.
_INLINE_CHARS = 4096
_CHARS_PER_TEXT = 128  # the fixed cost of a text, in the same unit
_MAX_WAITING_CHARS = 32 * 1024 * 1024
_MODEL_NICENESS = 10


class Handlers:
    def __init__(self, models: Mapping[str, Predictor], settings: ServerSettings) -> None:
        self.models = models
        self.settings = settings
        self.in_flight = 0
        self._keys = Keys(settings.api_keys)
        self._metrics = {name: ModelMetrics(model) for name, model in models.items()}
        for name, model in models.items():
            model.pipeline.watch(self._metrics[name])
        self._shared: SharedState | None = None
        self._digests: dict[str, str] = {}  # of the models whose results are cached
        if settings.redis:
            self._shared = SharedState(settings.redis, settings.cache_ttl_s, settings.rate_limit)
        if settings.redis and settings.cache_ttl_s:
            find = Repository(settings.repository).find
            self._digests = {x: content_digest(find(x, models[x].version)) for x in models}
        # Large requests take turns on a thread, which bounds the tokenizer's memory. Decoding has
        # its own, so that finished work never waits behind new work.
        self._tokenising = ThreadPoolExecutor(1, "maskwell-tokenise")
        self._decoding = ThreadPoolExecutor(1, "maskwell-decode")
        self._waiting_chars = 0

    @classmethod
    def load(cls, settings: ServerSettings) -> "Handlers":
        names = Repository(settings.repository).names()
        if settings.triton:
            from ..runtime.triton_pipelines import load_on_triton  # its client is slow to import

            open_model = partial(load_on_triton, url=settings.triton)
        else:
            threads = RuntimeSettings.read().thread_count // settings.workers
            open_model = partial(load, threads=max(threads, 1))
        # A model's threads inherit the priority of the thread that starts them.
        with ThreadPoolExecutor(1, initializer=None if settings.triton else _give_way) as loader:
            models = loader.map(lambda name: open_model(name, settings.repository), names)
            return cls(dict(zip(names, models, strict=True)), settings)

    @property
    def is_ready(self) -> bool:
        return not any(model.pipeline.problem for model in self.models.values())

    async def admit(self, authorization: str | None, *, counted: bool) -> None:
        client = self._keys.client_of(authorization)
        if counted and self._shared:
            await self._shared.count_request(client)

    def find(self, name: str) -> Predictor:
        if name not in self.models:
            raise UnknownModelError(
                f"there is no model {quote(name)}; this server has "
                f"{', '.join(self.models) or 'none'}"
            )
        call, model = current_call(), self.models[name]
        call.model, call.version = name, str(model.version)
        return model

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

    def check_count(self, inputs: int) -> None:
        if inputs > self.settings.max_request_inputs:
            raise LimitError(
                f"the request has {inputs:,} inputs and the limit is "
                f"{self.settings.max_request_inputs:,}; split it into smaller requests"
            )

    async def predict(
        self,
        model: Predictor,
        inputs: Sequence[Any],
        parameters: Mapping[str, Any],
        listener: Callable[[int], None] | None = None,
    ) -> list[Any]:
        """One result per input. Cancelling the call takes its work out of the queue."""
        current_call().inputs = len(inputs)
        self.check_count(len(inputs))
        self.in_flight += 1
        try:
            async with asyncio.timeout(self.settings.timeout_s):
                results = await self._predict(model, inputs, parameters, listener)
        except TimeoutError:
            raise DeadlineError(
                f"there was no result within {self.settings.timeout_s:g} s; send less at once, or "
                "retry when the server is less busy"
            ) from None
        finally:
            self.in_flight -= 1
        self._metrics[model.name].answered(results)
        return results

    async def _predict(
        self,
        model: Predictor,
        inputs: Sequence[Any],
        parameters: Mapping[str, Any],
        listener: Callable[[int], None] | None,
    ) -> list[Any]:
        pipeline, metrics = model.pipeline, self._metrics[model.name]
        chars = sum(map(_weigh, [*inputs, dict(parameters)]))
        if self._waiting_chars > _MAX_WAITING_CHARS and chars > _INLINE_CHARS:
            raise OverloadedError("too many large requests are waiting; retry shortly")

        async def on(thread: ThreadPoolExecutor, work: Callable[[], T], timer: Histogram) -> T:
            def timed() -> T:
                with timer.time():
                    return work()

            if chars <= _INLINE_CHARS:
                return timed()
            return await asyncio.get_running_loop().run_in_executor(thread, timed)

        self._waiting_chars += chars
        try:
            prepare = partial(
                pipeline.prepare, inputs, parameters, self.settings.max_request_tokens
            )
            request = await on(self._tokenising, prepare, metrics.tokenising)
        finally:
            self._waiting_chars -= chars

        # The cache comes after the checks, so that it never changes which requests are refused.
        keys = [] if listener else self._cache_keys(model, inputs, request.parameters)
        results = await self._shared.cached(keys) if self._shared and keys else {}
        metrics.hits.inc(len(results))
        metrics.misses.inc(len(keys) - len(results))
        if missing := [index for index in range(len(inputs)) if index not in results]:
            request = Request([request.inputs[at] for at in missing], request.parameters, listener)
            logits = await asyncio.wrap_future(pipeline.submit(request, wait=False))

            def finish() -> dict[str, str]:
                results.update(zip(missing, pipeline.decode(request, logits), strict=True))
                return storable({keys[at]: results[at] for at in missing if keys})

            entries = await on(self._decoding, finish, metrics.decoding)
            if self._shared:
                self._shared.keep(entries)
        return [results[index] for index in range(len(inputs))]

    def _cache_keys(
        self, model: Predictor, inputs: Sequence[Any], parameters: Parameters
    ) -> list[str]:
        if model.name not in self._digests or not model.pipeline.task.is_repeatable(parameters):
            return []
        return result_keys(self._digests[model.name], parameters.model_dump_json(), inputs)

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

    async def close(self) -> None:
        if self._shared:
            await self._shared.close()
        for thread in (self._tokenising, self._decoding):
            thread.shutdown(cancel_futures=True)
        for model in self.models.values():
            model.close()


def _give_way() -> None:
    """So that the event loop still refuses requests and answers probes when every core is busy."""
    if sys.platform == "linux":  # elsewhere, it would apply to the whole process
        with suppress(OSError):
            os.nice(_MODEL_NICENESS)


def describe(model: Predictor) -> dict[str, Any]:
    settings = model.manifest.settings
    return {
        "name": model.name,
        "version": model.version,
        "task": model.task,
        "precision": model.manifest.precision,
        "runner": model.pipeline.runner.name,
        **({"problem": problem} if (problem := model.pipeline.problem) else {}),
        **settings.model_dump(
            include={"max_length", "labels", "null_threshold", "mask_token", "width", "directions"}
        ),
    }


def _weigh(item: Any) -> int:
    """Roughly what an input, not yet checked, will cost to tokenise."""
    texts = list(item.values()) if isinstance(item, dict) else [item]
    texts += [choice for each in texts if isinstance(each, list) for choice in each]
    return sum(_CHARS_PER_TEXT + len(text) for text in texts if isinstance(text, str))
