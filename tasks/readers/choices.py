"""Multiple-choice records: their choices, and which of them is right."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from string import ascii_lowercase
from typing import Any, NamedTuple

from ..errors import DataError, quote
from .cells import as_index, fold_label
from .options import Notify, Record
from .printed import unpack

_RACE_LISTS = {"questions": "question", "options": "options", "answers": "answer"}


class Answered(NamedTuple):
    choices: list[Any]
    answer: Any  # as the file spells it


def split_questions(records: Iterable[Record]) -> Iterator[Record]:
    """RACE keeps all the questions on a passage in one record."""
    for record in records:
        number, place, fields = record[:3]
        if isinstance(fields, DataError) or not isinstance(unpack(fields.get("questions")), list):
            yield record
            continue
        lists = {one: unpack(fields[many]) for many, one in _RACE_LISTS.items() if many in fields}
        count = len(lists["question"])
        if any(not isinstance(each, list) or len(each) != count for each in lists.values()):
            remedy = "give each question one list of options and one answer"
            yield Record(number, place, DataError(f"its lists differ in length; {remedy}"))
            continue
        shared = {name: value for name, value in fields.items() if name not in _RACE_LISTS}
        for index in range(count):
            own = {name: each[index] for name, each in lists.items()}
            yield Record(number, f"{place}, question {index + 1}", shared | own)


def read_choices(cells: list[Any]) -> list[Any]:
    """From a column for each choice, or from one that lists them."""
    choices = unpack(cells[0], may_be_prose=False) if len(cells) == 1 else cells
    if isinstance(choices, dict):  # {"label": [...], "text": [...]}, as in ARC
        choices = choices.get("text")
    if not isinstance(choices, list):
        raise DataError(f'{quote(cells[0])} is not a list of choices; write ["one", "another"]')
    # Prodigy's options and Label Studio's are objects.
    choices = [x.get("text", x.get("value")) if isinstance(x, dict) else x for x in choices]
    choices = [str(each) if type(each) in (int, float) else each for each in choices]
    while choices and choices[-1] in (None, ""):  # a row may have fewer than the table
        choices.pop()
    return choices


def _from_zero(row: Answered) -> int | None:
    return as_index(row.answer)


def _from_one(row: Answered) -> int | None:
    return position - 1 if (position := as_index(row.answer)) else None


def _by_letter(row: Answered) -> int | None:
    letter = fold_label(row.answer)
    return ascii_lowercase.index(letter) if letter in list(ascii_lowercase) else None


def _by_text(row: Answered) -> int | None:
    texts = [fold_label(choice) for choice in row.choices]
    return texts.index(answer) if (answer := fold_label(row.answer)) in texts else None


_TEXT = "the right choice's text"
_SPELLINGS: dict[str, Callable[[Answered], int | None]] = {
    _TEXT: _by_text,
    "positions from 0": _from_zero,
    "positions from 1": _from_one,
    "letters from A": _by_letter,
}


def choice_converter(rows: Sequence[Answered], notify: Notify) -> Callable[[Answered], int]:
    """One spelling holds for the whole file: the one that fits the most rows."""

    def index_in(row: Answered, spelling: str) -> int | None:
        index = _SPELLINGS[spelling](row)
        return index if index is not None and index < len(row.choices) else None

    readings = {each: [index_in(row, each) for row in rows] for each in _SPELLINGS}
    spelling = min(readings, key=lambda each: readings[each].count(None))
    rivals = [each for each in readings if None not in readings[each]]
    if spelling == _TEXT and any(readings[each] != readings[_TEXT] for each in rivals):
        raise DataError(
            f"its answers could be {' or '.join(rivals)}; write them another way, such as "
            "letters in place of numbers"
        )
    notify(f"answers are read as {spelling}")

    def convert(row: Answered) -> int:
        if (index := index_in(row, spelling)) is None:
            raise DataError(
                f"{quote(row.answer)} names none of its {len(row.choices)} choices; write every "
                "answer the same way: as a position, a letter or the choice's text"
            )
        return index

    return convert
