"""maskwell export"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from ..tasks.readers.options import ReadOptions
from . import options
from .console import ConsoleProgress, say, show_fidelity

if TYPE_CHECKING:
    from ..checkpoints.checkpoint import Checkpoint
    from ..runtime.repository.root import Repository

PrecisionChoice = Literal["auto", "fp32", "int8", "fp16"]
TargetChoice = Literal["cpu", "cuda", "tensorrt"]
BackendChoice = Literal["python", "onnxruntime", "tensorrt"]
UseChoice = Literal["text", "summary", "translation"]
_GATE = "The fidelity gate"


def export(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A folder, a Hub id, or ID@REVISION.")
    ],
    name: Annotated[str, typer.Option(help="The model's name in the repository.")],
    precision: Annotated[
        PrecisionChoice,
        typer.Option(help="auto takes int8 (on a GPU, fp16) if it passes, else fp32."),
    ] = "auto",
    target: Annotated[TargetChoice, typer.Option(help="Export where it will run.")] = "cpu",
    triton_backend: Annotated[
        BackendChoice | None, typer.Option(help="python for the CPU, else the target's own.")
    ] = None,
    features: Annotated[
        options.LayersChoice | None, typer.Option(help="Serve these layers' vectors, with no head.")
    ] = None,
    sigmoid: Annotated[
        bool, typer.Option("--sigmoid", help="Serve a model's one output as a probability.")
    ] = False,
    use: Annotated[
        UseChoice | None, typer.Option(help="What a generation model writes, if it does not say.")
    ] = None,
    eval_data: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Labelled data: calibrates int8, scores it, and tunes QA's no-answer threshold.",
        ),
    ] = None,
    calibration_data: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Texts like your traffic. They need no labels."),
    ] = None,
    repository: options.RepositoryPath = options.DEFAULT_REPOSITORY,
    min_agreement: Annotated[
        float | None,
        typer.Option(
            help="Percent of fp32's decisions to keep: 98, or 94 for QA.", rich_help_panel=_GATE
        ),
    ] = None,
    max_score_loss: Annotated[
        float | None,
        typer.Option(help="Points of the task's score to lose: 0.5.", rich_help_panel=_GATE),
    ] = None,
    file_format: options.FileFormat = None,
    encoding: options.Encoding = None,
    no_header: options.NoHeader = False,
    text_column: options.TextColumn = None,
    pair_column: options.PairColumn = None,
    label_column: options.LabelColumn = None,
) -> None:
    """Write the next version of NAME from a checkpoint, if it passes the fidelity gate."""
    from ..checkpoints.checkpoint import open_checkpoint
    from ..export.gate.settings import GateSettings
    from ..export.publishing import check_destination
    from ..runtime.repository.root import Repository
    from ..tasks.readers.files import read_examples, sample_inputs

    gate = GateSettings.read(min_agreement=min_agreement, max_score_loss=max_score_loss)
    reading = ReadOptions(
        file_format, encoding, not no_header, text_column, pair_column, label_column
    )
    models = Repository(repository)
    check_destination(models, name)
    progress = ConsoleProgress()
    progress.note(f"Exporting {source} as {name}")
    checkpoint = open_checkpoint(source, features, sigmoid=sigmoid, use=use)
    for note in checkpoint.notes:
        progress.note(note)
    settings = checkpoint.settings
    examples = read_examples(eval_data, settings, reading, progress.note) if eval_data else []
    unlabelled = []
    if calibration_data:
        unlabelled = sample_inputs(calibration_data, settings, reading, progress.note)
    export_and_report(
        checkpoint,
        models,
        name,
        precision=precision,
        target=target,
        triton_backend=triton_backend,
        examples=examples,
        unlabelled=unlabelled,
        gate=gate,
    )


def export_and_report(
    checkpoint: "Checkpoint", models: "Repository", name: str, **choices: Any
) -> None:
    from ..export.exporter import GateError, export_model

    try:
        version, manifest = export_model(
            checkpoint, models, name, progress=ConsoleProgress(), **choices
        )
    except GateError as error:
        show_fidelity(error.fidelity)
        raise
    show_fidelity(manifest.fidelity)
    folder = models.find(name, version)
    say(f"Wrote {folder} ({manifest.settings.task}): {manifest.fidelity.verdict}")
