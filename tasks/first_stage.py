"""Answers a classifier's easy texts with a tiny convolutional network, and no transformer.

`shrink` trains the network. A checkpoint and its versions hold it as first-stage.safetensors, which
is a stored format, and which other libraries ignore.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import save

from .base import Encoded
from .text.tokens import Floats, Ids, Window

FIRST_STAGE_FILE = "first-stage.safetensors"
DILATIONS = (1, 2, 4)  # each layer reads a token, and the two that are this far from it
# Activations and weights are whole numbers up to these limits, so that float32 sums them exactly.
# A text then gets the same bits in any batch, so its batch cannot move it across the threshold.
MAX_ACTIVATION, MAX_WEIGHT = 511, 127
#: The roles of tokens. A modifier, such as "not", can reverse the meaning of the next word.
PLAIN, MODIFIER, SPECIAL = range(3)

_FORMAT_VERSION = 1
_REACH = 4  # how many of the tokens after it a modifier may reverse
_TAPS = np.outer(DILATIONS, (-1, 0, 1))[:, None]
_BLOCK_ROWS = 32  # BLAS would give a larger matmul to threads that spin on the transformer's cores
_HASH_FACTOR, _HASH_BITS = np.uint64(0x9E3779B97F4A7C15), 24


class Texts(NamedTuple):
    """Holds windows without padding, each with its special tokens."""

    ids: Ids  # [tokens]
    lengths: Ids  # [texts]
    starts: Ids  # [texts]

    @classmethod
    def of(cls, windows: Sequence[Window]) -> Self:
        lengths = np.array([len(window.ids) for window in windows])
        return cls(np.concatenate([x.ids for x in windows]), lengths, lengths.cumsum() - lengths)

    def keeping(self, tokens: NDArray[np.bool_]) -> "Texts":
        """Return only the marked tokens, and leave out the texts that then have none."""
        lengths = np.add.reduceat(tokens, self.starts, dtype=np.int64)
        lengths = lengths[lengths > 0]
        return Texts(self.ids[tokens], lengths, lengths.cumsum() - lengths)

    def neighbours(self) -> Ids:
        """Return the rows that each layer reads, as [layers, tokens, 3], all within one text."""
        first = self.starts.repeat(self.lengths)[:, None]
        last = first + self.lengths.repeat(self.lengths)[:, None] - 1
        return np.minimum(np.maximum(np.arange(len(self.ids))[:, None] + _TAPS, first), last)

    def hashes(self) -> Ids:
        """Return [2, tokens]: the hash of each token, and of the pair that it starts.

        There are far fewer hashes than pairs of tokens, so a hash does not reveal its pair.
        """
        keys = np.stack([self.ids, self.ids])
        keys[1, :-1] += (self.ids[1:] + 1) << 32
        ends = self.starts + self.lengths - 1
        keys[1, ends] = self.ids[ends]
        return (keys.view(np.uint64) * _HASH_FACTOR >> np.uint64(64 - _HASH_BITS)).view(np.int64)


def is_among(values: Ids, ordered: Ids) -> NDArray[np.bool_]:
    if not len(ordered):
        return np.zeros(values.shape, bool)
    return np.asarray(ordered.take(ordered.searchsorted(values), mode="clip") == values)


class Network(NamedTuple):
    """Computes residual convolutions over token vectors, pools them, and applies a linear head."""

    table: NDArray[np.int16]  # [vocabulary, width]
    weights: Floats  # [layers, 3 * width, width]
    scales: Floats  # [layers, width]
    biases: Floats  # [layers, width]
    head_weight: Floats  # [2 * width, outputs]
    head_scale: Floats  # [outputs]
    head_bias: Floats  # [outputs]

    def outputs(self, texts: Texts) -> Floats:
        """Return [texts, labels + 1]: the labels' logits, and one for an unfamiliar text."""
        pooled = self.pools(texts)
        sums = pooled[:, self.table.shape[1] :]
        sums[:] = np.rint(sums / texts.lengths[:, None])
        return _matmul(pooled, self.head_weight) * self.head_scale + self.head_bias

    def pools(self, texts: Texts) -> Floats:
        """Return [texts, 2 * width]: the maximum of the tokens' last vectors, and their sum."""
        x = self.table.take(texts.ids, axis=0).astype(np.float32)
        layers = zip(texts.neighbours(), self.weights, self.scales, self.biases, strict=True)
        for rows, weight, scale, bias in layers:
            update = _matmul(x.take(rows, axis=0).reshape(len(x), -1), weight)
            update *= scale
            update += bias
            x += np.maximum(np.rint(update, out=update), 0, out=update)
            np.minimum(x, MAX_ACTIVATION, out=x)
        return np.hstack([each.reduceat(x, texts.starts) for each in (np.maximum, np.add)])

    def margins(self, windows: Sequence[Window]) -> Floats:
        return margins_of(self.outputs(Texts.of(windows)))


def margins_of(outputs: Floats) -> Floats:
    """Return the top label's lead over any other output, which is 0 or less if none leads."""
    margins: Floats = outputs[:, :-1].max(axis=1) - np.partition(outputs, -2, axis=1)[:, -2]
    return margins


