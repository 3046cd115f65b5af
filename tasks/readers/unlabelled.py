"""Splits a user's unlabelled texts into a part to train on and a part to compare models on."""

import heapq
import math
import random
from collections.abc import Sequence
from itertools import count

from ...common.errors import DataError, Notify
from ...common.wording import option
from ...data.readers.cells import is_blank
from ...data.readers.options import ReadOptions, Row
from ...data.sources import Source, place_in
from ..base import AnyTask, Example
from ..registry import reader_for
from ..search.agreement import by_query
from ..settings import TaskSettings
from ..text.near_duplicates import near_duplicate_groups
from .files import input_of, read_rows

MAX_TEXTS = 100_000
MIN_TEXTS = 20
_HELD_SHARE, _MAX_HELD_OUT = 0.1, 500
#: A tenth of this many texts is about the fewest that can show a first stage to be accurate.
MIN_UNRELATED_TEXTS = 1000
_MAX_HELD_GROUPS = 2000
_HELD_QUERY_SHARE, _MAX_HELD_QUERIES = 0.2, 150
_MIN_QUERIES, _MIN_PASSAGES = 10, 4  # a query with fewer passages is hardly a ranking


def read_texts(
    source: Source,
    settings: TaskSettings,
    options: ReadOptions,
    dev: Sequence[Example],
    notify: Notify,
) -> list[Example]:
    """Return a file's distinct texts, without those that are in `dev`."""
    key, rows = reader_for(settings).split_key, sample_rows(source, settings, options, notify)
    texts = [Example(row.input, None, place_in(source, row.place)) for row in rows]
    in_dev = set(map(key, dev))
    distinct = {repr(each.input): each for each in texts if not is_blank(each.input)}
    kept = [each for each in distinct.values() if key(each) not in in_dev]
    if left_out := len(texts) - len(distinct):
        notify(f"{left_out:,} of the texts are empty or repeats, and are left out")
    if shared := len(distinct) - len(kept):
        notify(f"{shared:,} of the texts are also in {option('dev')}, and are left out")

    if (total := len(set(map(key, kept)))) < MIN_TEXTS:
        raise DataError(
            f"{source} has {total} distinct texts to use, and {MIN_TEXTS} are needed; "
            "give more, best some thousands that are like your traffic"
        )
    return kept


def split_texts(
    texts: Sequence[Example], settings: TaskSettings
) -> tuple[list[Example], list[Example]]:
    """Return texts to train on, and shuffled ones to hold out."""
    key = reader_for(settings).split_key
    groups = list(dict.fromkeys(map(key, texts)))
    rng, share = random.Random(0), min(_HELD_SHARE, _MAX_HELD_OUT / len(texts))
    held = set(rng.sample(groups, math.ceil(share * len(groups))))
    held_out = [each for each in texts if key(each) in held]
    rng.shuffle(held_out)
    return [each for each in texts if key(each) not in held], held_out


def split_unrelated(
    texts: Sequence[Example], task: AnyTask
) -> tuple[list[Example], list[Example]] | None:
    """Split so that no held-out text has a near-duplicate, or return None if too few are unrelated.

    A held-out group is represented by its longest text, so that the texts are independent trials.
    Pairs and long texts, which never stop early, are held out too but do not count as enough.
    """
    parameters = task.parameters_type()
    encoded = [task.encode(each.input, parameters) for each in texts]
    groups = near_duplicate_groups([each.windows[0] for each in encoded])
    single = (first for first, *_ in groups if isinstance(texts[first].input, str))
    if sum(len(encoded[at].windows) == 1 for at in single) < MIN_UNRELATED_TEXTS:
        return None
    held = random.Random(0).sample(groups, min(round(_HELD_SHARE * len(groups)), _MAX_HELD_GROUPS))
    learned = _without(texts, {at for group in held for at in group})
    return learned, [texts[first] for first, *_ in held]


def split_queries(texts: Sequence[Example]) -> tuple[list[Example], list[Example]] | None:
    """Hold out whole rankings of a reranker's pairs, or return None if too few queries have one."""
    pairs = [each for each in texts if not isinstance(each.input, str)]
    rankings = [x for x in by_query([each.input for each in pairs]) if len(x) >= _MIN_PASSAGES]
    if len(rankings) < _MIN_QUERIES or len(pairs) < len(texts):
        return None
    count = min(round(_HELD_QUERY_SHARE * len(rankings)), _MAX_HELD_QUERIES)
    held = [at for ranking in random.Random(0).sample(rankings, count) for at in ranking]
    return _without(texts, set(held)), [texts[at] for at in held]


def _without(texts: Sequence[Example], indices: set[int]) -> list[Example]:
    return [each for at, each in enumerate(texts) if at not in indices]


def sample_rows(
    source: Source, settings: TaskSettings, options: ReadOptions, notify: Notify
) -> list[Row]:
    """Return a random sample of a file's rows, in its order and in bounded memory.

    A row with no text has the input "", so that the caller counts it among those it leaves out.
    """
    rng, numbers = random.Random(0), count()
    rows = read_rows(source, settings, options, notify)
    numbered = ((next(numbers), x._replace(input=input_of(source, x), source=None)) for x in rows)
    sample = heapq.nsmallest(MAX_TEXTS, numbered, key=lambda _: rng.random())
    if (total := next(numbers)) > MAX_TEXTS:
        notify(f"A random {MAX_TEXTS:,} of the {total:,} texts are used")
    return [row for _, row in sorted(sample, key=lambda each: each[0])]
