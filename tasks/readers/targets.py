"""Labels as a file spells them, to the targets that a task scores against."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from ..errors import DataError, quote, quote_all
from ..ner import TaggedWords
from ..settings import NerSettings, TaskSettings
from ..text.tags import OUTSIDE, chunk_tags, detect_scheme, split_tag
from .answers import read_answers, read_number, read_references
from .cells import as_float, as_index, fold_label
from .choices import choice_converter
from .entities import Tagged
from .options import Notify

Convert = Callable[[Any], Any]


class TagError(DataError):
    def __init__(self, tag: str, word: int) -> None:
        super().__init__(f"{quote(tag)} is not a tag; write tags like 'O', 'B-PER' and 'I-PER'")
        self.word = word  # its index in the sentence


def target_converter(settings: TaskSettings, values: Sequence[Any], notify: Notify) -> Convert:
    """It sees all of a file's values first, so that one spelling holds for the whole file."""
    if settings.task == "qa":
        return read_answers
    if isinstance(settings, NerSettings):
        _check_tags(values, settings, notify)
        allowed = {*settings.labels, OUTSIDE, *_bare_types(values)}
        return lambda value: _tagged_words(value, allowed)
    if settings.task == "generation":
        return read_references
    if settings.task == "regression":
        return read_number
    if settings.task == "multiple-choice":
        return choice_converter(values, notify)
    labels: tuple[str, ...] = getattr(settings, "labels", ())
    if settings.task == "classification":
        return _label_converter(labels, values, notify)

    if all(isinstance(value, dict) for value in values):
        by_name = _label_converter(labels, labels, notify)  # a column's name is never a position
        return lambda value: set(map(by_name, _raised_flags(value)))
    if any(isinstance(value, dict) for value in values):
        raise DataError("some labels are objects and some are not; write them all as lists")
    if all(len(row) == len(labels) and all(as_index(v) in (0, 1) for v in row) for row in values):
        return lambda value: {x for x, on in zip(labels, value, strict=True) if as_index(on)}
    convert = _label_converter(labels, [item for row in values for item in row], notify)
    return lambda value: set(map(convert, value))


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

    _note_merges(by_name, [x for x in dict.fromkeys(map(str, values)) if x not in labels], notify)
    if by_position and any(as_index(value) is not None for value in values):
        notify(f"labels are read as positions, from 0, in {quote_all(labels)}")
    return convert


def _note_merges(by_name: dict[str, str], spellings: Sequence[str], notify: Notify) -> None:
    merged: dict[str, list[str]] = {}
    for spelling in spellings:
        if label := by_name.get(fold_label(spelling)):
            merged.setdefault(label, []).append(spelling)
    if merged:
        parts = [f"{quote_all(others, most=5)} as {quote(x)}" for x, others in merged.items()]
        notify(f"other spellings of labels are read: {'; '.join(parts)}")
    if dotted := [by_name[x] for x in by_name if x.endswith(".") and x[:-1] in by_name]:
        notify(f"{quote_all(dotted)} and the same without the full stop are different labels")


def _raised_flags(flags: dict[str, Any]) -> list[str]:
    """The names of the 0/1 columns that hold 1. An empty cell is 0."""
    for name, value in flags.items():
        if _flag(value) not in (0, 1):
            raise DataError(
                f"the column {quote(name)} holds {quote(value)}, not 0 or 1; list the labels' "
                "columns with --label-column, as in 'first,second'"
            )
    return [name for name, value in flags.items() if _flag(value)]


def _flag(value: Any) -> float | None:
    index = as_index(value or 0)
    return as_float(value) if index is None else index


def _bare_types(values: Sequence[Tagged]) -> set[str]:
    """The types of a file that tags words with O or a type alone, as Stanford's tools do."""
    tags = {tag for value in values for tag in value.tags}
    is_bare = OUTSIDE in tags and all(split_tag(x)[1] == x and x[:1].isalpha() for x in tags)
    return tags - {OUTSIDE} if is_bare else set()


def _tagged_words(value: Tagged, allowed: Collection[str]) -> TaggedWords:
    for word, tag in enumerate(value.tags):
        if tag not in allowed and split_tag(tag)[1] in (tag, ""):
            raise TagError(tag, word)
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
    notify(f"the tag scheme is {'IO' if _bare_types(values) else detect_scheme(sentences)}")
    if used - known:
        notify(f"the model cannot find {quote_all(sorted(used - known))}: these count as misses")
    inside_words = sum(value.inside_words for value in values)
    if inside_words and not settings.inside_words:
        notify(
            f"{inside_words:,} of the spans start or end inside a word, and the model tags whole "
            "words; check their offsets"
        )
