"""A user's file as inputs to predict on, or as examples to score against."""

import heapq
import random
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from pathlib import Path

from ..base import NO_LABELS, Example
from ..errors import DataError, InputError
from ..settings import TaskSettings
from .choices import split_questions
from .columns import Columns, choose_columns
from .entities import join_sentences
from .formats import read_records
from .gold import LeftOut, check_texts, drop_minus_one, settle
from .label_lists import split_labels
from .options import Notify, ReadOptions, Row
from .rows import rows_of
from .targets import TagError, target_converter
from .tools import read_export

_SAMPLE_SIZE = 500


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

    left_out, any_kept = LeftOut(), False
    try:
        records = read_records(path, settings, options, labelled, check_header, notify)
        records = read_export(records, settings.task, options.label_column, labelled)
        if settings.task == "multiple-choice":
            records = split_questions(records)
        for record in records:
            try:
                if isinstance(record.fields, DataError):
                    raise record.fields
                rows = []
                if not (labelled and record.skipped):
                    rows = rows_of(record, columns_of(tuple(record.fields)), settings)
            except (DataError, InputError) as error:
                rows = [Row(record.number, record.place, DataError(str(error)))]
            if not rows:
                left_out.add(record.skipped or "unlabelled", record.place)
            any_kept |= bool(rows)
            yield from rows
        left_out.report(any_kept, notify)
    except DataError as error:
        raise DataError(f"{path}: {error}") from None


def read_examples(
    path: Path, settings: TaskSettings, options: ReadOptions, notify: Notify
) -> list[Example]:
    if settings.task in ("features", "fill-mask"):
        raise DataError(NO_LABELS)
    rows = read_labelled_rows(path, settings, options, notify)
    return convert_rows(path, rows, settings, notify)[0]


def read_labelled_rows(
    path: Path, settings: TaskSettings, options: ReadOptions, notify: Notify
) -> list[Row]:
    """A whole labelled file. A bad row is an error: a score must describe all of the file."""
    rows = _all_good(path, list(read_rows(path, settings, options, notify, labelled=True)))
    known = getattr(settings, "labels", ())
    try:
        check_texts(rows, settings.task, notify)
        if settings.task == "multi-label":
            lists = split_labels([row.label for row in rows], known, notify)
            rows = [row._replace(label=each) for row, each in zip(rows, lists, strict=True)]
        if settings.task == "classification":
            rows = drop_minus_one(rows, known, notify)
        return settle(rows, settings.task, notify)
    except DataError as error:
        raise DataError(f"{path}: {error}") from None


def convert_rows(
    path: Path, rows: Sequence[Row], settings: TaskSettings, notify: Notify
) -> tuple[list[Example], list[str | None]]:
    """Rows to examples, whose targets are in terms of the model's labels; and their documents."""
    place = str(path)
    examples = []
    try:
        convert = target_converter(settings, [row.label for row in rows], notify)
        for row in rows:
            place = f"{path}, {row.place}"
            examples.append(Example(row.input, convert(row.label), place))
    except DataError as error:
        if isinstance(error, TagError) and row.lines:
            place = f"{path}, line {row.lines[error.word]}"
        raise DataError(f"{place}: {error}") from None
    documents = [row.document for row in rows]
    if not getattr(settings, "document_context", False) or set(documents) == {None}:
        return examples, documents

    groups = [list(run) for _, run in groupby(range(len(rows)), documents.__getitem__)]
    notify(f"{len(rows):,} sentences are read as {len(groups):,} documents")
    joined = [join_sentences([examples[at] for at in group]) for group in groups]
    return joined, [documents[group[0]] for group in groups]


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
