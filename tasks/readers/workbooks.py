"""A sheet of an Excel or OpenDocument workbook, which is held in memory."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import DataError, quote, quote_all
from .options import Notify, Record
from .tables import MAX_TITLE_LINES, CheckHeader, check_distinct


def split_sheet(path: Path) -> tuple[Path, str | None]:
    """`book.xlsx#dev` is the sheet `dev` of `book.xlsx`, unless a file has that whole name."""
    book, _, sheet = str(path).rpartition("#")
    return (Path(book), sheet) if not path.exists() and Path(book).is_file() else (path, None)


def read_workbook(
    path: Path, sheet: str | None, check_header: CheckHeader | None, notify: Notify
) -> Iterator[Record]:
    rows = _read_sheet(path, sheet)
    if not rows:
        return
    names = [str(number) for number in range(1, len(rows[0][1]) + 1)]
    if check_header:
        index, names = _find_header([cells for _, cells in rows], check_header)
        if index:
            notify(f"the header is in row {rows[index][0]}; the rows above it were skipped")
        rows = rows[index + 1 :]
    for number, (row, cells) in enumerate(rows, 1):
        yield Record(number, f"row {row}", dict(zip(names, cells, strict=True)))


def _read_sheet(path: Path, sheet: str | None) -> list[tuple[int, list[str]]]:
    """The rows that are not blank, each with its number."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with path.open("rb") as file:  # so that the content, not the suffix, gives the format
            book = CalamineWorkbook.from_filelike(file)
            filled = [name for name in book.sheet_names if book.get_sheet_by_name(name).height]
            if sheet is not None and sheet not in book.sheet_names:
                raise DataError(f"it has no sheet {quote(sheet)}; choose from {quote_all(filled)}")
            if sheet is None and len(filled) > 1:
                raise DataError(
                    f"the sheets {quote_all(filled)} all hold data; choose one, as in "
                    f"{quote(f'{path.name}#{filled[0]}')}"
                )
            if not filled:
                return []
            grid = book.get_sheet_by_name(sheet or filled[0]).to_python(skip_empty_area=False)
    except CalamineError as error:
        raise DataError(
            f"it is not a workbook that can be read ({error}); unpack it if it is an archive, or "
            "save it as CSV"
        ) from None
    rows = [(number, list(map(_as_text, cells))) for number, cells in enumerate(grid, 1)]
    return [(number, cells) for number, cells in rows if any(cell.strip() for cell in cells)]


def _as_text(cell: Any) -> str:
    """A sheet keeps every number as a float."""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def _find_header(rows: list[list[str]], check_header: CheckHeader) -> tuple[int, list[str]]:
    """The first row with several cells, as a title has one."""
    wide = (index for index, cells in enumerate(rows) if sum(map(bool, cells)) > 1)
    index = next(wide, 0)
    index = index if index < MAX_TITLE_LINES else 0
    names = [name.strip() for name in rows[index]]
    try:
        check_header(names)
    except DataError as complaint:
        raise DataError(f"{complaint}, with --no-header if the first row is data") from None
    check_distinct(names)
    return index, names
