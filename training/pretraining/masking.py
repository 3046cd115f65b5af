"""Choosing the tokens to predict, and hiding them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, models

from ...tasks.text.tokens import Ids, TextEncoder
from .recipe import PretrainingRecipe


class Masked(NamedTuple):
    ids: Ids  # as the model reads them
    positions: Ids  # of the tokens to predict, ascending
    targets: Ids


class Masker:
    """The method decides what its own code does differently, beyond the recipe's rates.

    BERT rounds the count, replaces with any token, and draws a fate for each piece of a word.
    RoBERTa rounds at random, never replaces with a special token, and draws one for each word.
    """

    def __init__(self, tokenizer: Tokenizer, mask_id: int, recipe: PretrainingRecipe) -> None:
        self.mask_id, self._recipe = mask_id, recipe
        self._as_roberta = recipe.method == "roberta"
        vocabulary = tokenizer.get_vocab()
        size = max(vocabulary.values()) + 1
        self._is_boundary = np.zeros(size, bool)
        self._is_boundary[TextEncoder(tokenizer).pair.fill([], []).ids] = True
        specials = [i for i, each in tokenizer.get_added_tokens_decoder().items() if each.special]
        unused = [*specials, mask_id, *np.flatnonzero(self._is_boundary)]
        unused = unused if recipe.method in ("roberta", "mass") else []
        self._replacements = np.setdiff1d(list(vocabulary.values()), unused).astype(np.int64)

        is_wordpiece = isinstance(tokenizer.model, models.WordPiece)
        self._opens_word = np.ones(size, bool)
        for piece, index in vocabulary.items():
            opens = not piece.startswith("##") if is_wordpiece else piece.startswith(("Ġ", "▁"))
            self._opens_word[index] = opens

    def __call__(self, ids: Ids, chance: np.random.Generator) -> Masked:
        recipe = self._recipe
        exact = recipe.mask_rate * len(ids)
        count = int(exact + chance.random()) if self._as_roberta else round(exact)
        count = max(min(count, recipe.max_predictions or count), 1)
        is_boundary = self._is_boundary[ids]
        if recipe.whole_words:
            words = np.cumsum(self._opens_word[ids] | np.roll(is_boundary, 1), dtype=np.int64)
            positions = _whole_words(words, is_boundary, count, chance)
        else:
            positions = np.sort(chance.permutation(np.flatnonzero(~is_boundary))[:count])

        fates = chance.random(len(ids) + 1)
        fates = fates[words[positions] if recipe.whole_words and self._as_roberta else positions]
        return Masked(self.hide(ids, positions, fates, chance), positions, ids[positions])

    def hide(
        self, ids: Ids, positions: Ids, fates: NDArray[np.float64], chance: np.random.Generator
    ) -> Ids:
        """Each position's fate, from 0 to 1, has it masked, kept or replaced."""
        recipe, hidden = self._recipe, ids.copy()
        hidden[positions[fates < recipe.mask_share]] = self.mask_id
        swapped = positions[fates >= 1 - recipe.random_share]
        hidden[swapped] = self._replacements[
            chance.integers(len(self._replacements), size=len(swapped))
        ]
        return hidden


def _whole_words(
    words: Ids, is_boundary: NDArray[np.bool], count: int, chance: np.random.Generator
) -> Ids:
    """`words` numbers each token's word. One that would overshoot the count is passed over."""
    sizes = np.bincount(words[~is_boundary], minlength=words[-1] + 1)
    is_chosen = np.zeros(len(sizes), bool)
    for word in chance.permutation(np.flatnonzero(sizes)).tolist():
        if sizes[word] <= count:
            is_chosen[word] = True
            count -= sizes[word]
        if not count:
            break
    return np.flatnonzero(is_chosen[words] & ~is_boundary)
