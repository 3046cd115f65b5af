"""CSV and TSV, as programs and spreadsheets write them."""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

from ..errors import DataError, quote, quote_all
from .decoding import check_decoded
from .limits import MAX_LINE_CHARS, check_width
from .lines import Lines
from .options import Notify, Record

_CONTROL_A = "\x01"  # Hive's separator, which no text holds, so nothing is quoted
_DELIMITERS = ("\t", ",", ";", "|")
MAX_TITLE_LINES = 10
_DECLARATION = re.compile(r"sep=(.)\s*", re.IGNORECASE)  # Excel's, on the first line
_MOST_REREAD_LINES = 1 << 20  # after unclosed quotes, each of which may swallow all the rest
_QUOTING = 'close the quote, and write a quote inside a field as ""'

_Cells = tuple[int, list[str] | DataError]  # with the number of the row's first line
CheckHeader = Callable[[Sequence[str]], object]  # raises DataError if the names will not do


def read_table(
    lines: Lines,
    usual_delimiter: str,
    given_delimiter: str | None,
    check_header: CheckHeader | None,
    notify: Notify,
) -> Iterator[Record]:
    """Records by column name. With no `check_header` there is no header, and names are "1"..."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARS))
    head = list(islice(lines, len(lines.head)))
    if declared := _DECLARATION.fullmatch(head[0]):
        head[0] = ""
    delimiters = _candidates(head, usual_delimiter, given_delimiter or (declared and declared[1]))
    if check_header:
        header_line, delimiter, names = _find_header(head, delimiters, check_header)
        if any(line.strip() for line in head[: header_line - 1]):
            notify(f"the header is on line {header_line}; the lines above it were skipped")
    else:
        header_line, first = int(bool(declared)), next(filter(str.strip, head), "")
        delimiter = _choose_delimiter(head, [x for x in delimiters if x in first] or delimiters[:1])
        _, cells = next(_rows(head, delimiter, None), (0, []))
        width = len(cells) if isinstance(cells, list) else first.count(delimiter) + 1
        check_width(width)
        names = [str(number) for number in range(1, max(width, 1) + 1)]

    # GLUE's TSV files hold stray quotes that are plain text, while spreadsheets quote as in CSV.
    sample = [line for line in head[max(header_line - 1, 0) :] if line.strip()]
    quotes_everything = all(line.startswith('"') for line in sample[: 1 if check_header else 5])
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


def _candidates(head: list[str], usual: str, given: str | None) -> list[str]:
    if given:
        if len(given) != 1 or given in '"\r\n':
            raise DataError(f"{quote(given)} cannot be a separator; give one character, such as ;")
        return [given]
    is_hive = all(_CONTROL_A in line for line in head[:5] if line.strip())
    return [_CONTROL_A] * is_hive + sorted(_DELIMITERS, key=lambda each: each != usual)


def _choose_delimiter(head: list[str], delimiters: list[str]) -> str:
    """With no header to go by: the one that cuts the most rows alike."""
    if len(delimiters) == 1 or delimiters[0] in (_CONTROL_A, "\t"):
        return delimiters[0]
    text = "".join(head)

    def fit(delimiter: str) -> tuple[float, bool, bool]:
        rows = [cells for _, cells in _rows(head, delimiter, None)]
        widths = Counter(len(cells) for cells in rows if isinstance(cells, list) and cells[1:])
        # In prose a space follows the mark, and a decimal comma stands between digits.
        is_bare = re.search(f"[{delimiter}](?! |(?<=\\d,)\\d)", text) is not None
        return max(widths.values(), default=0) / max(len(rows), 1), delimiter == "\t", is_bare

    fits = {each: fit(each) for each in delimiters}
    best = [each for each in delimiters if fits[each] == max(fits.values())]
    if len(best) > 1 and fits[best[0]][0]:
        raise DataError(
            f"with no header, its separator could be {' or '.join(map(quote, best))}; add a "
            f"header, or a first line such as sep={best[-1]}"
        )
    return best[0]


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
            check_width(len(names))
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
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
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

    reread = 0
    while True:
        taken.clear()
        try:
            cells = next(csv.reader(feed(), delimiter=delimiter, strict=True))
            if lenient_width and not _needed_its_quotes(cells, taken, delimiter, lenient_width):
                raise csv.Error
        except StopIteration:
            return
        except csv.Error as error:
            if (reread := reread + len(taken) - 1) > _MOST_REREAD_LINES + taken[-1][0]:
                raise DataError(f"many of its quotes are not closed; {_QUOTING}") from None
            returned.extendleft(reversed(taken[1:]))
            if not lenient_width:
                yield taken[0][0], _broken(error)
                continue
            cells = taken[0][1].rstrip("\r\n").split(delimiter)
        if any(cell.strip() for cell in cells) or taken[0][1].strip() == '""':  # an empty text
            is_typed = not lenient_width and len(taken) == 1
            yield taken[0][0], _unpad(cells, taken[0][1], delimiter) if is_typed else cells


def _broken(error: csv.Error) -> DataError:
    if "field limit" in str(error):
        return DataError(
            f"a cell is longer than {MAX_LINE_CHARS:,} characters; split it, or close its quote"
        )
    return DataError(f"the quoting is broken ({error}); {_QUOTING}")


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
    named = next(index for index in range(len(names), 0, -1) if names[index - 1])
    if len(cells) < named or (any(cell.strip() for cell in cells[named:]) and not allow_extra):
        raise DataError(
            f"the row has {len(cells)} fields and the table has {named}; fill in missing fields, "
            f"and put a text that holds {quote(delimiter)} or a line break in double quotes"
        )
    return dict(zip(names, cells, strict=False))
