"""Exports and runs a model in a scratch folder, to measure its speed and its answers."""

import hashlib
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..architectures.family import Family
from ..checkpoints.checkpoint import Checkpoint, open_checkpoint
from ..checkpoints.pruned import as_resized
from ..common.errors import ModelError
from ..common.progress import Progress
from ..runtime.evaluation import score_examples
from ..runtime.pipeline import Pipeline, Request
from ..runtime.predictor import Predictor, open_version
from ..runtime.repository.layout import GRAPH_FILE
from ..runtime.repository.root import Repository
from ..runtime.runners.base import Runner
from ..runtime.runners.loader import on_kernels, open_native, open_runner
from ..runtime.settings import RuntimeSettings
from ..tasks.base import AnyTask, Encoded, Example
from ..tasks.first_stage import FirstStage
from ..tasks.registry import reader_for
from ..tasks.search.collection import Collection
from ..tasks.search.metrics import main_score
from ..tasks.search.searchers import searcher_of
from ..tasks.text.tokens import Floats, Window
from ..tasks.token_exits import TokenExits
from .comparison import Rules
from .exporter import export_model
from .graphs.builder import GraphBuilder
from .graphs.packed import write_graph
from .held_out import Answers, Rankings
from .publishing import scratch_folder
from .quantisation.int8 import Int8Matmuls
from .quantisation.ranges import Inputs

T = TypeVar("T")
_TIMED_TOKENS, _MIN_TIMED_INPUTS = 1500, 4
_MIXED_TOKENS = 25_000  # with a first stage, the time depends on the share of texts that stop
_ROUNDS = 5
_WINDOWS_AT_ONCE = 512
_NAME = "trial"


@dataclass
class _Served:
    pipeline: Pipeline  # runs on one thread
    model: Predictor  # runs on all threads
    _results: list[Any] | None = None

    def results(self, held_out: Sequence[Any]) -> list[Any]:
        self._results = self._results or list(self.model.pipeline.results_to_score(held_out))
        return self._results


class _Timed(NamedTuple):
    inputs: Sequence[Any]
    tokens: int


