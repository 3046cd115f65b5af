"""Labels as a file spells them, to the targets that a task scores against."""

import math
import re
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

from ..errors import DataError, InputError, quote, quote_all
from ..ner import TaggedWords
from ..qa import Gold
from ..settings import NerSettings, TaskSettings
from ..tags import OUTSIDE, chunk_tags, detect_scheme, split_tag
from ..validation import check_text
from .cells import as_index, fold_label, is_strings, unpack_json
from .choices import choice_converter
from .entities import Tagged
from .options import Notify

Convert = Callable[[Any], Any]


def target_converter(settings: TaskSettings, values: Sequence[Any], notify: Notify) -> Convert:
    """It sees all of a file's values first, so that one spelling holds for the whole file."""
    if settings.task == "qa":
        return _gold_answers
    if isinstance(settings, NerSettings):
        _check_tags(values, settings, notify)
        return lambda value: _tagged_words(value, settings.labels)
    if settings.task == "generation":
        return _references
    if settings.task == "regression":
        return _number
    if settings.task == "multiple-choice":
        return choice_converter(values, notify)
    labels: tuple[str, ...] = getattr(settings, "labels", ())
    if settings.task == "classification":
        return _label_converter(labels, values, notify)

    if all(isinstance(value, dict) for value in values):
        by_name = _label_converter(labels, labels, notify)  # a column's name is never a position
        return lambda value: set(map(by_name, _raised_flags(value)))
    rows = [label_list(value, labels) for value in values]
    if all(len(row) == len(labels) and all(as_index(v) in (0, 1) for v in row) for row in rows):
        return lambda value: {
            label
            for label, on in zip(labels, label_list(value, labels), strict=True)
            if as_index(on)
        }
    convert = _label_converter(labels, [item for row in rows for item in row], notify)
    return lambda value: {convert(item) for item in label_list(value, labels)}


def _label_converter(labels: Sequence[str], values: Sequence[Any], notify: Notify) -> Convert:
    by_name = {fold_label(label): label for label in labels}
    by_position = not any(fold_label(value) in by_name for value in values)

    def convert(value: Any) -> str:
        if value in labels:
            return str(value)
        if fold_label(value) in by_name:
            return by_name[fold_label(value)]
        if by_position and (index := as_index(value)) is not None and index < len(labels):
            return labels[index]
        raise DataError(
            f"{quote(value)} is not one of the model's labels; use the names {quote_all(labels)} "
            f"throughout, or their positions 0 to {len(labels) - 1}"
        )

    if by_position and any(as_index(value) is not None for value in values):
        notify(f"labels are read as positions, from 0, in {quote_all(labels)}")
    return convert


def _raised_flags(flags: dict[str, Any]) -> list[str]:
    """The names of the 0/1 columns that hold 1. An empty cell is 0."""
    for name, value in flags.items():
        if as_index(value or 0) not in (0, 1):
            raise DataError(
                f"the column {quote(name)} holds {quote(value)}, not 0 or 1; list the labels' "
                "columns with --label-column, as in 'first,second'"
            )
    return [name for name, value in flags.items() if as_index(value)]


def label_list(value: Any, labels: Sequence[str]) -> list[Any]:
    if isinstance(value, list):
        return value
    if value in labels:  # a name may hold a separator
        return [value]
    text = "" if value is None else str(value).strip().removeprefix("[").removesuffix("]")
    return [item for part in re.split("[,;|]", text) if (item := part.strip(" '\""))]


def _number(value: Any) -> float:
    text = str(value).strip().replace("\u2212", "-")
    if not re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):  # 1,234 could be either
        text = text.replace(",", ".")
    try:
        if math.isfinite(number := float(text)):
            return number
    except ValueError:
        pass
    raise DataError(f"{quote(value)} is not a plain number; write it like 3.25 or 1200")


def _references(value: Any) -> list[str]:
    value = unpack_json(value) if isinstance(value, str) and value.startswith("[") else value
    texts = [each for each in (value if isinstance(value, list) else [value]) if each is not None]
    if not is_strings(texts) or not any(text.strip() for text in texts):
        raise DataError(f"the target is {quote(value)}; give a text, or a list of texts")
    try:
        return [check_text(text, "the target").strip() for text in texts if text.strip()]
    except InputError as error:
        raise DataError(str(error)) from None


def _gold_answers(value: Any) -> list[Gold]:
    """From SQuAD's list of objects, the datasets library's object of lists, or plain strings."""
    value = unpack_json(value)
    if isinstance(value, dict) and isinstance(texts := value.get("text"), list):
        starts = value.get("answer_start")
        pairs = zip_longest(texts, starts[: len(texts)] if isinstance(starts, list) else [])
        value = [{"text": text, "answer_start": start} for text, start in pairs]
    golds = []
    for item in value if isinstance(value, list) else [] if value is None else [value]:
        fields = item if isinstance(item, dict) else {"text": item}
        text, start = fields.get("text"), fields.get("answer_start")
        if not isinstance(text, str | int | float):
            raise DataError(f"{quote(item)} is not an answer; give a string or a list of strings")
        if str(text).strip():
            golds.append(Gold(str(text), as_index(start)))
    return golds


def _tagged_words(value: Tagged, labels: Sequence[str]) -> TaggedWords:
    for tag in value.tags:
        if tag not in (*labels, OUTSIDE) and split_tag(tag)[1] == tag:
            raise DataError(f"{quote(tag)} is not a tag; write tags like 'O', 'B-PER' and 'I-PER'")
    entities = [chunk for chunk in chunk_tags(value.tags) if chunk.kind != OUTSIDE]
    return TaggedWords(value.word_starts, entities)


def _check_tags(values: Sequence[Tagged], settings: NerSettings, notify: Notify) -> None:
    sentences = [value.tags for value in values]
    known = {split_tag(label)[1] for label in settings.labels} - {OUTSIDE}
    used = {split_tag(tag)[1] for tags in sentences for tag in tags} - {OUTSIDE}
    if used and not used & known:
        raise DataError(
            f"its entity types ({quote_all(sorted(used))}) are none of the model's "
            f"({quote_all(sorted(known))}); rename them, or use another model"
        )
    notify(f"the tag scheme is {detect_scheme(sentences)}")
    if used - known:
        notify(f"the model cannot find {quote_all(sorted(used - known))}: these count as misses")
    inside_words = sum(value.inside_words for value in values)
    if inside_words and not settings.inside_words:
        notify(
            f"{inside_words:,} of the spans start or end inside a word, and the model tags whole "
            "words; check their offsets"
        )
