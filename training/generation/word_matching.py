"""Which words of two languages mean the same, from texts that are not translations of each other.

A word keeps the same company in both. So words that are matched already describe the others, which
are then matched by those descriptions: the self-learning of Artetxe et al. (2018), on plain counts
as in Wang (2023).
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import normalize

from ...tasks.text.tokens import Floats, Ids

_MOST_WORDS = 4000
_LEAST_COUNT = 3
_WINDOW = 8  # words on each side
_FIRST_GUESSES = 30  # the commonest words, matched by rank
#: How many of the commonest words each round matches. Their counts are the surest.
_ROUNDS = (*np.repeat([50, 100, 200, 400, 800, 1600], 3).tolist(), _MOST_WORDS)
_SPELLING_WEIGHT, _CHANCE_SPELLING = 0.5, 0.4  # unrelated words share some letters too
_FREQUENCY_WEIGHT = 0.02
_NEIGHBOURS = 10


@dataclass(frozen=True)
class Company:
    """One language's words, the commonest first."""

    words: list[str]
    shares: Floats  # of the running text
    followers: Floats  # [words, words]: how often the second comes soon after the first

    @classmethod
    def of(cls, sentences: Sequence[Sequence[str]]) -> Self:
        counts = Counter(word for sentence in sentences for word in sentence)
        words = [word for word, count in counts.most_common(_MOST_WORDS) if count >= _LEAST_COUNT]
        ranks, other = {word: rank for rank, word in enumerate(words)}, len(words)
        gap = [""] * _WINDOW  # no window reaches the next sentence
        text = np.array([ranks.get(word, other) for each in sentences for word in (*each, *gap)])
        followers = np.zeros((other + 1, other + 1), np.float32)
        for distance in range(1, _WINDOW + 1):
            np.add.at(followers, (text[:-distance], text[distance:]), np.float32(1))
        shares = np.array([counts[word] / counts.total() for word in words], np.float32)
        return cls(words, shares, followers[:other, :other])

    def described(self, count: int, by: Ids) -> Floats:
        """[the first `count` words, features]. Word order counts for less, as it differs more."""
        after, before = self.followers[:count, by], self.followers[by, :count].T
        features = normalize(np.sqrt(np.hstack([4 * (after + before), after, before])))
        centred: Floats = normalize(features - features.mean(0))
        return centred


def match_words(first: Company, second: Company) -> tuple[Ids, Ids]:
    """Pairs of ranks: each word of either language, with its best match in the other."""
    spelling = _shared_spelling(first.words, second.words)
    unlike = np.abs(np.log(first.shares)[:, None] - np.log(second.shares))
    prior = _SPELLING_WEIGHT * np.maximum(spelling - _CHANCE_SPELLING, 0)
    prior -= _FREQUENCY_WEIGHT * unlike

    guesses = np.arange(min(_FIRST_GUESSES, *prior.shape))
    same = np.nonzero((spelling > 0.999) & (unlike < 1))
    ours, theirs = (np.append(guesses, each) for each in same)
    for count in _ROUNDS:
        cosines = first.described(count, ours) @ second.described(count, theirs).T
        # Some words are near to everything, and would be everything's match.
        scores = cosines - (_nearness(cosines)[:, None] + _nearness(cosines.T)) / 2
        scores += prior[:count, :count]
        ours = np.append(np.arange(scores.shape[0]), scores.argmax(0))
        theirs = np.append(scores.argmax(1), np.arange(scores.shape[1]))
    return ours, theirs


def _shared_spelling(first: Sequence[str], second: Sequence[str]) -> Floats:
    """The cosine of two words' sets of letter pairs."""
    pairs = TfidfVectorizer(
        analyzer="char_wb", ngram_range=(2, 2), binary=True, use_idf=False, dtype=np.float32
    ).fit_transform([*first, *second])
    cosines: Floats = (pairs[: len(first)] @ pairs[len(first) :].T).toarray()
    return cosines


def _nearness(cosines: Floats) -> Floats:
    count = min(_NEIGHBOURS, cosines.shape[1])
    mean: Floats = np.partition(cosines, -count, axis=1)[:, -count:].mean(1)
    return mean
