"""CSV and TSV, as programs and spreadsheets write them."""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

from ..errors import DataError, quote, quote_all
from .lines import Lines, check_decoded
from .options import Notify, Record

_DELIMITERS = ("\t", ",", ";", "|")
_MAX_TITLE_LINES = 10
_MAX_FIELD_CHARS = 1 << 24
# A whole field in quotes, which it needed: it holds a doubled quote, a tab or a line break.
_NEEDED_QUOTES = re.compile(r'(?:^|\t)"[^"]*+(?:""[^"]*+)++"(?=[\t\r\n]|$)', re.MULTILINE)

_Cells = tuple[int, list[str] | DataError]  # with the number of the row's first line
CheckHeader = Callable[[Sequence[str]], object]  # raises DataError if the names will not do


def read_table(
    lines: Lines, usual_delimiter: str, check_header: CheckHeader | None, notify: Notify
) -> Iterator[Record]:
    """Records by column name. With no `check_header` there is no header, and names are "1"..."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_FIELD_CHARS))
    delimiters = sorted(_DELIMITERS, key=lambda each: each != usual_delimiter)
    if check_header:
        header_line, delimiter, names = _find_header(lines.head, delimiters, check_header)
        if any(line.strip() for line in lines.head[: header_line - 1]):
            notify(f"the header is on line {header_line}; the lines above it were skipped")
    else:
        header_line, first = 0, next(line for line in lines.head if line.strip())
        delimiter = next((each for each in delimiters if each in first), usual_delimiter)
        _, cells = next(_quoted_rows(lines.head, delimiter))
        width = len(first.split(delimiter) if delimiter == "\t" else _or_empty(cells))
        names = [str(number) for number in range(1, max(width, 1) + 1)]

    body = islice(lines, header_line, None)
    if delimiter == "\t" and not _tabs_are_quoted(lines.head[max(header_line - 1, 0) :]):
        rows = _plain_rows(body)
    else:
        rows = _quoted_rows(body, delimiter)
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
    for index, line in enumerate(head[:_MAX_TITLE_LINES]):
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
            if repeated := {name for name in names if name and names.count(name) > 1}:
                raise DataError(f"the header repeats {quote_all(sorted(repeated))}; rename one")
            return index + 1, delimiter, names
    raise DataError(f"{best_complaint}, with --no-header if the first line is data")


def _split_line(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _or_empty(cells: list[str] | DataError) -> list[str]:
    return [] if isinstance(cells, DataError) else cells


def _tabs_are_quoted(head: list[str]) -> bool:
    """GLUE's TSV files hold stray quotes that are plain text; spreadsheets quote as in CSV."""
    quoted = [cells for _, cells in _quoted_rows(head, "\t")]
    # The last rows are not judged, because the sample may end inside one.
    if any(isinstance(cells, DataError) for cells in quoted[: max(len(quoted) - 5, 0)]):
        return False
    quoted_widths = {len(_or_empty(cells)) for cells in quoted}
    plain_widths = {len(_or_empty(cells)) for _, cells in _plain_rows(head)}
    return (
        bool(_NEEDED_QUOTES.search("".join(head)))
        or len(quoted_widths) < len(plain_widths)
        or all(line.startswith('"') for line in head[:3] if line.strip())
    )


def _plain_rows(lines: Iterable[str]) -> Iterator[_Cells]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield number, line.rstrip("\r\n").split("\t")


def _quoted_rows(lines: Iterable[str], delimiter: str) -> Iterator[_Cells]:
    """Rows by CSV's rules. An unclosed quote costs its own line, not those that it swallowed."""
    source = enumerate(lines, 1)
    returned: deque[tuple[int, str]] = deque()
    taken: list[tuple[int, str]] = []

    def feed() -> Iterator[str]:
        while entry := returned.popleft() if returned else next(source, None):
            taken.append(entry)
            yield entry[1]

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=delimiter, strict=True):
                if any(cell.strip() for cell in cells):
                    yield taken[0][0], _unpad(cells, taken[0][1], delimiter)
                taken.clear()
            return
        except csv.Error as error:
            remedy = 'close the quote, and write a quote inside a field as ""'
            yield taken[0][0], DataError(f"the quoting is broken ({error}); {remedy}")
            returned.extendleft(reversed(taken[1:]))
            taken.clear()


def _unpad(cells: list[str], line: str, delimiter: str) -> list[str]:
    """People type `1, "a, b"`. Other leading spaces stay, as offsets count from them."""
    return _split_line(line, delimiter) if any(cell.startswith(' "') for cell in cells) else cells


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
