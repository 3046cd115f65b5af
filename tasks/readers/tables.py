"""CSV and TSV, as programs and spreadsheets write them."""

import csv
import io
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

from ..errors import DataError, quote, quote_all
from .lines import Lines, check_decoded
from .options import Notify, Record

_CONTROL_A = "\x01"  # Hive's separator, which no text holds, so nothing is quoted
_DELIMITERS = ("\t", ",", ";", "|")
MAX_TITLE_LINES = 10
_MAX_FIELD_CHARS = 1 << 24

_Cells = tuple[int, list[str] | DataError]  # with the number of the row's first line
CheckHeader = Callable[[Sequence[str]], object]  # raises DataError if the names will not do


def read_table(
    lines: Lines, usual_delimiter: str, check_header: CheckHeader | None, notify: Notify
) -> Iterator[Record]:
    """Records by column name. With no `check_header` there is no header, and names are "1"..."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_FIELD_CHARS))
    delimiters = sorted(_DELIMITERS, key=lambda each: each != usual_delimiter)
    if all(_CONTROL_A in line for line in lines.head[:5] if line.strip()):
        delimiters.insert(0, _CONTROL_A)
    if check_header:
        header_line, delimiter, names = _find_header(lines.head, delimiters, check_header)
        if any(line.strip() for line in lines.head[: header_line - 1]):
            notify(f"the header is on line {header_line}; the lines above it were skipped")
    else:
        header_line, first = 0, next(line for line in lines.head if line.strip())
        delimiter = next((each for each in delimiters if each in first), usual_delimiter)
        _, cells = next(_rows(lines.head, delimiter, None), (0, []))
        width = len(cells) if isinstance(cells, list) else first.count(delimiter) + 1
        names = [str(number) for number in range(1, max(width, 1) + 1)]

    # GLUE's TSV files hold stray quotes that are plain text, while spreadsheets quote as in CSV.
    sample = [line for line in lines.head[max(header_line - 1, 0) :] if line.strip()]
    quotes_everything = all(line.startswith('"') for line in sample[: 1 if header_line else 5])
    is_plain = delimiter == _CONTROL_A or (delimiter == "\t" and not quotes_everything)
    lenient_width = len(names) if is_plain else None
    rows = _rows(islice(lines, header_line, None), delimiter, lenient_width)
    # With no header, tab-separated rows may go on past the first row's columns, as STS-B's do.
    allow_extra = not check_header and delimiter == "\t"
    for number, (line, cells) in enumerate(rows, 1):
        try:
            fields: dict[str, str] | DataError = _name_cells(cells, names, delimiter, allow_extra)
        except DataError as error:
            fields = error
        yield Record(number, f"line {header_line + line}", fields)


def _find_header(
    head: list[str], delimiters: list[str], check_header: CheckHeader
) -> tuple[int, str, list[str]]:
    """The first line whose names will do, provided that only titles stand above it."""
    best_complaint, most_names = DataError("it has no header"), 0
    for index, line in enumerate(head[:MAX_TITLE_LINES]):
        for delimiter in delimiters:
            names = [name.strip() for name in _split_line(line, delimiter)]
            if any(sum(map(bool, _split_line(above, delimiter))) > 1 for above in head[:index]):
                continue
            if len(names) == 1 and any(above.strip() for above in head[:index]):
                continue  # in a single column, a title cannot be told from a row
            try:
                check_header(names)
            except DataError as complaint:
                if len(names) > most_names:
                    best_complaint, most_names = complaint, len(names)
                continue
            check_distinct(names)
            return index + 1, delimiter, names
    raise DataError(f"{best_complaint}, with --no-header if the first line is data")


def check_distinct(names: Sequence[str]) -> None:
    if repeated := {name for name in names if name and names.count(name) > 1}:
        raise DataError(f"the header repeats {quote_all(sorted(repeated))}; rename one")


def _split_line(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _rows(lines: Iterable[str], delimiter: str, lenient_width: int | None) -> Iterator[_Cells]:
    """Rows by CSV's rules. An unclosed quote costs its own line, not those that it swallowed.

    Given `lenient_width`, the table's, quotes that no CSV writer would have put there are text.
    """
    source = enumerate(lines, 1)
    returned: deque[tuple[int, str]] = deque()
    taken: list[tuple[int, str]] = []

    def feed() -> Iterator[str]:
        while entry := returned.popleft() if returned else next(source, None):
            taken.append(entry)
            yield entry[1]

    while True:
        taken.clear()
        try:
            cells = next(csv.reader(feed(), delimiter=delimiter, strict=True))
            if lenient_width and not _needed_its_quotes(cells, taken, delimiter, lenient_width):
                raise csv.Error
        except StopIteration:
            return
        except csv.Error as error:
            returned.extendleft(reversed(taken[1:]))
            if not lenient_width:
                remedy = 'close the quote, and write a quote inside a field as ""'
                yield taken[0][0], DataError(f"the quoting is broken ({error}); {remedy}")
                continue
            cells = taken[0][1].rstrip("\r\n").split(delimiter)
        if any(cell.strip() for cell in cells) or taken[0][1].strip() == '""':  # an empty text
            is_typed = not lenient_width and len(taken) == 1
            yield taken[0][0], _unpad(cells, taken[0][1], delimiter) if is_typed else cells


def _needed_its_quotes(
    cells: list[str], lines: list[tuple[int, str]], delimiter: str, width: int
) -> bool:
    if len(cells) != width or delimiter == _CONTROL_A:
        return False
    if len(lines) > 1:  # if each line is a whole row, two stray quotes have paired up
        return any(line.count("\t") + 1 < width for _, line in lines)
    written = io.StringIO()
    csv.writer(written, delimiter="\t").writerow(cells)
    return written.getvalue().rstrip("\r\n") == lines[0][1].rstrip("\r\n")


def _unpad(cells: list[str], line: str, delimiter: str) -> list[str]:
    """People type `1, "a, b"`. Other leading spaces stay, as offsets count from them."""
    is_padded = any(cell.startswith(' "') for cell in cells) and f'{delimiter} "' in line
    return _split_line(line, delimiter) if is_padded else cells


def _name_cells(
    cells: list[str] | DataError, names: list[str], delimiter: str, allow_extra: bool
) -> dict[str, str]:
    if isinstance(cells, DataError):
        raise cells
    check_decoded("".join(cells))
    if len(names) == 1:
        cells = [delimiter.join(cells)]
    named = max(index for index, name in enumerate(names, 1) if name)
    if len(cells) < named or (any(cell.strip() for cell in cells[named:]) and not allow_extra):
        raise DataError(
            f"the row has {len(cells)} fields and the table has {named}; fill in missing fields, "
            f"and put a text that holds {quote(delimiter)} or a line break in double quotes"
        )
    return dict(zip(names, cells, strict=False))
