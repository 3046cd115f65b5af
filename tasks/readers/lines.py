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

STDIN = Path("-")
_HEAD_LINES = 200
_BYTE_ORDER_MARKS = {  # UTF-32's begins like UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_BINARY_KINDS = {
    b"PK\x03\x04": "a spreadsheet or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1\x15": "a Parquet file",
}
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


@contextmanager
def open_lines(path: Path, encoding: str | None) -> Iterator[Lines]:
    with ExitStack() as stack:
        try:
            raw: Any = sys.stdin.buffer if path == STDIN else stack.enter_context(path.open("rb"))
            if raw.peek(2).startswith(b"\x1f\x8b"):
                raw = gzip.GzipFile(fileobj=raw)
            encoding = _choose_encoding(raw.peek(64)[:64], encoding)
            # A bad byte is kept, so that it spoils one row and not the rest of the file.
            stream = io.TextIOWrapper(raw, encoding, errors="surrogateescape", newline="")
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


def _choose_encoding(start: bytes, given: str | None) -> str:
    for signature, kind in _BINARY_KINDS.items():
        if start.startswith(signature):
            raise DataError(f"it is {kind}; save it as CSV or JSON lines")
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
    return "utf-8"