class Benchmark:
    """Measures the speed and the answers of shrunk models against the original.

    Times are CPU time on one thread, so other work on the machine hardly affects them.
    """

    def __init__(
        self,
        original: Checkpoint,
        task: AnyTask,
        *,
        calibration: Sequence[Example],
        held_out: Sequence[Example],
        dev: Sequence[Example],
        progress: Progress,
        judged: Collection | None = None,
        rankings: Sequence[Sequence[int]] = (),
    ) -> None:
        # For a reranker, `rankings` has the indices in `held_out` of each query's pairs.
        self._original, self._task, self._progress = original, task, _QuietProgress(progress)
        self._calibration, self._dev, self._note = calibration, dev, progress.note
        spelled = repr([(x.input, reader_for(task.settings).show(x)) for x in dev])
        self.dev_digest = judged.digest if judged else hashlib.sha256(spelled.encode()).hexdigest()
        self._judged = judged  # a search model's dev set
        #: The name of the score on dev, or "" if there can be none.
        self.main_score = main_score(judged) if judged else getattr(task, "main_score", "")
        self._held_out, self._rankings = [example.input for example in held_out], rankings
        self._timed = self._first(self._held_out, _TIMED_TOKENS)
        self._open = ExitStack()
        self._latest = dict[tuple[Path, bool], _Served]()
        self._latest_open = self._open.enter_context(ExitStack())

    def close(self) -> None:
        self._open.close()

    def relative_time(self, family: Family) -> float:
        """Return the int8 run time of a model with these sizes, as a fraction of the original's."""
        with self._mock_up(family) as pipeline:
            return self._time_ratio(pipeline, self._original_mock_up)

    def assess(self, folder: Path | None, with_first_stage: bool = False) -> dict[str, Any]:
        """Export and measure the checkpoint in `folder`, or the original if that is None."""
        original = self._original_served
        if folder is None:
            return self._facts(original.model) | {"speedup": 1.0, "agreement": 100.0}
        served, task = self._served_from(folder, with_first_stage), self._task
        timed = self._first(self._held_out, _MIXED_TOKENS) if with_first_stage else None
        results = served.results(self._held_out)
        pairs = zip(self._original_answers.wanted, results, strict=True) if task.has_classes else ()
        return self._facts(served.model) | {
            "speedup": 1 / self._time_ratio(served.pipeline, original.pipeline, timed),
            "agreement": self._original_answers.agreement(results),
            "differing": [
                at for at, (a, b) in enumerate(pairs) if task.choice(a) != task.choice(b)
            ],
        }

    def can_exit(self) -> bool:
        """Return whether the original runs on the native kernels, which token exits need."""
        return not self._original_served.model.why_not_native

    def try_exits(self, folder: Path | None, exits: TokenExits) -> dict[str, Any]:
        """Measure the checkpoint in `folder`, or the original, with these token exits."""
        served = self._served_from(folder) if folder else self._original_served
        original, results, ratios = self._original_served.pipeline, list[Any](), []
        with self._exiting(served.pipeline, exits, threads=1) as pipeline:
            stopped = np.zeros(len(exits.depths) + 1, np.int64)
            pipeline.runner.on_exits = stopped.__iadd__
            _seconds_per_token(pipeline, self._timed)  # a warm-up
            # The time depends on the texts, so all are timed, in turns with the original.
            size = math.ceil(len(self._held_out) / _ROUNDS)
            for start in range(0, len(self._held_out), size):
                part = self._first(self._held_out[start : start + size], math.inf)
                seconds = _seconds_per_token(pipeline, part, results)
                ratios.append(seconds / _seconds_per_token(original, self._timed))
        depths = range(len(self._original.config.family.layers))
        return {
            "threshold": exits.threshold,
            "speedup": 1 / median(ratios),
            "agreement": self._original_answers.agreement(results),
            "most_lost": self._original_answers.most_lost(served.results(self._held_out), results),
            "left": [
                1 - stopped[:-1] @ (exits.depths <= x) / max(stopped.sum(), 1) for x in depths
            ],
        }

    def score_exits(self, folder: Path, exits: TokenExits) -> float | None:
        """Return the dev score of the checkpoint in `folder` with these token exits."""
        with self._exiting(self._served_from(folder).model.pipeline, exits, None) as pipeline:
            return self._dev_score(pipeline)

    def early_time(self, stage: FirstStage, stopping: Sequence[Any]) -> float:
        """Return the time of inputs that all stop at `stage`, as a fraction of the original's."""
        original, one_thread = self._original_served.pipeline, RuntimeSettings.read(threads=1)
        stage = on_kernels(stage, one_thread)
        with closing(Pipeline(self._task, _NoModel(), one_thread, stage)) as pipeline:
            return self._time_ratio(pipeline, original, self._first(stopping, _MIXED_TOKENS))

    def original_outputs(self, windows: Sequence[Window]) -> Floats:
        """Return a classifier's outputs as it is served, with a row for each window."""
        pipeline, parameters = self._original_served.model.pipeline, self._task.parameters_type()
        starts = range(0, len(windows), _WINDOWS_AT_ONCE)
        parts = (
            Encoded(list(windows[at : at + _WINDOWS_AT_ONCE]))
            for at in self._progress.track(starts, "Asking the original", len(starts))
        )
        return np.concatenate(
            [x for part in parts for x in pipeline.run(Request([part], parameters))]
        )

    def quick_states(self) -> Callable[[Sequence[Window]], list[Floats]] | None:
        """Return a function for the original's hidden states, if it runs on the native kernels."""
        return self._original_served.model.pipeline.runner.states

    @cached_property
    def _original_mock_up(self) -> Pipeline:
        return self._open.enter_context(self._mock_up(self._original.config.family))

    @cached_property
    def _original_served(self) -> _Served:
        served = self._open.enter_context(self._served(self._original))
        if reason := served.model.why_not_native:
            self._note(f"The original is timed on ONNX Runtime, and not on the kernels: {reason}")
        return served

    @property
    def _original_answers(self) -> Answers:
        given = self._task, self._original_served.results(self._held_out)
        return Rankings(*given, self._rankings) if self._rankings else Answers(*given)

    def _served_from(self, folder: Path, with_first_stage: bool = False) -> _Served:
        """Export a stage's checkpoint. The latest stays open, as it may be measured again."""
        if (key := (folder, with_first_stage)) not in self._latest:
            self._latest.clear()
            self._latest_open.close()
            checkpoint = replace(open_checkpoint(str(folder)), token_exits=None)
            if not with_first_stage:
                checkpoint = replace(checkpoint, first_stage=None)
            self._latest[key] = self._latest_open.enter_context(self._served(checkpoint))
        return self._latest[key]

    @contextmanager
    def _exiting(
        self, full: Pipeline, exits: TokenExits, threads: int | None
    ) -> Iterator[Pipeline]:
        runner, settings = full.runner.with_exits(exits), RuntimeSettings.read(threads=threads)
        with closing(Pipeline(self._task, runner, settings)) as pipeline:
            yield pipeline

    @contextmanager
    def _mock_up(self, family: Family) -> Iterator[Pipeline]:
        """Yield an uncalibrated int8 model of these sizes. It has real speed but wrong answers."""
        weights = as_resized(self._original.weights, family)
        checkpoint = replace(self._original, config=weights.config, weights=weights)
        settings, one_thread = checkpoint.settings, RuntimeSettings.read(threads=1)
        with scratch_folder() as folder:
            write_graph(checkpoint, folder / GRAPH_FILE, _uncalibrated)
            try:
                runner = open_native(folder, settings, "int8", one_thread)
            except ModelError:
                runner = open_runner(folder, settings, "cpu", 1)
            with closing(Pipeline(self._task, runner, one_thread)) as pipeline:
                yield pipeline

    @contextmanager
    def _served(self, checkpoint: Checkpoint) -> Iterator[_Served]:
        with (
            exported_for_trial(checkpoint, self._calibration, self._progress) as place,
            open_version(*place) as model,
            open_version(*place, threads=1) as timed,
        ):
            yield _Served(timed.pipeline, model)

    def _facts(self, model: Predictor) -> dict[str, Any]:
        return {"precision": model.manifest.precision, "score": self._dev_score(model.pipeline)}

    def _dev_score(self, pipeline: Pipeline) -> float | None:
        if self._judged and (kind := searcher_of(self._task)):
            return kind(pipeline, self._progress).measure(self._judged).scores[self.main_score]
        if not self._dev:
            return None
        return float(score_examples(pipeline, self._dev, self._progress)[self.main_score])

    def _first(self, inputs: Sequence[Any], tokens: float) -> _Timed:
        """Return the first inputs, up to about this many tokens."""
        parameters = self._task.parameters_type()
        totals = np.cumsum([self._task.encode(each, parameters).token_count for each in inputs])
        count = max(int(totals.searchsorted(tokens)) + 1, _MIN_TIMED_INPUTS)
        return _Timed(inputs[:count], int(totals[:count][-1]))

    def _time_ratio(
        self, pipeline: Pipeline, original: Pipeline, timed: _Timed | None = None
    ) -> float:
        """Compare the time per token. With `timed`, `pipeline` runs those inputs instead."""
        seconds = _seconds_per_token
        ours, theirs = (pipeline, timed or self._timed), (original, self._timed)
        seconds(*ours)  # a warm-up, which touches its buffers' pages for the first time
        return median(seconds(*ours) / seconds(*theirs) for _ in range(_ROUNDS))


