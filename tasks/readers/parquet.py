"""Parquet files, streamed. Numbered labels get the names that the datasets library saved."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import DataError
from .options import Record
from .tables import CheckHeader, check_distinct

_BATCH_ROWS = 1024


def read_parquet(path: Path, check_header: CheckHeader) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as raw, pyarrow.parquet.ParquetFile(raw) as file:
            check_distinct(file.schema_arrow.names)
            check_header(file.schema_arrow.names)
            label_names = _label_names(file.schema_arrow.metadata or {})
            rows = (row for batch in file.iter_batches(_BATCH_ROWS) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                fields = {name: _named(row[name], label_names.get(name, [])) for name in row}
                yield Record(number, f"row {number}", fields)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise DataError(f"it is not whole Parquet ({error}); save or download it again") from None


def _label_names(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    names = {}
    with suppress(KeyError, ValueError, TypeError, AttributeError):  # another writer's file
        for column, feature in json.loads(metadata[b"huggingface"])["info"]["features"].items():
            inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if inner.get("_type") == "ClassLabel":
                names[column] = inner["names"]
    return names


def _named(value: Any, names: list[str]) -> Any:
    if names and isinstance(value, list):
        return [_named(item, names) for item in value]
    return names[value] if type(value) is int and 0 <= value < len(names) else value
