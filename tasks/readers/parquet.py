"""Parquet files, streamed. Numbered labels get the names that the datasets library saved."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import DataError
from .limits import MAX_NESTING, check_expansion, check_width, too_deep
from .options import Record
from .tables import CheckHeader, check_distinct

_BATCH_ROWS = 1024


def read_parquet(path: Path, check_header: CheckHeader) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as raw:
            metadata = pyarrow.parquet.read_metadata(raw)
            stored = path.stat().st_size
            _check_metadata(metadata, stored)
            # As dictionaries, repeated texts can be measured before they are written out.
            leaves = [metadata.schema.column(at).path for at in range(metadata.num_columns)]
            file = pyarrow.parquet.ParquetFile(raw, metadata=metadata, read_dictionary=leaves)
            check_distinct(file.schema_arrow.names)
            check_header(file.schema_arrow.names)
            label_names = _label_names(file.schema_arrow.metadata or {})
            for number, row in enumerate(_rows(file, stored), 1):
                fields = {name: _named(row[name], label_names.get(name, [])) for name in row}
                yield Record(number, f"row {number}", fields)
    except (pyarrow.ArrowException, OSError, UnicodeError, OverflowError) as error:
        raise DataError(f"it is not whole Parquet ({error}); save or download it again") from None


def _check_metadata(metadata: Any, stored_bytes: int) -> None:
    check_width(metadata.num_columns)
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = (group.column(at) for group in groups for at in range(group.num_columns))
    # A run of equal values takes no room in the file, and at least a byte each when it is read.
    check_expansion(sum(max(x.total_uncompressed_size, x.num_values) for x in chunks), stored_bytes)


def _rows(file: Any, stored_bytes: int) -> Iterator[dict[str, Any]]:
    expanded = 0
    for group in range(file.num_row_groups):  # nested dictionaries cannot span two
        for batch in file.iter_batches(_BATCH_ROWS, [group]):
            expanded += sum(_expanded_bytes(column, 1) for column in batch.columns)
            check_expansion(expanded, stored_bytes)
            yield from batch.to_pylist()


def _expanded_bytes(array: Any, depth: int) -> int:
    import pyarrow
    import pyarrow.compute

    if isinstance(array, pyarrow.ExtensionArray):
        array = array.storage
    if isinstance(array, pyarrow.DictionaryArray):
        lengths = pyarrow.compute.binary_length(array.dictionary).take(array.indices)
        return int(pyarrow.compute.sum(lengths).as_py() or 0)
    if not array.type.num_fields:
        return len(array)
    if depth == MAX_NESTING:
        raise too_deep()
    parts = array.flatten() if isinstance(array, pyarrow.StructArray) else [array.values]
    return sum(_expanded_bytes(part, depth + 1) for part in parts)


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
    if names and value == -1:  # the library's mark for no label
        return []
    return names[value] if type(value) is int and 0 <= value < len(names) else value
