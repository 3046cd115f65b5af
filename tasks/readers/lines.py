"""A file as a stream of lines, whatever its encoding, line ends or compression."""

import codecs
import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ..errors import DataError, quote
from .options import Notify

STDIN = Path("-")
_HEAD_LINES = 200
_BYTE_ORDER_MARKS = {  # UTF-32's begins like UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_BINARY_KINDS = {
    b"PK\x03\x04": "a workbook",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"PAR1\x15": "Parquet",
}
_SAMPLED_LINES = 200  # of those that are not ASCII
_UNDECODED = re.compile("[\udc80-\udcff]")  # what surrogateescape makes of a bad byte


class Lines:
    """Lines with their ends kept, to be read once. `head` shows the first ones for detection."""

    def __init__(self, stream: Iterator[str]) -> None:
        self.head = list(islice(stream, _HEAD_LINES))
        if self.head:
            self.head[0] = self.head[0].lstrip("\ufeff")
        self._stream = stream

    def __iter__(self) -> Iterator[str]:
        return chain(self.head, self._stream)


def binary_format(path: Path) -> str | None:
    if path == STDIN or not path.is_file():  # a pipe cannot be read twice
        return None
    with path.open("rb") as file:
        return _binary_kind(file.read(8))


@contextmanager
def open_lines(path: Path, encoding: str | None, notify: Notify) -> Iterator[Lines]:
    with ExitStack() as stack:
        try:
            raw: Any = sys.stdin.buffer if path == STDIN else stack.enter_context(path.open("rb"))
            if raw.peek(2).startswith(b"\x1f\x8b"):
                raw = gzip.GzipFile(fileobj=raw)
            encoding = _declared_encoding(raw.peek(64)[:64], encoding)
            if not encoding and path != STDIN and path.is_file() and _is_windows_1252(raw):
                notify(
                    "the file is not UTF-8, and is read as Windows-1252; --encoding changes that"
                )
                encoding = "cp1252"
            # A bad byte is kept, so that it spoils one row and not the rest of the file.
            stream = io.TextIOWrapper(
                raw, encoding or "utf-8", errors="surrogateescape", newline=""
            )
            stack.callback(stream.detach)
            yield Lines(stream)
        except (OSError, EOFError, zlib.error, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise DataError(f"it cannot be read ({cause}); check the path and the file") from None


def check_decoded(text: str) -> None:
    if bad := _UNDECODED.search(text):
        raise DataError(
            f"the byte 0x{ord(bad[0]) - 0xDC00:02X} is not valid in this encoding; save the file "
            "as UTF-8, or name its encoding, as in --encoding cp1252"
        )


def _binary_kind(start: bytes) -> str | None:
    return next((kind for mark, kind in _BINARY_KINDS.items() if start.startswith(mark)), None)


def _declared_encoding(start: bytes, given: str | None) -> str | None:
    if kind := _binary_kind(start):
        raise DataError(f"it is {kind}, which cannot be piped or gzipped; give the file itself")
    if given:
        try:
            "a".encode(given)
        except LookupError:
            raise DataError(f"{quote(given)} is not an encoding; try utf-8 or cp1252") from None
        return given
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return encoding
    if start.count(0) > len(start) // 4:  # UTF-16 with no mark: Latin letters have a zero byte
        return "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
    return "utf-8" if start.startswith(codecs.BOM_UTF8) else None


def _is_windows_1252(file: Any) -> bool:
    """Whether it is mostly not UTF-8, and reads as Western text. It is left at its start."""
    sample = list(islice((line for line in file if not line.isascii()), _SAMPLED_LINES))
    file.seek(0)
    broken = [line for line in sample if _UNDECODED.search(line.decode(errors="surrogateescape"))]
    if len(broken) <= len(sample) / 2:
        return False
    from charset_normalizer import from_bytes

    # Its own best guess is unreliable on a few accents, so it is only asked about this one.
    return bool(from_bytes(b"".join(broken), cp_isolation=["cp1252"], threshold=0.5))
