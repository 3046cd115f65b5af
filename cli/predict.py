"""maskwell predict"""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice, tee
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

from ..tasks.errors import InputError, MaskwellError, quote
from ..tasks.readers.options import ReadOptions
from . import options
from .console import ConsoleProgress


def predict(
    name: options.Name,
    input_path: Annotated[
        Path, typer.Option("--input", metavar="FILE", help="A file of inputs, or - for stdin.")
    ],
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write here instead of to stdout.")
    ] = None,
    parameter: Annotated[
        list[str] | None,
        typer.Option(
            "--parameter", "-p", metavar="NAME=VALUE", help="As in a request: -p top_k=3."
        ),
    ] = None,
    repository: options.RepositoryPath = options.DEFAULT_REPOSITORY,
    file_format: options.FileFormat = None,
    encoding: options.Encoding = None,
    no_header: options.NoHeader = False,
    text_column: options.TextColumn = None,
    pair_column: options.PairColumn = None,
) -> None:
    """Write a JSON line for each row of a file, in order. A bad row gets an error line."""
    from ..runtime.health import load_live
    from ..tasks.readers.files import read_rows

    if output and output.exists() and input_path.exists() and output.samefile(input_path):
        raise InputError("--output is the input file, which would be lost; choose another")
    parameters = dict(map(_parse_parameter, parameter or []))
    reading = ReadOptions(file_format, encoding, not no_header, text_column, pair_column)
    progress = ConsoleProgress()
    total = failed = 0
    with load_live(name, repository, progress.note) as predictor:
        predictor.pipeline.task.parameters_type.parse(parameters)
        found = read_rows(input_path, predictor.manifest.settings, reading, progress.note)
        # Reading one row now shows an unreadable file before the output is overwritten.
        rows, pending = tee(chain(list(islice(found, 1)), found))
        results = predictor.pipeline.stream(
            (row.input for row in pending), parameters, keep_going=True
        )
        if output or not sys.stdout.isatty():
            results = progress.track(results, "Predicting", None)
        with _open_output(output) as file:
            for result, row in zip(results, rows, strict=True):
                is_error = isinstance(result, MaskwellError)
                outcome = {"error": f"{row.place}: {result}"} if is_error else {"result": result}
                file.write(json.dumps({"row": row.number, **outcome}) + "\n")
                total += 1
                failed += is_error
    progress.note(f"Rows: {total:,}" + (f", of which {failed:,} failed" if failed else ""))
    if total and failed == total:
        raise InputError("no row could be read; the output gives the reason for each")


def _parse_parameter(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"{quote(text)} is not a parameter; write NAME=VALUE, as in top_k=3")
    try:
        return name, json.loads(value)
    except (ValueError, RecursionError):
        return name, value


@contextmanager
def _open_output(path: Path | None) -> Iterator[TextIO]:
    if path is None:
        yield sys.stdout
        sys.stdout.flush()
    else:
        with path.open("w", encoding="utf-8") as file:
            yield file