def _seconds_per_token(pipeline: Pipeline, sample: _Timed, into: list[Any] | None = None) -> float:
    """Time the sample, and add its results to `into`."""
    started, results = time.process_time(), [] if into is None else into
    results += pipeline.results_to_score(sample.inputs)
    return (time.process_time() - started) / sample.tokens


@contextmanager
def exported_for_trial(
    checkpoint: Checkpoint, calibration: Sequence[Example], progress: Progress
) -> Iterator[tuple[str, Path, int]]:
    """Export into a scratch repository, and yield the arguments of `open_version`."""
    with scratch_folder() as folder:
        given: dict[str, Any] = {"progress": _QuietProgress(progress), "unlabelled": calibration}
        export_model(checkpoint, Repository(folder), _NAME, rules=Rules(force=True), **given)
        yield _NAME, folder, 1


def _uncalibrated(
    graph: GraphBuilder, rows: str, weights: Mapping[str, Floats], is_activated: bool
) -> list[str]:
    name, weight = next(iter(weights.items()))
    ones = Inputs(np.ones(len(weight), np.float32), weight.T[:0])
    return Int8Matmuls({name: ones})(graph, rows, weights, is_activated)


class _NoModel(Runner):
    name = "none"

    def run(self, windows: Sequence[Window]) -> list[Floats]:
        raise NotImplementedError("every input stops at the first stage")


class _QuietProgress:
    """Reports progress without notes and statuses, which would repeat at every stage."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def note(self, message: str) -> None:
        pass

    def status(self, text: str) -> None:
        pass

    def track(self, items: Iterable[T], title: str, total: int | None) -> Iterable[T]:
        return self._progress.track(items, title, total)
