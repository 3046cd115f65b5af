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
_TOO_FEW = "there are too few distinct examples to hold some out; add more, or give --dev"


def hold_out(
    name: str, examples: Sequence[Example], documents: Sequence[Hashable]
) -> tuple[list[Example], list[Example]]:
    """About a tenth, whatever the seed: by label, and never splitting a document or a repeat."""
    reader = task_type(name).reader_type
    by_document = reader.keeps_documents and len(set(documents)) >= _ENOUGH_DOCUMENTS
    share = min(_DEV_SHARE, _MAX_DEV_EXAMPLES / len(examples))
    held: set[int] = set()
    for stratum in _shuffled_strata(name, examples, documents if by_document else None):
        count = min(max(round(share * len(stratum)), 1), len(stratum) - 1)  # one stays to train on
        held.update(index for group in stratum[:count] for index in group)
    if not held:
        raise DataError(_TOO_FEW)
    return (
        [example for index, example in enumerate(examples) if index not in held],
        [example for index, example in enumerate(examples) if index in held],
    )


def split_folds(name: str, examples: Sequence[Example], count: int) -> list[list[int]]:
    """Places, in up to `count` parts, each with its share of a label. Repeats stay together."""
    strata = _shuffled_strata(name, examples, None)
    if all(len(stratum) < 2 for stratum in strata):
        raise DataError(_TOO_FEW)
    groups = [group for stratum in strata for group in stratum]
    parts = (groups[first::count] for first in range(min(count, len(groups))))
    return [sorted(index for group in part for index in group) for part in parts]


def _shuffled_strata(
    name: str, examples: Sequence[Example], documents: Sequence[Hashable] | None
) -> list[list[list[int]]]:
    """In each stratum, the groups of places that must stay together."""
    reader = task_type(name).reader_type
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, example in enumerate(examples):
        document = documents[index] if documents else None
        groups[reader.split_key(example) if document is None else document].append(index)
    strata: dict[Hashable, list[list[int]]] = defaultdict(list)
    for group in groups.values():
        strata[reader.stratum([examples[index] for index in group])].append(group)
    chance = random.Random(0)
    for stratum in strata.values():
        chance.shuffle(stratum)
    return list(strata.values())
