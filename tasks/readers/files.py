"""A user's file as inputs to predict on, or as examples to score against."""

import heapq
import random
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from ..base import Example
from ..errors import DataError, InputError
from ..settings import TaskSettings
from ..validation import check_text
from .columns import Columns, choose_columns
from .conll import looks_like_conll, read_conll
from .json_files import is_json_lines, read_json, read_json_lines
from .lines import Lines, check_decoded, open_lines
from .options import Format, Notify, ReadOptions, Record
from .tables import read_table
from .targets import target_converter

_SAMPLE_SIZE = 500
_SUFFIXES: dict[str, Format] = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".conll": "conll",
}


class Row(NamedTuple):
    number: int
    place: str
    input: Any  # in its wire shape, or the DataError that says why it cannot be read
    label: Any = None  # as the file spells it
    document: str | None = None  # the article or document that it comes from, if the file says


def read_rows(
    path: Path,
    settings: TaskSettings,
    options: ReadOptions,
    notify: Notify,
    *,
    labelled: bool = False,
) -> Iterator[Row]:
    """Stream a file. A bad row carries its error; only a fault of the whole file is raised."""

    @lru_cache(maxsize=64)
    def columns_of(names: tuple[str, ...]) -> Columns:
        return choose_columns(names, settings, options, labelled)

    def check_header(names: Sequence[str]) -> None:
        notify(columns_of(tuple(names)).describe())

    try:
        with open_lines(path, options.encoding) as lines:
            if not any(line.strip() for line in lines.head):
                if any(line.strip() for line in lines):
                    raise DataError("it begins with hundreds of blank lines; remove them")
                return
            kind = options.format or _detect(path, lines.head, settings, options, labelled)
            if kind in ("csv", "tsv"):
                delimiter = "," if kind == "csv" else "\t"
                checker = check_header if options.header else None
                records = read_table(lines, delimiter, checker, notify)
            else:
                records = _READERS[kind](lines)
            for number, place, fields in records:
                try:
                    if isinstance(fields, DataError):
                        raise fields
                    item, label = _pick(fields, columns_of(tuple(fields)), settings)
                    document = fields.get("document", fields.get("title"))
                    yield Row(
                        number, place, item, label, None if document is None else str(document)
                    )
                except (DataError, InputError) as error:
                    yield Row(number, place, DataError(str(error)))
    except DataError as error:
        raise DataError(f"{path}: {error}") from None


def read_examples(
    path: Path, settings: TaskSettings, options: ReadOptions, notify: Notify
) -> list[Example]:
    return convert_rows(path, read_labelled_rows(path, settings, options, notify), settings, notify)


def read_labelled_rows(
    path: Path, settings: TaskSettings, options: ReadOptions, notify: Notify
) -> list[Row]:
    """A whole labelled file. A bad row is an error: a score must describe all of the file."""
    return _all_good(path, list(read_rows(path, settings, options, notify, labelled=True)))


def convert_rows(
    path: Path, rows: Sequence[Row], settings: TaskSettings, notify: Notify
) -> list[Example]:
    """Rows to examples, whose targets are in terms of the model's labels."""
    place = str(path)
    examples = []
    try:
        convert = target_converter(settings, [row.label for row in rows], notify)
        for row in rows:
            place = f"{path}, {row.place}"
            examples.append(Example(row.input, convert(row.label), place))
    except DataError as error:
        raise DataError(f"{place}: {error}") from None
    return examples


def sample_inputs(
    path: Path, settings: TaskSettings, options: ReadOptions, notify: Notify
) -> list[Example]:
    """A seeded sample from a file of any size, as examples with no target."""
    chance = random.Random(0)
    rows = read_rows(path, settings, options, notify)
    sample = heapq.nsmallest(_SAMPLE_SIZE, rows, key=lambda _: chance.random())
    return [Example(row.input, None, f"{path}, {row.place}") for row in _all_good(path, sample)]


def _all_good(path: Path, rows: list[Row]) -> list[Row]:
    if not rows:
        raise DataError(f"{path} holds no examples; check the path")
    for row in rows:
        if isinstance(row.input, DataError):
            raise DataError(f"{path}, {row.place}: {row.input}")
    return rows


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
    if labelled or settings.task == "qa" or options.text_column or _is_header(first, settings):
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


def _pick(fields: dict[str, Any], columns: Columns, settings: TaskSettings) -> tuple[Any, Any]:
    """A record's input, and its label."""
    texts = [fields[name] for name in columns.inputs]
    labels = [fields[name] for name in columns.targets]
    label = labels[0] if len(labels) == 1 else labels
    if settings.task == "qa":
        return {"question": texts[0], "context": texts[1]}, label
    if settings.task == "ner":
        # Words become a text, so that scoring takes the same path as a request.
        words = texts[0]
        is_split = isinstance(words, list)
        text = " ".join(check_text(word, "a word") for word in words) if is_split else words
        return text, (words, label)
    if len(texts) == 2:
        return {"text": texts[0], "text_pair": texts[1]}, label
    return check_text(texts[0], "the text"), label
