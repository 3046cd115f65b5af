"""Single values, as people and programs spell them."""

import json
import re
from contextlib import suppress
from typing import Any

_BOOLEANS = {"false": 0, "true": 1, "no": 0, "yes": 1}


def fold_label(value: Any) -> str:
    return str(value).strip().casefold().removesuffix(".0")


def as_index(value: Any) -> int | None:
    text = fold_label(value)
    return int(text) if re.fullmatch("[0-9]{1,9}", text) else _BOOLEANS.get(text)


def unpack_json(value: Any) -> Any:
    """A list or an object that a table had to hold as text. Anything else is unchanged."""
    if isinstance(value, str) and value.startswith(('["', "[{", "[[", "[]", '{"')):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def is_strings(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)
