"""Which format a file is in, and its records."""

from collections.abc import Iterator
from pathlib import Path

from ..errors import DataError
from ..settings import TaskSettings
from .aligned import read_aligned, split_aligned
from .columns import choose_columns
from .conll import looks_like_conll, read_conll
from .json_files import is_json_lines, read_json, read_json_lines
from .lines import Lines, binary_format, check_decoded, open_lines
from .options import Format, Notify, ReadOptions, Record
from .parquet import read_parquet
from .tables import CheckHeader, read_table
from .workbooks import read_workbook, split_sheet

_SUFFIXES: dict[str, Format] = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".conll": "conll",
}


def read_records(
    path: Path,
    settings: TaskSettings,
    options: ReadOptions,
    labelled: bool,
    check_header: CheckHeader,
    notify: Notify,
) -> Iterator[Record]:
    if settings.task == "generation" and (aligned := split_aligned(path)):
        yield from read_aligned(aligned, options.encoding, notify)
        return
    checker = check_header if options.header else None
    file, sheet = split_sheet(path)
    binary = binary_format(file)
    if binary == "Parquet":
        yield from read_parquet(file, check_header)
        return
    if binary:
        yield from read_workbook(file, sheet, checker, notify)
        return
    with open_lines(path, options.encoding, notify) as lines:
        if not any(line.strip() for line in lines.head):
            if any(line.strip() for line in lines):
                raise DataError("it begins with hundreds of blank lines; remove them")
            return
        kind = options.format or _detect(path, lines.head, settings, options, labelled)
        if kind in ("csv", "tsv"):
            yield from read_table(lines, "," if kind == "csv" else "\t", checker, notify)
        else:
            yield from _READERS[kind](lines)


def _detect(
    path: Path, head: list[str], settings: TaskSettings, options: ReadOptions, labelled: bool
) -> Format:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    first = next(line for line in head if line.strip()).strip()
    if settings.task == "ner" and suffix != ".csv" and looks_like_conll(head):
        return "conll"
    is_array = first == "[" or first.startswith('[{"')  # often saved as .jsonl by mistake
    if suffix in _SUFFIXES and not is_array:
        return _SUFFIXES[suffix]
    if suffix == ".json" or is_array or first == "{" or first.startswith('{"'):
        return "jsonl" if is_json_lines(head) else "json"
    needs_columns = labelled or settings.task in ("qa", "multiple-choice") or options.text_column
    if needs_columns or _is_header(first, settings):
        return "tsv" if "\t" in first else "csv"
    return "text"


def _is_header(line: str, settings: TaskSettings) -> bool:
    """Stricter than for a .csv file, since a line of prose also has commas."""
    names = line.split("\t" if "\t" in line else ",")
    try:
        choose_columns(names, settings, ReadOptions(), labelled=False)
    except DataError:
        return False
    return len(names) > 1 and not any(name.startswith(" ") for name in names)


def _read_text(lines: Lines) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                check_decoded(line)
                yield Record(number, f"line {number}", {"text": line.rstrip("\r\n")})
            except DataError as error:
                yield Record(number, f"line {number}", error)


_READERS = {"jsonl": read_json_lines, "json": read_json, "conll": read_conll, "text": _read_text}
