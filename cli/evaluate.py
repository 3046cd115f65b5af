"""maskwell evaluate"""

import json
from pathlib import Path
from typing import Annotated

import typer

from ..tasks.readers.options import ReadOptions
from . import options
from .console import ConsoleProgress, say, show_scores


def evaluate(
    name: options.Name,
    data: Annotated[Path, typer.Option(metavar="FILE", help="A labelled file.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    repository: options.RepositoryPath = options.DEFAULT_REPOSITORY,
    file_format: options.FileFormat = None,
    encoding: options.Encoding = None,
    no_header: options.NoHeader = False,
    text_column: options.TextColumn = None,
    pair_column: options.PairColumn = None,
    label_column: options.LabelColumn = None,
) -> None:
    """Score a model on a labelled file, from 0 to 100, exactly as it is served."""
    from ..runtime.evaluation import score_examples
    from ..runtime.health import load_live
    from ..tasks.readers.files import read_examples

    reading = ReadOptions(
        file_format, encoding, not no_header, text_column, pair_column, label_column
    )
    progress = ConsoleProgress()
    with load_live(name, repository, progress.note) as predictor:
        examples = read_examples(data, predictor.manifest.settings, reading, progress.note)
        scores = score_examples(predictor.pipeline, examples, progress)
    if as_json:
        say(json.dumps(scores))
    else:
        show_scores(scores)
