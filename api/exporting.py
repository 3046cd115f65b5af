"""`export`: a checkpoint becomes the next version of a model."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Unpack

from ..checkpoints.checkpoint import Checkpoint, open_checkpoint
from ..export.exporter import export_model
from ..export.gate.settings import GateSettings
from ..export.publishing import check_destination
from ..export.triton_config import Backend
from ..runtime.repository.manifest import Fidelity, Precision, Target
from ..runtime.repository.root import Repository
from ..tasks.errors import InputError, MaskwellError
from ..tasks.progress import Progress
from ..tasks.readers.files import read_examples, sample_inputs
from ..tasks.settings import Layers, Use
from .arguments import Data, PathLike, Reading, checked
from .call import Call


@dataclass(frozen=True)
class Exported:
    name: str
    version: int
    path: Path  # the version's folder
    task: str
    precision: Precision
    scores: dict[str, float]  # empty without labelled data
    verdict: str  # which precision was chosen, and why
    fidelity: Fidelity = field(repr=False)  # each of the gate's checks, as in manifest.json
    notes: tuple[str, ...] = field(repr=False)


@checked
def export(
    source: PathLike,
    name: str,
    *,
    precision: Literal["auto", Precision] = "auto",
    target: Target = "cpu",
    triton_backend: Backend | None = None,
    features: Layers | None = None,
    sigmoid: bool = False,
    use: Use | None = None,
    eval_data: Data | None = None,
    calibration_data: Data | None = None,
    sure_accuracy: float | None = None,
    repository: PathLike | None = None,
    min_agreement: float | None = None,
    max_score_loss: float | None = None,
    progress: Progress | None = None,
    **reading: Unpack[Reading],
) -> Exported:
    """Write the next version of `name` from a folder or a Hub id, if it passes the fidelity gate.

    If it does not, this raises `GateError`, and the repository is as it was.
    """
    with Call(progress, reading) as call:
        if sure_accuracy is not None and eval_data is None:
            raise InputError("--sure-accuracy needs labelled rows; give them as --eval-data")
        gate = GateSettings.read(min_agreement=min_agreement, max_score_loss=max_score_loss)
        models = call.repository(repository)
        check_destination(models, name)
        call.note(f"Exporting {source} as {name}")
        checkpoint = open_checkpoint(os.fspath(source), features, sigmoid=sigmoid, use=use)
        for note in checkpoint.notes:
            call.note(note)
        examples, unlabelled, settings = [], [], checkpoint.settings
        if eval_data is not None:
            path = call.data("eval_data", eval_data)
            examples = read_examples(path, settings, call.reading, call.note)
        if calibration_data is not None:
            path = call.data("calibration_data", calibration_data)
            unlabelled = sample_inputs(path, settings, call.reading, call.note)
        return add_version(
            checkpoint,
            models,
            name,
            call,
            precision=precision,
            target=target,
            triton_backend=triton_backend,
            examples=examples,
            unlabelled=unlabelled,
            gate=gate,
            sure_accuracy=sure_accuracy,
        )


def add_version(
    checkpoint: Checkpoint, models: Repository, name: str, call: Call, **choices: Any
) -> Exported:
    """The rest of an export, for a caller that has read its examples: training, and a job."""
    version, manifest = export_model(checkpoint, models, name, progress=call, **choices)
    return Exported(
        name=name,
        version=version,
        path=models.find(name, version),
        task=manifest.settings.task,
        precision=manifest.precision,
        scores=manifest.scores,
        verdict=call.reword(manifest.fidelity.verdict),
        fidelity=manifest.fidelity,
        notes=tuple(call.notes),
    )


def deploy_trained(
    folder: Path, models: Repository, name: str, call: Call, **choices: Any
) -> Exported:
    """A failure here must not read as if the training were lost."""
    try:
        return add_version(open_checkpoint(str(folder)), models, name, call, **choices)
    except MaskwellError as error:
        error.args = (f"the checkpoint is whole in {folder}, but {error}",)
        raise