def _matmul(rows: Floats, weight: Floats) -> Floats:
    if len(rows) <= _BLOCK_ROWS:
        return rows @ weight
    whole, (inputs, outputs) = len(rows) - len(rows) % _BLOCK_ROWS, weight.shape
    result = np.empty((len(rows), outputs), np.float32)
    blocks = rows[:whole].reshape(-1, _BLOCK_ROWS, inputs)
    np.matmul(blocks, weight, out=result[:whole].reshape(-1, _BLOCK_ROWS, outputs))
    result[whole:] = rows[whole:] @ weight
    return result


class Scope(NamedTuple):
    """Recognises the texts that are like those on which the network was trained and checked."""

    known: Ids  # the sorted hashes of the tokens and pairs that several of the user's texts have
    roles: NDArray[np.int8]  # [vocabulary]
    modifier_pairs: Ids  # the sorted hashes of pairs such as "far from"
    lowest: NDArray[np.float64]  # the least of each of the traits that `examine` gives
    highest: NDArray[np.float64]

    def examine(self, texts: Texts) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """Return four traits of each text, as [texts, 4], and mark the tokens that are in doubt.

        The traits are a text's count of special tokens, which is higher for a pair or an unknown
        character; its length; and its shares of new tokens and of new pairs. The tokens in doubt
        are the modifiers that are pairs or come before unexpected tokens, and those in their reach.
        """
        hashes, roles = texts.hashes(), self.roles[texts.ids]
        is_new = ~is_among(hashes, self.known)
        marks = np.array([roles == SPECIAL, roles >= 0, *is_new], float)
        traits: NDArray[np.float64] = np.add.reduceat(marks, texts.starts, axis=1)
        traits[2:] /= texts.lengths

        # A modifier can reach past the next token, as in "not very good".
        is_unexpected = is_new[1].copy()
        is_unexpected[:-1] |= is_new[1, 1:]
        in_doubt = (roles == MODIFIER) & is_unexpected | is_among(hashes[1], self.modifier_pairs)
        if in_doubt.any():
            is_plain = roles != SPECIAL  # so a reach ends with its own text
            for _ in range(_REACH):
                in_doubt[1:] |= in_doubt[:-1] & is_plain[1:]
        return traits.T, in_doubt


class FirstStage(NamedTuple):
    network: Network
    scope: Scope
    threshold: float  # a text stops here if its margin is higher
    temperature: float = 1  # the logits of an answer are divided by this
    weights_digest: str = ""  # of the transformer that it was saved with

    def judge(self, inputs: Sequence[Encoded]) -> tuple[Floats, Floats]:
        """Return each input's outputs, and its margin, which is above `threshold` if it stops."""
        texts, scope = Texts.of([each.windows[0] for each in inputs]), self.scope
        outputs, (traits, in_doubt) = self.network.outputs(texts), scope.examine(texts)
        is_covered = ((scope.lowest <= traits) & (traits <= scope.highest)).all(axis=1)
        is_whole = [len(each.windows) == 1 and not each.truncated for each in inputs]
        margins = margins_of(outputs) * (is_covered & np.array(is_whole))
        # The network may have missed a reversal, so the rest of such a text must decide it too.
        is_checked = np.logical_or.reduceat(in_doubt, texts.starts) & (margins > self.threshold)
        if is_checked.any():
            rest = texts.keeping(is_checked.repeat(texts.lengths) & ~in_doubt)
            again = self.network.outputs(rest)
            agrees = again.argmax(axis=1) == outputs[is_checked].argmax(axis=1)
            agrees &= rest.lengths >= scope.lowest[1]
            margins[is_checked] = np.minimum(margins[is_checked], margins_of(again) * agrees)
        return outputs, margins

    def answer(self, inputs: Sequence[Encoded]) -> list[Encoded]:
        """Return the inputs, with `early_logits` on those that stop here."""
        answered = list(inputs)
        for start in range(0, len(inputs), _BLOCK_ROWS):  # a part at a time stays in the cache
            outputs, margins = self.judge(inputs[start : start + _BLOCK_ROWS])
            outputs /= self.temperature
            outputs[:, -1] = 1  # to a task, a positive last column means a familiar text
            for at in np.flatnonzero(margins > self.threshold).tolist():
                answered[start + at] = replace(inputs[start + at], early_logits=outputs[at, None])
        return answered

    def as_bytes(self) -> bytes:
        arrays: dict[str, Any] = self.network._asdict() | self.scope._asdict()
        arrays |= {
            "format_version": np.array([_FORMAT_VERSION]),
            "threshold": np.array([self.threshold]),
            "temperature": np.array([self.temperature]),
        }
        contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        return save(contiguous, {"weights_digest": self.weights_digest})

    @classmethod
    def read(cls, path: Path) -> Self:
        with safe_open(path, "np") as file:
            if file.get_tensor("format_version").item() > _FORMAT_VERSION:
                raise ValueError("it was written by a later release")
            return cls(
                Network(*map(file.get_tensor, Network._fields)),
                Scope(*map(file.get_tensor, Scope._fields)),
                file.get_tensor("threshold").item(),
                file.get_tensor("temperature").item(),
                file.metadata()["weights_digest"],
            )
