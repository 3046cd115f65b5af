"""A record's fields as a task's input and its label."""

from collections.abc import Sequence
from typing import Any

from ..errors import quote
from ..settings import TaskSettings
from ..validation import check_text
from .answers import fill_answers
from .cells import as_index, is_blank, is_strings
from .choices import Answered, read_choices
from .columns import Columns
from .entities import read_entities, read_tags
from .limits import check_length
from .options import Record, Row
from .printed import unpack
from .tools import RESPONSES, submitted

_ONE_LABEL_TASKS = ("classification", "regression", "multiple-choice")


def rows_of(record: Record, columns: Columns, settings: TaskSettings) -> list[Row]:
    """One for each label that the record was given: none if it is still to be labelled."""
    fields, item = record.fields, record.item
    assert isinstance(fields, dict)
    for name in (*columns.inputs, *columns.targets, *columns.choices):
        if isinstance(fields[name], str):
            check_length(len(fields[name]), f"the cell under {quote(name)}")

    labels: list[Any] = [{name: fields[name] for name in columns.targets}]
    if len(columns.targets) == 1:
        [name] = columns.targets
        labels = [fields[name]]
        if name.endswith(RESPONSES):
            labels, item = submitted(fields, name), record.number
        if settings.task == "multi-label" and item is not None:  # a tool lists several
            labels = [[x] if isinstance(unpack(x), str) and x.strip() else x for x in labels]
        if settings.task in _ONE_LABEL_TASKS:
            labels = [_only_label(label, getattr(settings, "labels", ())) for label in labels]
        if settings.task in (*_ONE_LABEL_TASKS, "generation"):
            is_export = item is not None or "Comments" in fields  # doccano adds that column
            labels = [x for x in labels if not _is_unlabelled(name, x, is_export)]

    document = fields.get("document", fields.get("title"))
    origin = None if document is None else str(document)
    row = Row(record.number, record.place, None, None, origin, item, record.lines)
    picked = (_pick(fields, label, columns, settings) for label in labels)
    return [row._replace(input=given, label=label) for given, label in picked]


def _is_unlabelled(column: str, label: Any, is_export: bool) -> bool:
    """In a file that no tool wrote, an empty cell may be a slip, and is an error."""
    if (column, label) == ("gold_label", "-"):  # SNLI's annotators did not agree
        return True
    return is_blank(label) if is_export else label == []


def _only_label(value: Any, known: Sequence[str]) -> Any:
    """Tools write one label as a list of one, and spaCy as a 0 or 1 under every label."""
    label = value if value in known else unpack(value)
    if isinstance(label, dict) and all(as_index(flag) in (0, 1) for flag in label.values()):
        label = [name for name, flag in label.items() if as_index(flag)]
    return label[0] if isinstance(label, list) and len(label) == 1 else label


def _pick(
    fields: dict[str, Any], label: Any, columns: Columns, settings: TaskSettings
) -> tuple[Any, Any]:
    texts = [fields[name] for name in columns.inputs]
    if settings.task == "qa":
        return {"question": texts[0], "context": texts[1]}, fill_answers(label, texts[1])
    if settings.task == "multiple-choice":
        choices = read_choices([fields[name] for name in columns.choices])
        item = {"context": "", **dict(zip(("context", "question"), texts, strict=False))}
        return item | {"choices": choices}, Answered(choices, label)
    if settings.task == "generation":
        source = " ".join(check_text(part, "the source") for x in texts for part in _parts(x))
        return source, list(label.values()) if len(columns.targets) > 1 else label
    if settings.task == "ner":
        words, known = unpack(texts[0]), getattr(settings, "labels", ())
        if not isinstance(words, list):
            text = check_text(texts[0], "the text")
            return text, read_entities(text, label, known) if columns.targets else None
        # Words become a text, so that scoring takes the same path as a request.
        text = " ".join(check_text(word, "a word") for word in words)
        return text, read_tags(words, label, known) if columns.targets else None
    if len(texts) == 2:
        return {"text": texts[0], "text_pair": texts[1]}, label
    return check_text(texts[0], "the text"), label


def _parts(source: Any) -> list[Any]:
    """A source may be a list of sentences or turns."""
    parts = unpack(source)
    return parts if isinstance(source, list) or (parts and is_strings(parts)) else [source]
