"""Loading a model version, and calling it from Python."""

import os
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from tokenizers import Tokenizer

from ..tasks.errors import InputError
from ..tasks.registry import build_task
from ..tasks.tokens import TextEncoder
from ..tasks.validation import kind_of
from .errors import ModelError
from .layout import GRAPH_FILE, TOKENIZER_FILE
from .manifest import Manifest, read_manifest
from .onnx_runner import OnnxRunner
from .pipeline import GenerationPipeline, Pipeline
from .probes import check_probes
from .repository import DEFAULT_REPOSITORY, Repository
from .runner import Runner
from .seq2seq import Seq2SeqRunner
from .settings import RuntimeSettings


class Predictor:
    """A loaded model version. Threads may share it, and their calls are batched together."""

    def __init__(self, name: str, version: int, manifest: Manifest, pipeline: Pipeline) -> None:
        self.name = name
        self.version = version
        self.task: str = manifest.settings.task
        self.manifest = manifest
        self.pipeline = pipeline
        self._close = weakref.finalize(self, pipeline.close)  # also at collection and at exit

    def predict(self, inputs: Iterable[Any], **parameters: Any) -> list[Any]:
        """One result per input, in order. A bad input raises `InputError` before any work."""
        if isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable):
            raise InputError(f"predict takes a list, not {kind_of(inputs)}; wrap it: [input]")
        request = self.pipeline.prepare(list(inputs), parameters)
        return self.pipeline.decode(request, self.pipeline.run(request))

    def close(self) -> None:
        """Stop the model's threads."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def load(
    name: str,
    repository: str | os.PathLike[str] = DEFAULT_REPOSITORY,
    *,
    version: int | None = None,
    threads: int | None = None,
) -> Predictor:
    """Load a model's highest version, or the given one, and check it against its stored probes."""
    settings = RuntimeSettings.read(threads=threads)
    folder = Repository(Path(repository)).find(name, version)
    manifest = read_manifest(folder)
    title = f"{name} version {folder.name}"
    runner: Runner
    try:
        encoder = TextEncoder(Tokenizer.from_file(str(folder / TOKENIZER_FILE)))
        if manifest.settings.task == "generation":
            runner = Seq2SeqRunner.open(folder, settings.session_threads, manifest.settings)
        else:
            runner = OnnxRunner(folder / GRAPH_FILE, settings.session_threads)
    except Exception as error:  # neither library raises anything more specific
        raise ModelError(
            f"{title} cannot be loaded ({error}); restore {folder} or export the model again"
        ) from None
    task = build_task(manifest.settings, encoder)
    check_probes(manifest, encoder, runner, title)
    pipeline_type = GenerationPipeline if isinstance(runner, Seq2SeqRunner) else Pipeline
    return Predictor(name, int(folder.name), manifest, pipeline_type(task, runner, settings))
