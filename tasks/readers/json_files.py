"""JSON lines, JSON arrays and SQuAD's nested JSON."""

import json
from collections.abc import Iterator
from typing import Any

from ..errors import DataError
from ..validation import kind_of
from .lines import Lines, check_decoded
from .options import Record


def is_json_lines(head: list[str]) -> bool:
    """Whether records stand one to a line, and the file is not one document."""
    filled = [line for line in head if line.strip()]
    for line in filled[:2]:  # the first may be a bad row
        try:
            value = _parse(line)
        except DataError:
            if filled[0].lstrip().startswith("["):
                return False
        else:
            return not (isinstance(value, list) or _is_wrapper(value))
    return False


def read_json_lines(lines: Lines) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                fields = _fields(_parse(line.lstrip("\ufeff")))
            except DataError as error:
                fields = error
            yield Record(number, f"line {number}", fields)


def read_json(lines: Lines) -> Iterator[Record]:
    """A whole document, which unlike the other formats is held in memory."""
    document = _parse("".join(lines))
    if _is_wrapper(document):
        document = document["data"]
    values = document if isinstance(document, list) else [document]
    if any(isinstance(value, dict) and "paragraphs" in value for value in values):
        values = list(_squad_questions(values))
    for number, value in enumerate(values, 1):
        yield Record(number, f"record {number}", _fields(value))


def _squad_questions(articles: list[Any]) -> Iterator[dict[str, Any]]:
    for number, article in enumerate(articles, 1):
        try:
            for paragraph in article["paragraphs"]:
                for question in paragraph["qas"]:
                    unanswerable = question.get("is_impossible") is True
                    yield {
                        **question,
                        **({"answers": []} if unanswerable else {}),
                        "context": paragraph["context"],
                        "document": number,
                    }
        except (KeyError, TypeError, AttributeError) as error:
            raise DataError(
                f"article {number} is not in SQuAD's layout ({error!r}); an article has "
                "'paragraphs', and each of those has a 'context' and a list of 'qas'"
            ) from None


def _is_wrapper(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("data"), list)


def _parse(text: str) -> Any:
    check_decoded(text)
    try:
        return json.loads(text)
    except RecursionError:
        raise DataError("the JSON is nested too deeply; flatten it") from None
    except ValueError as error:
        cause = str(error).replace("line 1 column", "column")
        raise DataError(f"this is not valid JSON ({cause}); correct it") from None


def _fields(value: Any) -> dict[str, Any] | DataError:
    if isinstance(value, str):
        return {"text": value}
    if not isinstance(value, dict):
        return DataError(f"a record must be an object or a string, not {kind_of(value)}")
    inputs = value.get("inputs")  # a request body serves as a record too
    return value | inputs if isinstance(inputs, dict) else value
