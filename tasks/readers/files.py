"""A user's file as inputs to predict on, or as examples to score against."""

import heapq
import random
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from ..base import NO_LABELS, Example
from ..errors import DataError, InputError
from ..settings import TaskSettings
from ..validation import check_text
from .cells import unpack_json
from .choices import Answered, read_choices, split_questions
from .columns import Columns, choose_columns
from .entities import join_sentences, read_spans, read_tags
from .formats import read_records
from .options import Notify, ReadOptions
from .targets import target_converter

_SAMPLE_SIZE = 500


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

    records = read_records(path, settings, options, labelled, check_header, notify)
    if settings.task == "multiple-choice":
        records = split_questions(records)
    try:
        for number, place, fields in records:
            try:
                if isinstance(fields, DataError):
                    raise fields
                item, label = _pick(fields, columns_of(tuple(fields)), settings)
                document = fields.get("document", fields.get("title"))
                yield Row(number, place, item, label, None if document is None else str(document))
            except (DataError, InputError) as error:
                yield Row(number, place, DataError(str(error)))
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
    return _all_good(path, list(read_rows(path, settings, options, notify, labelled=True)))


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


def _pick(fields: dict[str, Any], columns: Columns, settings: TaskSettings) -> tuple[Any, Any]:
    """A record's input, and its label."""
    texts = [fields[name] for name in columns.inputs]
    labels = {name: fields[name] for name in columns.targets}
    label = labels[columns.targets[0]] if len(labels) == 1 else labels
    if settings.task == "qa":
        return {"question": texts[0], "context": texts[1]}, label
    if settings.task == "multiple-choice":
        choices = read_choices([fields[name] for name in columns.choices])
        item = {"context": "", **dict(zip(("context", "question"), texts, strict=False))}
        return item | {"choices": choices}, Answered(choices, label)
    if settings.task == "generation":  # a source may be a list of sentences or turns
        parts = [part for text in texts for part in (text if isinstance(text, list) else [text])]
        source = " ".join(check_text(part, "the source") for part in parts)
        return source, list(labels.values()) if len(labels) > 1 else label
    if settings.task == "ner":
        words = unpack_json(texts[0])
        if not isinstance(words, list):
            text = check_text(texts[0], "the text")
            return text, read_spans(text, label) if labels else None
        # Words become a text, so that scoring takes the same path as a request.
        text = " ".join(check_text(word, "a word") for word in words)
        return text, read_tags(words, label) if labels else None
    if len(texts) == 2:
        return {"text": texts[0], "text_pair": texts[1]}, label
    return check_text(texts[0], "the text"), label
