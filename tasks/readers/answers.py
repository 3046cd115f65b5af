"""Targets that are no label of the model's: a number, reference texts, and a question's answers."""

import math
import re
from itertools import zip_longest
from typing import Any, NamedTuple

from ..errors import DataError, InputError, quote
from ..validation import check_text
from .cells import as_float, as_index, fold_label, is_blank, is_strings
from .printed import unpack

# Thousands that cannot be decimals: 1,234.5 or 1.234,5 or 1 234.
_GROUPED = re.compile(
    r"-?[1-9]\d{0,2}(?P<mark>[,. ])\d{3}(?:(?P=mark)\d{3})*"
    r"(?:(?!(?P=mark))[.,]\d+|(?<= \d{3})|(?<=(?P=mark)\d{3}(?P=mark)\d{3}))"
)


class Gold(NamedTuple):
    """One accepted answer. An example's target is a list of these, empty if there is no answer."""

    text: str
    start: int | None = None  # as the file gives it, unchecked


def read_number(value: Any) -> float:
    text = fold_label(value).replace("\u2212", "-")
    if grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped["mark"], "")
    if not re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):  # 1,234 could be either
        text = text.replace(",", ".")
    if (number := as_float(text)) is not None and math.isfinite(number):
        return number
    raise DataError(f"{quote(value)} is not a plain number; write it like 3.25 or 1200")


def read_references(value: Any) -> list[str]:
    if isinstance(listed := unpack(value), list) and all(
        x is None or type(x) is str for x in listed
    ):
        value = listed  # any other list or object in a cell is a text to be written
    texts = [each for each in (value if isinstance(value, list) else [value]) if each is not None]
    if not is_strings(texts) or not any(text.strip() for text in texts):
        raise DataError(f"the target is {quote(value)}; give a text, or a list of texts")
    try:
        return [check_text(text, "the target").strip() for text in texts if text.strip()]
    except InputError as error:
        raise DataError(str(error)) from None


def read_answers(value: Any) -> list[Gold]:
    """From SQuAD's list of objects, the datasets library's object of lists, or plain strings."""
    value = unpack(value)
    if isinstance(value, str) and re.match(r"""\[?\{["'](text|answer_start)["']:""", value):
        raise DataError(f"{quote(value)} is not a whole list or object; save it as JSON lines")
    if isinstance(value, dict) and isinstance(texts := value.get("text"), list):
        starts = value.get("answer_start")
        pairs = zip_longest(texts, starts[: len(texts)] if isinstance(starts, list) else [])
        value = [{"text": text, "answer_start": start} for text, start in pairs]
    golds = []
    for item in value if isinstance(value, list) else [] if is_blank(value) else [value]:
        fields = item if isinstance(item, dict) else {"text": item}
        text, start = fields.get("text"), fields.get("answer_start")
        if not isinstance(text, str | int | float):
            raise DataError(f"{quote(item)} is not an answer; give a string or a list of strings")
        if str(text).strip():
            golds.append(Gold(str(text), as_index(start)))
    return golds


def fill_answers(value: Any, context: Any) -> Any:
    """Labelling tools give an answer as a span, with or without its text."""
    value = unpack(value)
    if not isinstance(value, list) or not isinstance(context, str):
        return value
    return [_from_span(item, context) if isinstance(item, dict) else item for item in value]


def _from_span(item: dict[str, Any], context: str) -> dict[str, Any]:
    start, end = as_index(item.get("start")), as_index(item.get("end"))
    if start is None or end is None or "answer_start" in item:
        return item
    return {"text": item.get("text", context[start:end]), "answer_start": start}
