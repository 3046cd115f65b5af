"""Text to token ids, and token ids to the windows that a model reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer

Ids = NDArray[np.int64]
Floats = NDArray[np.float32]

_CHUNK_CHARS = 1 << 16
_CUT_WORD_TOKENS = 512  # a margin: a word that is cut in two is tokenised differently


@dataclass(frozen=True, slots=True, eq=False)
class Window:
    """One model input: special tokens included, never padded."""

    ids: Ids
    type_ids: Ids

    def __len__(self) -> int:
        return len(self.ids)


class Template:
    """Where a tokenizer puts its special tokens around one text, or around a pair."""

    def __init__(self, sample: Encoding) -> None:
        # Each part is (special id or None, index of the text, type id), in model order.
        marks = zip(sample.ids, sample.special_tokens_mask, sample.type_ids, strict=True)
        self._parts: list[tuple[int | None, int, int]] = []
        texts_seen = 0
        for is_special, run in groupby(marks, key=lambda mark: mark[1]):
            if is_special:
                self._parts += [(token, 0, type_id) for token, _, type_id in run]
            else:
                self._parts.append((None, texts_seen, next(run)[2]))
                texts_seen += 1
        self.special_count = sum(token is not None for token, _, _ in self._parts)
        last_text = max(i for i, (token, _, _) in enumerate(self._parts) if token is None)
        self.specials_before_last_text = last_text - (texts_seen - 1)

    def fill(self, *texts: Sequence[int]) -> Window:
        ids: list[int] = []
        type_ids: list[int] = []
        for token, text, type_id in self._parts:
            part = texts[text] if token is None else (token,)
            ids += part
            type_ids += [type_id] * len(part)
        return Window(np.array(ids, np.int64), np.array(type_ids, np.int64))


class TextEncoder:
    """A tokenizer that never cuts, pads or changes, so any number of threads can share it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer = tokenizer
        self.single = Template(tokenizer.encode("a"))
        self.pair = Template(tokenizer.encode("a", "a"))

    def encode(self, text: str, enough: int | None = None) -> Encoding:
        """The tokens of `text`; or of its start only, if that alone has more than `enough`.

        A token takes some 500 bytes here, so a huge text that will be cut or refused is not
        tokenised whole.
        """
        if enough is not None and len(text) > _CHUNK_CHARS:
            counted = 0
            for end in range(_CHUNK_CHARS, len(text), _CHUNK_CHARS):
                counted += len(self.encode(text[end - _CHUNK_CHARS : end]))
                if counted > enough + 2 * _CUT_WORD_TOKENS:
                    start = self.encode(text[:end])
                    if len(start) > enough + _CUT_WORD_TOKENS:
                        return start
        # The batch call releases the GIL, which matters for long texts.
        encoding: Encoding = self._tokenizer.encode_batch([text], add_special_tokens=False)[0]
        return encoding

    def encode_end(self, text: str, count: int) -> list[int]:
        """The ids of the last `count` tokens, without tokenising all of a huge text."""
        ids: list[int] = self.encode(text[-_CHUNK_CHARS:]).ids
        if len(text) > _CHUNK_CHARS and len(ids) < count + _CUT_WORD_TOKENS:
            ids = self.encode(text).ids
        return ids[-count:]

    def decode(self, ids: Sequence[int], *, skip_special: bool = False) -> str:
        text: str = self._tokenizer.decode(ids, skip_special_tokens=skip_special)
        return text

    def decode_onward(self, token: int) -> str:
        """A token as it continues a text: with a space before it, if it opens a word."""
        start = self.encode("a").ids
        return self.decode([*start, token])[len(self.decode(start)) :]

    def encode_words(self, words: Sequence[str]) -> Encoding:
        """Tokenise each word as if a space came before it, as taggers are trained."""
        encoding: Encoding = self._tokenizer.encode_batch(
            [[" " + word for word in words]], is_pretokenized=True, add_special_tokens=False
        )[0]
        return encoding
