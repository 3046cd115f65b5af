"""Where `maskwell predict` writes, and in which format."""

import json
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, get_args

from ..tasks.errors import DataError, InputError, quote, quote_all
from ..tasks.readers.columns import Header
from ..tasks.readers.options import Notify, Row
from ..tasks.writers.formats import check_is_not_input, to_json, write_table
from ..tasks.writers.table import Table
from .options import OutputFormat

Write = Callable[[Row, Any, str | None], None]  # a row, its result, and its error if it failed
_LINE_KEYS = {"row", "result", "error"}


def choose_format(source: Path, output: Path | None, asked: OutputFormat | None) -> str:
    """It also refuses an output that would harm the input or the terminal."""
    if output is None:
        if asked in ("xlsx", "parquet"):
            raise InputError(f"{asked} is not text; name a file with --output")
        return asked or "jsonl"
    check_is_not_input(output, source)
    if source.is_dir() and output.resolve().is_relative_to(source.resolve()):
        raise InputError("--output is in the input folder, and would be read; choose another")
    suffix = output.suffix.lower().removeprefix(".")
    return asked or (suffix if suffix in get_args(OutputFormat) else "jsonl")


def choose_columns(
    asked: str | None, first: Sequence[Row], kind: str, source: Path
) -> Sequence[str] | None:
    """The input's columns to copy. None is all of them."""
    if not asked:
        return None if kind != "jsonl" else ["file"] * source.is_dir()
    names = list(dict.fromkeys(name for row in first for name in row.source or ()))
    try:
        kept = Header(names).given_list(asked) if names else asked.split(",")
    except DataError as error:
        raise InputError(f"--keep-columns {quote(asked)}: {error}") from None
    if kind == "jsonl" and (taken := _LINE_KEYS.intersection(kept)):
        names_taken = quote_all(sorted(taken))
        raise InputError(f"a JSON line has its own {names_taken}; rename it, or write a table")
    return kept


@contextmanager
def open_results(
    output: Path | None,
    kind: str,
    kept: Sequence[str] | None,
    cells: Callable[[Any], dict[str, Any]],
    source: Path,
    notify: Notify,
) -> Iterator[Write]:
    """JSON lines are written as they come, and a table at the end."""

    def copied(row: Row) -> dict[str, Any]:
        fields = row.source or {}
        return fields if kept is None else {name: fields.get(name) for name in kept}

    def write_line(row: Row, result: Any, error: str | None) -> None:
        ids = {name: _finite(x) for name, x in copied(row).items()}
        outcome = {"error": error} if error else {"result": result}
        line = json.dumps({"row": row.number, **ids, **outcome}, default=to_json)
        file.write(f"{line}\n".encode())
        if is_watched:
            file.flush()

    if kind == "jsonl":
        with _open(output, "wb") as file:
            is_watched = file.isatty()
            yield write_line
            file.flush()
        return

    with _open(output, "ab"):  # a path that cannot be written shows now, and no file is emptied
        # Beside the output, as the usual temporary folder may be in memory.
        folder = output.resolve().parent if output and output.is_file() else None
    with TemporaryFile(dir=folder) as spool:
        table = Table(spool)
        yield lambda row, result, error: table.add(
            copied(row), {} if error else cells(result), error
        )
        with _open(output, "wb") as file:
            write_table(kind, table, file, source, notify)
            file.flush()


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, which Parquet can hold."""
    if isinstance(value, dict):
        return {name: _finite(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    if not isinstance(value, float) or math.isfinite(value):
        return value
    return None if math.isnan(value) else str(value)


def _open(path: Path | None, mode: str) -> AbstractContextManager[IO[bytes]]:
    return nullcontext(sys.stdout.buffer) if path is None else path.open(mode)
