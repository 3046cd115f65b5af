"""Defines slices, which are the kinds of input that the gate judges separately.

A mean over short English texts would hide their errors. There are three: long texts, other
languages, and several passages for one query.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations, cycle, islice
from typing import Any

import numpy as np

from ...common.errors import InputError
from ...tasks.base import AnyTask
from ...tasks.gate_rules import Agreement, Samples
from ...tasks.reranking import Reranking
from ...tasks.search.agreement import by_query
from .languages import known_languages
from .samples import builtin_samples

# These bound the time that each slice adds to an export.
_LONG_INPUTS, _LONG_TOKENS = 6, 3000
_MAX_BUILT_IN_WINDOW = 2048  # attention's time grows with the square of a window's length
_RANKED_PAIRS, _RANKED_TOKENS = 200, 8192
_LONG_WINDOW = 256  # tokens; or half of what the model reads, if that is less
_MIN_PASSAGES, _MAX_PASSAGES = 4, 10  # the number of passages for one query
_NEAR_TIE = 0.01  # two passages nearly tie if their logits are within this fraction of the range


@dataclass(frozen=True)
class Slice:
    name: str  # for the names of its checks
    inputs: list[Any]
    parameters: Mapping[str, Any] = field(default_factory=dict)  # added to `scoring_parameters`
    is_ranking: bool = False  # if so, its inputs are pairs, and each query's order is compared


def choose_slices(task: AnyTask, given: Sequence[Any], *, with_builtin: bool) -> list[Slice]:
    """Make the slices from the inputs `given` by the user, plus built-in ones if `with_builtin`."""
    english = builtin_samples("probes")
    long = sorted(given, key=_chars, reverse=True)[: 4 * _LONG_INPUTS]
    pairs = [item for item in given if isinstance(item, Mapping) and item.get("text_pair")]
    ranks = "rerank" in task.abilities and (bool(pairs) or not given)
    rankings, foreign = _user_rankings(pairs) if ranks else [], []
    if with_builtin:
        long += _long_inputs(task, english, ranks)
        rankings += _builtin_rankings(english) if ranks else []
        # A translator's vocabulary also covers its target language, which it may never read.
        foreign = [] if task.head.generates else _foreign_inputs(task, english)

    long = [item for item in long if _has_long_window(task, item)]
    ranked = [{"text": query, "text_pair": x} for query, passages in rankings for x in passages]
    ranked = _within(task, ranked[:_RANKED_PAIRS], _RANKED_TOKENS)
    as_reranked = Reranking(query="").pair_parameters
    slices = [
        Slice("long inputs", _within(task, long[:_LONG_INPUTS], _LONG_TOKENS)),
        Slice("other languages", readable(task, foreign)),
        Slice("passage orders", ranked, as_reranked, is_ranking=True),
    ]
    return [each for each in slices if each.inputs]


def readable(task: AnyTask, inputs: Iterable[Any]) -> list[Any]:
    """Drop the inputs that the task cannot encode, as when the model's window is too short."""
    return [item for item in inputs if _window_lengths(task, item)]


def _window_lengths(task: AnyTask, item: Any) -> list[int]:
    try:
        return list(map(len, task.encode(item, task.parameters_type()).windows))
    except InputError:
        return []


def _has_long_window(task: AnyTask, item: Any) -> bool:
    longest = max(_window_lengths(task, item), default=0)
    return longest >= min(_LONG_WINDOW, task.settings.max_length // 2)


def _within(task: AnyTask, inputs: Iterable[Any], tokens: int) -> list[Any]:
    """Take inputs from the start until they have this many tokens."""
    taken = []
    for item in inputs:
        taken.append(item)
        if (tokens := tokens - sum(_window_lengths(task, item))) <= 0:
            break
    return taken


def _chars(item: Any) -> int:
    return len(json.dumps(item, ensure_ascii=False))


def _new_inputs(task: AnyTask, new: Samples, english: Samples) -> list[Any]:
    """Make the task's inputs from `new`. A task may borrow parts from the English texts."""
    both = Samples(english.passages + new.passages, english.remarks + new.remarks)
    known = set(map(json.dumps, task.gate.sample_inputs(task.settings, english)))
    return [x for x in task.gate.sample_inputs(task.settings, both) if json.dumps(x) not in known]


def _foreign_inputs(task: AnyTask, english: Samples) -> list[Any]:
    languages = known_languages(task.encoder)
    passages = [passage for each in languages for passage in each.passages]
    remarks = [remark for each in languages for remark in each.remarks]
    return _new_inputs(task, Samples(passages, remarks), english) if languages else []


def _long_inputs(task: AnyTask, english: Samples, with_pairs: bool) -> list[Any]:
    """Make inputs that fill a window, from runs of passages and runs of remarks."""
    window = min(task.settings.max_length, _MAX_BUILT_IN_WINDOW)
    room = window - task.encoder.single.special_count
    inputs = []
    for part in range(_LONG_INPUTS):
        texts = english.remarks if part % 2 else english.contexts
        start = part * len(texts) // _LONG_INPUTS
        text = " ".join(islice(cycle(texts), start, start + window // 4 + 1))
        text = text[: task.encoder.encode(text, room).offsets[:room][-1][1]]
        question = english.passages[part * len(english.passages) // _LONG_INPUTS][1]
        if with_pairs and part % 2 == 0:
            inputs.append({"text": question, "text_pair": text})
        else:
            made = _new_inputs(task, Samples([[text, question]], [text]), english)
            inputs += sorted(made, key=_chars)[-1:]
    return inputs


def _user_rankings(pairs: Sequence[Mapping[str, str]]) -> list[tuple[str, list[str]]]:
    """Group the passages by query. A query that has few is also given those of the next rows."""
    rankings: list[tuple[str, list[str]]] = []
    for group in by_query(pairs)[:_RANKED_PAIRS]:
        query = pairs[group[0]]["text"]
        passages = dict.fromkeys(pairs[at]["text_pair"] for at in group)
        start = len(rankings) * _MIN_PASSAGES
        others = (pairs[(start + at) % len(pairs)]["text_pair"] for at in range(_MAX_PASSAGES))
        count = min(max(len(passages), _MIN_PASSAGES), _MAX_PASSAGES)
        rankings.append((query, list(dict.fromkeys([*passages, *others]))[:count]))
    return rankings


def _builtin_rankings(english: Samples) -> list[tuple[str, list[str]]]:
    """Rank a passage's sentences for a question about it, as they are all on its subject."""
    return [
        (question, Samples([[context]], []).sentences) for context, question, *_ in english.passages
    ]


def order_agreement(
    pairs: Sequence[Mapping[str, str]], reference: Sequence[Any], candidate: Sequence[Any]
) -> Agreement:
    """Count the pairs of passages, for one query, that both runs put in the same order.

    Passages that nearly tie in both runs may change places.
    """
    expected, actual = (np.array([x["score"] for [x] in run]) for run in (reference, candidate))
    tie, same, total = _NEAR_TIE * np.ptp(expected), 0, 0
    for indices in by_query(pairs):
        for first, second in combinations(indices, 2):
            before, after = expected[first] - expected[second], actual[first] - actual[second]
            same += bool(before * after > 0 or max(abs(before), abs(after)) <= tie)
            total += 1
    return Agreement(same, total)
