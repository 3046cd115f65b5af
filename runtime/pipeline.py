"""Turns inputs into results, with a task in front of a batcher. The gate and service share it."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np

from ..common.errors import InputError, LimitError, MaskwellError, ModelError, NotFiniteError
from ..tasks.base import AnyTask, Encoded
from ..tasks.decoding import Greedy, Prompt
from ..tasks.first_stage import FirstStage
from ..tasks.text.tokens import Floats, Window
from ..tasks.validation import Parameters
from .batching.batcher import Batcher
from .batching.generator import Generator
from .batching.streams import Work
from .batching.watching import Pace, Watcher
from .runners.base import Runner
from .runners.seq2seq import Seq2SeqRunner
from .settings import RuntimeSettings

_TOKENS_AHEAD = 16_384  # `stream` reads this far ahead, which is enough to keep every core busy
_FIRST_CHUNK_TOKENS = 512  # small, as the cores wait for it; later chunks double in size
# A batch cannot be interrupted, so only the operating system's scheduler can let a small request
# in. This niceness leaves the bulk lane a sixth of a core that both lanes want.
_BULK_NICENESS = 7
_BULK_QUEUE_FACTOR = 16  # a corpus that is being embedded waits there
_INTERACTIVE_BATCH_S = 0.4


@dataclass(frozen=True)
class Request:
    """Inputs that have been checked and tokenised, so they can no longer be refused as invalid."""

    inputs: list[Encoded]
    parameters: Parameters
    listener: Callable[[int], None] | None = None  # called with each new token, on another thread
    references: list[Encoded] = field(default_factory=list)  # what each input is compared with
    keeps_tokens: bool = False  # give every token's output, even if the task pools them

    def flagged(self, encoded: Encoded) -> Encoded:
        """Mark an input as truncated if any reference text was truncated."""
        is_truncated = any(reference.truncated for reference in self.references)
        return replace(encoded, truncated=True) if is_truncated else encoded

    @property
    def windows(self) -> list[Window]:
        """Return the windows that the model must run."""
        left = self.references + [each for each in self.inputs if each.early_logits is None]
        windows = [each for encoded in left for each in encoded.windows]
        return [replace(each, pool=None) for each in windows] if self.keeps_tokens else windows


class Pipeline:
    def __init__(
        self,
        task: AnyTask,
        runner: Runner,
        settings: RuntimeSettings,
        first_stage: FirstStage | None = None,
    ) -> None:
        self.task = task
        self.runner = runner
        self.first_stage = first_stage
        self._settings = settings
        self._lanes = [self._start(settings)]

    @property
    def problem(self) -> ModelError | None:
        """Return why the pipeline cannot serve now, or None if it can."""
        return self.runner.problem

    @property
    def is_refused(self) -> bool:
        """Return whether the problem is specific to this version, so that another might serve."""
        return self.runner.is_refused

    def watch(self, watcher: Watcher) -> None:
        self.runner.on_exits = watcher.tokens_exited
        for lane in self._lanes:
            lane.watcher = watcher

    @property
    def paces(self) -> list[Pace]:
        """Return each lane's speed estimate."""
        return [lane.pace for lane in self._lanes]

    def add_bulk_lane(self) -> None:
        """Add the bulk lane, 1, whose streams have a lower priority than the interactive lane, 0.

        The interactive lane is then tuned for latency. Call this before submitting any work.
        """
        if isinstance(interactive := self._lanes[0], Batcher):
            interactive.max_batch_s = _INTERACTIVE_BATCH_S
        deeper = {"max_queue_tokens": _BULK_QUEUE_FACTOR * self._settings.max_queue_tokens}
        self._lanes.append(self._start(self._settings.model_copy(update=deeper), _BULK_NICENESS))

    def _start(self, settings: RuntimeSettings, niceness: int = 0) -> Any:
        batch_tokens = settings.max_batch_tokens
        if "max_batch_tokens" not in settings.model_fields_set:
            batch_tokens = self.runner.batch_tokens or batch_tokens
        return Batcher(
            self.runner,
            streams=self._streams(settings),
            max_batch_tokens=batch_tokens,
            max_queue_tokens=settings.max_queue_tokens,
            niceness=niceness,
        )

    def _streams(self, settings: RuntimeSettings) -> int:
        preferred = None if settings.streams else self.runner.streams
        return preferred or settings.stream_count

    def prepare(
        self,
        inputs: Sequence[Any],
        given: Mapping[str, Any] | Parameters,
        max_tokens: int | None = None,
    ) -> Request:
        parsed = given if isinstance(given, Parameters) else self.task.parse_parameters(given)
        if max_tokens is not None:
            max_tokens = self.task.token_limit(max_tokens, parsed)
        try:
            return self._encode(inputs, parsed, max_tokens)
        except LimitError:
            counted = "overlapping windows"
            if getattr(parsed, "candidate_labels", None):
                counted = "every candidate label of every text"
            raise LimitError(
                f"the request needs more than {max_tokens:,} tokens, {counted} included; split it "
                "into smaller requests"
            ) from None

    def _encode(
        self, inputs: Sequence[Any], parameters: Parameters, max_tokens: int | None
    ) -> Request:
        request = Request([], parameters, references=self.task.references(parameters, max_tokens))
        tokens = sum(encoded.token_count for encoded in request.references)
        for index, item in enumerate(inputs):
            try:
                tokens_left = None if max_tokens is None else max_tokens - tokens
                encoded = self.task.encode(item, parameters, tokens_left)
            except LimitError:
                raise
            except InputError as error:
                raise InputError(f"input {index}: {error}" if len(inputs) > 1 else error) from None
            request.inputs.append(request.flagged(encoded))
            tokens += encoded.token_count
        return self._past_first_stage(request)

    def _past_first_stage(self, request: Request) -> Request:
        """Answer the easy inputs before the queue, whose limits then count only real work."""
        if self.first_stage and self.task.may_stop_early(request.parameters):
            return replace(request, inputs=self.first_stage.answer(request.inputs))
        return request

    def submit(self, request: Request, *, wait: bool = True, lane: int = 0) -> Work:
        """Queue a request, and return a future of each window's logits."""
        work: Work = self._lanes[lane].submit(self._work(request), wait=wait)
        return work

    def _work(self, request: Request) -> Sequence[Any]:
        return request.windows

    def run(self, request: Request) -> list[Floats]:
        future = self.submit(request)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, stop working for a caller who has left

    def decode(self, request: Request, logits: Sequence[Floats]) -> list[Any]:
        rest, task, parameters = iter(logits), self.task, request.parameters

        def decoded(encoded: Encoded) -> Any:
            if encoded.early_logits is not None:
                return task.decode(encoded, [encoded.early_logits], parameters)
            return task.decode(encoded, list(islice(rest, len(encoded.windows))), parameters)

        if self.first_stage:
            full = sum(each.early_logits is None for each in request.inputs)
            self._lanes[0].watcher.exited(len(request.inputs) - full, full)
        if not request.references:
            return list(map(decoded, request.inputs))
        references = np.stack(list(map(decoded, request.references)))
        return [task.relate(each, decoded(each), references, parameters) for each in request.inputs]

    def stream(
        self, inputs: Iterable[Any], parameters: Mapping[str, Any], *, keep_going: bool = False
    ) -> Iterator[Any]:
        """Yield the results in order, using constant memory.

        An invalid input yields its error instead of raising it, as does an input that is itself an
        error. With `keep_going`, so does an input whose output is not finite.
        """
        running: deque[tuple[list[Encoded | MaskwellError], Request, Work]]
        running = deque()

        def oldest_results() -> Iterator[Any]:
            chunk, request, future = running.popleft()
            if keep_going and isinstance(future.exception(), NotFiniteError):
                results = self._one_by_one(request)
            else:
                results = iter(self.decode(request, future.result()))
            return (next(results) if isinstance(row, Encoded) else row for row in chunk)

        empty = self.prepare([], parameters)
        # Behind a first stage, a chunk has little work for the model, so more of them must wait.
        chunks_ahead = 4 if self.first_stage else 2
        for chunk in self._chunks(inputs, empty.parameters, _TOKENS_AHEAD // chunks_ahead):
            readable = [empty.flagged(row) for row in chunk if isinstance(row, Encoded)]
            request = self._past_first_stage(replace(empty, inputs=readable))
            running.append((chunk, request, self.submit(request)))
            while running and (len(running) == chunks_ahead or running[0][2].done()):
                yield from oldest_results()
        while running:
            yield from oldest_results()

    def results_to_score(self, inputs: Iterable[Any]) -> Iterator[Any]:
        """Stream results in the form that the task scores, and raise the first error."""
        for result in self.stream(inputs, self.task.scoring_parameters):
            if isinstance(result, MaskwellError):
                raise result
            yield result

    def _one_by_one(self, request: Request) -> Iterator[Any]:
        alone = [replace(request, inputs=[encoded]) for encoded in request.inputs]
        for each, future in zip(alone, list(map(self.submit, alone)), strict=True):
            try:
                yield self.decode(each, future.result())[0]
            except NotFiniteError as error:
                yield error

    def _chunks(
        self, inputs: Iterable[Any], parameters: Parameters, most_tokens: int
    ) -> Iterator[list[Encoded | MaskwellError]]:
        chunk: list[Encoded | MaskwellError] = []
        tokens, enough = 0, _FIRST_CHUNK_TOKENS
        for item in inputs:
            try:
                is_error = isinstance(item, MaskwellError)
                row = item if is_error else self.task.encode(item, parameters)
            except InputError as error:
                row = error
            chunk.append(row)
            tokens += row.token_count if isinstance(row, Encoded) else 1
            if tokens >= enough:
                yield chunk
                chunk, tokens, enough = [], 0, min(2 * enough, most_tokens)
        yield chunk

    def close(self) -> None:
        self.runner.close()  # first, which ends any calls to Triton that the streams wait for
        for lane in self._lanes:
            lane.close()


class GenerationPipeline(Pipeline):
    """Returns each input's generated token ids instead of its logits."""

    runner: Seq2SeqRunner

    def add_bulk_lane(self) -> None:
        """Add the bulk lane, and give each lane half of the cache."""
        half = self._settings.model_copy(update={"max_cache_mb": self._settings.max_cache_mb // 2})
        self._lanes.pop().close()
        for niceness in (0, _BULK_NICENESS):
            self._lanes.append(self._start(half, niceness))

    def _start(self, settings: RuntimeSettings, niceness: int = 0) -> Generator:
        settings = settings.model_copy(update={"streams": self._streams(settings)})
        return Generator(self.runner, settings, niceness)

    def _work(self, request: Request) -> list[Prompt]:
        task: Any = self.task
        prompts = [task.prompt(encoded, request.parameters) for encoded in request.inputs]
        for prompt in prompts:
            if isinstance(prompt.search, Greedy):
                prompt.search.listener = request.listener
        return prompts
