"""Near misses: pairs of texts that match a little less well than the user's.

A model is sure of nearly every question that it was trained on, so those never show which units
tell a match from a near miss, and pruning would take them.
"""

import numpy as np

from ...tasks.text.tokens import Ids
from .words import Words

_CROPPED = 0.75  # of the passages; a short one teaches as much, in fewer tokens
_CROP_TOKENS = (40, 100)
_MOST_BORROWED = 3  # tokens


def cropped(passage: Ids, question: Ids, words: Words, chance: np.random.Generator) -> Ids:
    """Mostly, a stretch near where it has the question's rare words."""
    size = int(chance.integers(*_CROP_TOKENS))
    if size >= len(passage) or chance.random() >= _CROPPED:
        return passage
    matches = np.isin(passage, question) * words.rarity[passage]
    best = np.convolve(matches, np.hanning(size), "valid").argmax()
    start = np.clip(best + chance.integers(-size // 5, size // 5), 0, len(passage) - size)
    return passage[start : start + size]


def near_miss(
    question: Ids, passage: Ids, other: Ids, words: Words, chance: np.random.Generator
) -> Ids:
    """A third stay as they are. `other` is the question of a row near this one."""
    at = words.telling_place(question, chance)
    match chance.integers(6):
        case 0:
            return words.similar(question, np.arange(len(question)) == at, chance)
        case 1:
            start = words.telling_place(passage, chance)
            borrowed = passage[start : start + 1 + chance.integers(_MOST_BORROWED)]
            return np.concatenate([question[:at], borrowed, question[at + len(borrowed) :]])
        case 2:
            share = chance.uniform(0.2, 0.8)
            kept, skipped = (int(share * len(each)) for each in (question, other))
            return np.concatenate([question[:kept], other[skipped:]])
        case 3:
            return other
    return question
