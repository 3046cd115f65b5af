"""Describes the token exits of a shrunk model, at which easy tokens leave the encoder.

`shrink` trains the exits. A checkpoint and its versions hold them as token-exits.safetensors, which
is a stored format, and which other libraries ignore.
"""

from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import save

from ..architectures.heads import Head
from .first_stage import Texts, is_among
from .text.tokens import Floats, Ids

TOKEN_EXITS_FILE = "token-exits.safetensors"
#: Fewer held-out windows or queries could never show that the exits are within their bound.
MIN_TRIALS = 100
_FORMAT_VERSION = 1


def can_have_exits(head: Head) -> bool:
    """Return whether the head gives each token or each text a few logits of its own."""
    return not (head.scores_texts or head.gives_vectors or head.has_lstm or head.writes_tokens)


class TokenExits(NamedTuple):
    """Holds a linear layer for each exit, which gives a token's logits and then its need.

    The need is the log-odds that the later layers have a use for the token. A token that stops
    keeps the exit's logits, and the later layers neither compute it nor attend to it.

    If the head answers for a whole text, an exit reads the mean of a window's tokens, and they all
    stop together. Its layer then gives only the logits, from which `of_texts` takes the need.
    """

    depths: Ids  # [exits]: how many layers run before each
    weights: Floats  # [exits, outputs, hidden]
    biases: Floats  # [exits, outputs]
    known: Ids  # the sorted hashes of the tokens and pairs that several of the user's texts have
    max_new: NDArray[np.float64]  # a window with more `new_shares` than these takes the full path
    threshold: float = 0  # a token stops if its need is lower
    weights_digest: str = ""  # of the transformer that it was saved with

    def new_shares(self, ids: Ids, lengths: Ids) -> NDArray[np.float64]:
        """Return [windows, 2]: the shares of new tokens and of new pairs. `ids` has them all."""
        texts = Texts(ids, lengths, lengths.cumsum() - lengths)
        is_new = ~is_among(texts.hashes(), self.known)
        return np.asarray(np.add.reduceat(is_new, texts.starts, 1, np.int64) / lengths).T

    def may_stop(self, ids: Ids, lengths: Ids) -> NDArray[np.bool_]:
        """Mark the windows that are like those on which the exits were checked."""
        return np.asarray((self.new_shares(ids, lengths) <= self.max_new).all(axis=1))

    def of_texts(self, number: int, means: Floats) -> tuple[Floats, Floats]:
        """Return one exit's [texts, logits] and [texts] needs, from [texts, hidden] mean states."""
        # A matmul's rounding varies with the batch, which could move a text across the threshold.
        logits = (means[:, None] * self.weights[number]).sum(axis=2) + self.biases[number]
        if logits.shape[1] == 1:  # the less relevant a reranker's passage, the less it needs
            return logits, logits[:, 0]
        second, first = np.partition(logits, -2, axis=1)[:, -2:].T
        return logits, second - first  # the further the top label leads, the less a text needs

    def only(self, kept: NDArray[np.bool_]) -> Self:
        return self._replace(
            depths=self.depths[kept], weights=self.weights[kept], biases=self.biases[kept]
        )

    def as_bytes(self) -> bytes:
        values = self._asdict() | {"format_version": _FORMAT_VERSION}
        metadata = {"weights_digest": str(values.pop("weights_digest"))}
        return save({name: np.ascontiguousarray(x) for name, x in values.items()}, metadata)

    @classmethod
    def read(cls, path: Path) -> Self:
        with safe_open(path, "np") as file:
            if file.get_tensor("format_version").item() > _FORMAT_VERSION:
                raise ValueError("it was written by a later release")
            *arrays, threshold = map(file.get_tensor, cls._fields[:-1])
            digest = file.metadata()["weights_digest"]
        return cls._make([*arrays, threshold.item(), digest])
