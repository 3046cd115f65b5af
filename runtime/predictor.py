"""Loads a model version, and calls it from Python."""

import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
from tokenizers import Tokenizer

from ..common.errors import InputError, MaskwellError, ModelError, damaged, kind_of
from ..tasks.base import AnyTask
from ..tasks.first_stage import FIRST_STAGE_FILE, FirstStage
from ..tasks.registry import build_task
from ..tasks.reranking import Reranking
from ..tasks.text.tokens import Floats, TextEncoder
from ..tasks.token_exits import TOKEN_EXITS_FILE, TokenExits
from ..tasks.truncation import TruncationWarning, is_truncated_vector
from .pipeline import GenerationPipeline, Pipeline
from .probes import check_probes
from .reference import Reference
from .repository.checksums import digest_of, verify_checksums
from .repository.layout import CHECKSUMS_FILE, MANIFEST_FILE, TOKENIZER_FILE
from .repository.manifest import Manifest, read_manifest
from .repository.root import Repository
from .runners.base import Runner
from .runners.loader import on_kernels, open_native, open_runner
from .settings import RuntimeSettings


class Predictor:
    """Runs a loaded model version. Threads may share it, and their calls are batched together.

    It is pickled as a `Reference`. A copy, like a predictor in a forked process, runs on the model
    that its process loads from that reference when it is first needed.
    """

    def __init__(self, name: str, version: int, manifest: Manifest, pipeline: Pipeline) -> None:
        self.name = name
        self.version = version
        self.task: str = manifest.settings.task
        self.why_not_native: str | None = None
        self.digest = ""  # identifies the version's files, if it was loaded from them
        self.reference: Reference | None = None  # `load` sets it
        self._manifest, self._pipeline = manifest, pipeline
        self._process_id: int | None = os.getpid()
        self._shared: dict[int, Predictor] = {}  # stands in for this one, by process id
        # This also runs at collection and at exit.
        self._close: Callable[[], object] = weakref.finalize(self, pipeline.close)

    @property
    def manifest(self) -> Manifest:
        return self._in_this_process()._manifest

    @property
    def pipeline(self) -> Pipeline:
        return self._in_this_process()._pipeline

    def _in_this_process(self) -> "Predictor":
        if self.reference is None or self._process_id == (process_id := os.getpid()):
            return self
        if process_id not in self._shared:
            self._shared[process_id] = self.reference.loaded()
        return self._shared[process_id]

    def __getstate__(self) -> tuple[Reference, str]:
        if self.reference is None:
            raise TypeError("only a predictor that `load` returned can be pickled")
        return self.reference, self.task

    def __setstate__(self, state: tuple[Reference, str]) -> None:
        # Nothing is loaded yet, as a scheduler unpickles tasks too, and may have no repository.
        reference, self.task = state
        self.name, self.version, self.digest = reference.name, reference.version, reference.digest
        self.reference, self.why_not_native = reference, None
        self._process_id, self._shared = None, {}
        self._close = self._shared.clear  # other tasks go on using the process's model

    def predict(self, inputs: Iterable[Any], **parameters: Any) -> list[Any]:
        """Return one result per input, in order. A bad input raises `InputError`."""
        if self.pipeline.first_stage or self.pipeline.runner.exits:
            # Tokenising is then a large share of the work, so it overlaps with the transformer.
            return list(self._streamed(_listed(inputs, "predict"), parameters))
        request = self.pipeline.prepare(_listed(inputs, "predict"), parameters)
        results = self.pipeline.decode(request, self.pipeline.run(request))
        self._warn_if_truncated(list(map(is_truncated_vector, results)))
        return results

    def embed(self, texts: Iterable[str], **parameters: Any) -> Floats:
        """Return [texts, dimensions], as sentence-transformers' `encode` does.

        If any texts are truncated, a `TruncationWarning` says which.
        """
        given = self._defaults_for("embed") | parameters
        chosen = self.pipeline.task.parse_parameters(given)
        if chosen.compares or chosen.pooling == "none" or chosen.encoding_format != "float":
            raise InputError("embed gives one vector for each text; for anything else, use predict")
        vectors, truncated = [], []
        for vector in self._streamed(_listed(texts, "embed"), given):
            vectors.append(np.array(vector, np.float32))
            truncated.append(vector.truncated)
        self._warn_if_truncated(truncated)
        return np.stack(vectors) if vectors else np.empty((0, 0), np.float32)

    def rerank(self, query: str, documents: Iterable[str], **options: Any) -> list[dict[str, Any]]:
        """Return each document's `index` and `score`, best first."""
        defaults, listed = self._defaults_for("rerank"), _listed(documents, "rerank")
        reranking = Reranking.parse({"query": query, **options})
        results = self._streamed(reranking.pairs(listed), defaults | reranking.pair_parameters)
        return reranking.ranked(self.pipeline.task, listed, list(results))

    def _warn_if_truncated(self, truncated: list[bool]) -> None:
        if indices := [index for index, flag in enumerate(truncated) if flag]:
            message = (
                f"{self.name} truncated {len(indices):,} of {len(truncated):,} texts to the "
                f"{self.manifest.settings.max_length} tokens that it reads; split long texts, or "
                "pass truncate=False to read them whole"
            )
            warnings.warn(TruncationWarning(message, indices), stacklevel=3)

    def _defaults_for(self, ability: str) -> dict[str, Any]:
        if (parameters := self.pipeline.task.abilities.get(ability)) is None:
            raise InputError(
                f"{self.name} is a {self.task} model that cannot {ability}; embed needs a "
                "features model, and rerank a model with one output"
            )
        return parameters

    def _streamed(self, inputs: Iterable[Any], parameters: Mapping[str, Any]) -> Iterator[Any]:
        """Stream the results, so that a corpus's token vectors are never all in memory."""
        for index, result in enumerate(self.pipeline.stream(inputs, parameters)):
            if isinstance(result, MaskwellError):
                raise InputError(f"input {index}: {result}")
            yield result

    def close(self) -> None:
        """Stop the model's threads."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _listed(inputs: Iterable[Any], call: str) -> list[Any]:
    if isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable):
        raise InputError(f"{call} takes a list, not {kind_of(inputs)}; wrap it: [input]")
    return list(inputs)


def open_version(name: str, root: Path, version: int, threads: int | None = None) -> Predictor:
    """Load one version, and check its checksums and probes."""
    settings = RuntimeSettings.read(threads=threads)
    folder = Repository(root).fetch(name, version)
    with _loading(folder):
        verify_checksums(folder)
        manifest = read_manifest(folder)
        task = read_task(folder, manifest)
        runner, why_not_native = _checked_runner(folder, manifest, task.encoder, settings)
        # The probes take the full path, because another processor may stop other tokens.
        if (path := folder / TOKEN_EXITS_FILE).exists():
            runner = runner.with_exits(TokenExits.read(path))
        pipeline_type = GenerationPipeline if task.head.generates else Pipeline
        pipeline = pipeline_type(task, runner, settings, first_stage_of(folder))
        predictor = Predictor(name, version, manifest, pipeline)
        described_by = (folder / MANIFEST_FILE, folder / CHECKSUMS_FILE)
        predictor.digest = digest_of(filter(Path.exists, described_by))
    predictor.why_not_native = why_not_native
    return predictor


def _checked_runner(
    folder: Path, manifest: Manifest, encoder: TextEncoder, settings: RuntimeSettings
) -> tuple[Runner, str | None]:
    """Return the fastest runner that passes the probes, and the reason if it is not native."""
    title = f"{folder.parent.name} version {folder.name}"
    try:
        runner = open_native(folder, manifest.settings, manifest.precision, settings)
        with _loading(folder):
            check_probes(manifest, encoder, runner, f"on them, {title}")
        return runner, None
    except ModelError as error:
        why_not = str(error)
    if settings.runner == "native":
        raise ModelError(
            f"the native kernels cannot run {title} ({why_not}); unset MASKWELL_RUNNER"
        )
    runner = open_runner(folder, manifest.settings, manifest.target, settings.session_threads)
    check_probes(manifest, encoder, runner, title)
    return runner, why_not


def read_task(folder: Path, manifest: Manifest) -> AnyTask:
    with _loading(folder):
        encoder = TextEncoder(Tokenizer.from_file(str(folder / TOKENIZER_FILE)))
    return build_task(manifest.settings, encoder)


def first_stage_of(folder: Path) -> FirstStage | None:
    if not (path := folder / FIRST_STAGE_FILE).exists():
        return None
    with _loading(folder):
        return on_kernels(FirstStage.read(path), RuntimeSettings.read())


@contextmanager
def _loading(folder: Path) -> Iterator[None]:
    try:
        yield
    except MaskwellError:
        raise
    except Exception as error:  # a library's error, or files that do not match each other
        raise damaged(folder, f"{type(error).__name__}: {error}") from None
