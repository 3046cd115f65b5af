"""maskwell finetune"""

from pathlib import Path
from typing import Annotated, Literal

import typer

from ..tasks.readers.options import ReadOptions
from . import options
from .console import say, show_scores
from .export import export_and_report
from .training import require_train_extra, training_progress

TaskChoice = Literal[
    "classification", "multi-label", "regression", "multiple-choice", "ner", "qa", "generation"
]


def finetune(
    task: Annotated[TaskChoice, typer.Option()],
    model: Annotated[str, typer.Option(metavar="SOURCE", help="A Hub id or a folder.")],
    train: Annotated[
        Path, typer.Option(metavar="FILE", help="A labelled file, or aligned ones: A,B.")
    ],
    output: options.Output,
    dev: Annotated[
        Path | None, typer.Option(metavar="FILE", help="By default, a tenth of the training file.")
    ] = None,
    epochs: Annotated[int | None, typer.Option(help="3, or more for little data.")] = None,
    learning_rate: options.LearningRate = None,
    batch_size: Annotated[int | None, typer.Option(show_default="32")] = None,
    seed: options.Seed = None,
    search: Annotated[
        bool, typer.Option("--search", help="Try four learning rates, and keep the best on dev.")
    ] = False,
    restarts: Annotated[int | None, typer.Option(help="Seeds to try at each rate.")] = None,
    frozen: Annotated[
        options.LayersChoice | None,
        typer.Option(help="NER: train only a BiLSTM tagger, on these layers."),
    ] = None,
    document_context: Annotated[
        bool, typer.Option("--document-context", help="NER: read whole documents.")
    ] = False,
    languages: Annotated[
        str | None, typer.Option(metavar="FROM,TO", help="Generation: as in en,de.")
    ] = None,
    both_directions: Annotated[
        bool, typer.Option("--both-directions", help="Generation: also learn target to source.")
    ] = False,
    back_translation: Annotated[
        bool, typer.Option("--back-translation", help="Generation: the two files are not paired.")
    ] = False,
    tensorboard: options.TensorBoard = False,
    recipe: options.RecipePath = None,
    deploy: Annotated[
        str | None, typer.Option(metavar="NAME", help="Export the result through the gate.")
    ] = None,
    repository: options.RepositoryPath = options.DEFAULT_REPOSITORY,
    file_format: options.FileFormat = None,
    encoding: options.Encoding = None,
    no_header: options.NoHeader = False,
    text_column: options.TextColumn = None,
    pair_column: options.PairColumn = None,
    label_column: options.LabelColumn = None,
) -> None:
    """Train a checkpoint on a labelled file, and keep the epoch that is best on dev."""
    require_train_extra()
    from ..checkpoints.checkpoint import open_checkpoint
    from ..export.publishing import check_destination
    from ..runtime.repository.root import Repository
    from ..runtime.settings import RuntimeSettings
    from ..training.recipe import Recipe

    settings = Recipe.read(
        recipe,
        epochs=epochs,
        learning_rate=learning_rate,
        batch_size=batch_size,
        seed=seed,
        search=search or None,
        restarts=restarts,
        frozen=frozen,
        document_context=document_context or None,
        languages=None if languages is None else [each.strip() for each in languages.split(",")],
        both_directions=both_directions or None,
        back_translation=back_translation or None,
        tensorboard=tensorboard or None,
    )
    if deploy is not None:
        check_destination(Repository(repository), deploy)
    from ..training.finetuning.finetune import (
        finetune as run,  # last, as torch takes seconds to import
    )

    outcome = run(
        task,
        model,
        train,
        dev,
        output,
        recipe=settings,
        reading=ReadOptions(
            file_format, encoding, not no_header, text_column, pair_column, label_column
        ),
        progress=training_progress(),
        threads=RuntimeSettings.read().thread_count,
    )
    if outcome is None:
        return
    say(f"Wrote {output}, from epoch {outcome.epoch}, with report.html. On dev:")
    show_scores({**outcome.scores, "examples": len(outcome.dev)})
    if deploy is not None:
        checkpoint = open_checkpoint(str(output))
        export_and_report(checkpoint, Repository(repository), deploy, examples=outcome.dev)
