"""The dev part of a training file that comes with none."""

import random
from collections import defaultdict
from collections.abc import Hashable, Sequence

from .base import Example
from .errors import DataError
from .registry import task_type

_DEV_SHARE = 0.1
_MAX_DEV_EXAMPLES = 5000
_ENOUGH_DOCUMENTS = 5  # with fewer, a whole one would be too much to hold out


def hold_out(
    name: str, examples: Sequence[Example], documents: Sequence[Hashable]
) -> tuple[list[Example], list[Example]]:
    """About a tenth, whatever the seed: by label, and never splitting a document or a repeat."""
    reader = task_type(name).reader_type
    by_document = reader.keeps_documents and len(set(documents)) >= _ENOUGH_DOCUMENTS
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, (example, document) in enumerate(zip(examples, documents, strict=True)):
        text = reader.split_key(example)
        groups[document if by_document and document is not None else text].append(index)
    strata: dict[Hashable, list[list[int]]] = defaultdict(list)
    for group in groups.values():
        strata[reader.stratum([examples[index] for index in group])].append(group)

    share = min(_DEV_SHARE, _MAX_DEV_EXAMPLES / len(examples))
    held: set[int] = set()
    chance = random.Random(0)
    for stratum in strata.values():
        chance.shuffle(stratum)
        count = min(max(round(share * len(stratum)), 1), len(stratum) - 1)  # one stays to train on
        held.update(index for group in stratum[:count] for index in group)
    if not held:
        raise DataError(
            "there are too few distinct examples to hold some out; add more, or give --dev"
        )
    return (
        [example for index, example in enumerate(examples) if index not in held],
        [example for index, example in enumerate(examples) if index in held],
    )
