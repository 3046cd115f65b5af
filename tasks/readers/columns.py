"""Which of a record's fields hold the input, and which the right answer."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import DataError, quote, quote_all
from ..settings import TaskSettings
from .cells import fold_name
from .label_studio import BOOKKEEPING, SIGNATURE
from .options import ReadOptions
from .tools import RESPONSES

# Usual names, in order of preference, as `fold_name` writes them.
_TEXTS = (
    "text sentence inputs input review comment commenttext message tweet utterance content body"
)
_PAIRS = (
    "text+textpair sentence1+sentence2 premise+hypothesis question1+question2 question+sentence "
    "1string+2string texta+textb text1+text2 sentencea+sentenceb query+passage"
)
_INPUTS = {
    "qa": "question+context question+passage question+text",
    "ner": f"text+spans text+entities text+ents text+annotation tokens words {_TEXTS}",
    "multiple-choice": "context+question article+question passage+question sent1+sent2 "
    f"context ctx startphrase premise question {_TEXTS}",
    "generation": f"source src dialogue article document context prompt {_TEXTS}",
    "features": _TEXTS,
    "fill-mask": _TEXTS,
    "classification": f"{_PAIRS} {_TEXTS}",
}
_TARGETS = {
    "qa": "answers answer answertext",
    "ner": "spans entities tags nertags labels label ents",
    "multiple-choice": "label answer answerkey correct gold target",
    "generation": "target tgt summary summary1+summary2+summary3 highlights response translation "
    "output",
    "regression": "label score target similarity rating",
    "classification": "label labels goldlabel category class intent sentiment target quality "
    "isduplicate tags",
}
_CHOICE_LIST = re.compile("choices|options|endings")
_ONE_CHOICE = re.compile(r"(choice|option|ending|answer)(\d+|[a-j])|[a-j]")
_ROW_NUMBER = re.compile("id|idx|index|row|unnamed0")
# If only half of a pair is left, the text's column is missing.
_HALF_A_PAIR = re.compile(r"premise|hypothesis|textpair|\D+[12]")


class Columns(NamedTuple):
    inputs: tuple[str, ...]  # one text, a pair, or a question and its context
    targets: tuple[str, ...]  # none if unlabelled; several for 0/1 columns, or for references
    choices: tuple[str, ...] = ()

    def describe(self) -> str:
        parts = {"inputs": self.inputs, "choices": self.choices, "labels": self.targets}
        return ", ".join(
            f"{role} from {quote_all(names, most=5)}" for role, names in parts.items() if names
        )


class _Header:
    def __init__(self, names: Sequence[str], task: str) -> None:
        self.names = names
        self._task = task
        self._known = {fold_name(name): name for name in reversed(names) if fold_name(name)}
        self._questions = [name for name in names if name.endswith(RESPONSES)]
        self._known |= {fold_name(name.removesuffix(RESPONSES)): name for name in self._questions}
        self._is_studio = self._known.keys() >= SIGNATURE

    def given(self, name: str) -> str:
        if name not in self.names and fold_name(name) not in self._known:
            raise DataError(
                f"there is no column {quote(name)}; choose from {quote_all(self.names)}"
            )
        return name if name in self.names else self._known[fold_name(name)]

    def given_list(self, names: str) -> tuple[str, ...]:
        return (names,) if names in self.names else tuple(map(self.given, names.split(",")))

    def usual(self, choices: dict[str, str]) -> tuple[str, ...]:
        for choice in choices.get(self._task, choices["classification"]).split():
            if all(part in self._known for part in choice.split("+")):
                return tuple(self._known[part] for part in choice.split("+"))
        return ()

    def others(self, *taken: str) -> tuple[str, ...]:
        unused = BOOKKEEPING if self._is_studio else ()
        return tuple(x for x in self.names if x and x not in taken and fold_name(x) not in unused)

    def annotated(self) -> tuple[str, ...]:
        """The label's column in a tool's export, if only one can be it."""
        if self._questions:
            found = tuple(self._questions)
        elif self._is_studio and (inputs := self.usual(_INPUTS)):
            # A control that has the name of an input takes its column, and the input is renamed.
            found = tuple(x for x in self.others(*inputs) if not x.startswith("_data_"))
            if self._task == "multiple-choice":
                patterns = (_CHOICE_LIST, _ONE_CHOICE)
                found = tuple(x for x in found if not any(y.fullmatch(x) for y in patterns))
        elif self._task == "generation" and set(self.others("id", "Comments")) == {"text", "label"}:
            found = ("label",)  # doccano's
        else:
            found = ("annotation",) if {"annotation", "status"} <= set(self.names) else ()
        return found if len(found) == 1 else ()


def choose_columns(
    names: Sequence[str], settings: TaskSettings, options: ReadOptions, labelled: bool
) -> Columns:
    header, task = _Header(names, settings.task), settings.task
    targets = header.usual(_TARGETS) or header.annotated()
    if options.label_column and task in ("multi-label", "generation"):
        targets = header.given_list(options.label_column)
    elif options.label_column:
        targets = (header.given(options.label_column),)
    if settings.task == "multi-label" and not targets and set(settings.labels) <= set(names):
        targets = settings.labels

    if task == "multiple-choice":
        inputs, choices = _context_and_choices(header, targets, options)
    else:
        inputs, choices = _texts(header, targets, task, options), ()
    if task == "multi-label" and not targets:
        others = header.others(*inputs)
        flags = tuple(name for name in others if not _ROW_NUMBER.fullmatch(fold_name(name)))
        targets = flags if len(flags) > 1 else ()
    if labelled and not targets:
        raise DataError(f"none of {quote_all(names)} is known to be the label; use --label-column")
    return Columns(inputs, targets if labelled else (), choices)


def _texts(
    header: _Header, targets: tuple[str, ...], task: str, options: ReadOptions
) -> tuple[str, ...]:
    inputs = header.usual(_INPUTS)[: 1 if task == "ner" else 2]
    if options.text_column:
        inputs = (header.given(options.text_column), *inputs[1 : 2 if task == "qa" else 1])
    others = header.others(*targets)
    if not inputs and len(others) == 1 and (targets or not options.header):
        name = fold_name(others[0])
        is_other = _ROW_NUMBER.fullmatch(name) or _HALF_A_PAIR.fullmatch(name)
        inputs = () if is_other or others[0].startswith("_") else others  # as in _view_id
    if inputs and options.pair_column:
        inputs = (inputs[0], header.given(options.pair_column))

    names = quote_all(header.names)
    if task == "qa" and len(inputs) != 2:
        raise DataError(
            f"QA needs a 'question' and a 'context', and the fields are {names}; "
            "name them with --text-column and --pair-column"
        )
    if not inputs:
        raise DataError(f"none of {names} is known to be the text; use --text-column")
    return inputs


def _context_and_choices(
    header: _Header, targets: tuple[str, ...], options: ReadOptions
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """There is no context if each choice is a whole text."""
    inputs = header.given_list(options.text_column) if options.text_column else None
    inputs = inputs or header.usual(_INPUTS)
    if len(inputs) > 2:
        raise DataError("--text-column takes the context, or the context and the question")
    others = header.others(*inputs, *targets)
    if options.pair_column:
        choices = header.given_list(options.pair_column)
    elif options.header:
        lists, singles = (
            tuple(name for name in others if pattern.fullmatch(fold_name(name)))
            for pattern in (_CHOICE_LIST, _ONE_CHOICE)
        )
        # An answer's position follows the columns' numbers or letters, wherever they stand.
        choices = lists[:1] or tuple(
            sorted(singles, key=lambda x: (len(fold_name(x)), fold_name(x)))
        )
    else:
        choices = others
    if not choices:
        raise DataError(
            f"none of {quote_all(header.names)} is known to hold the choices; list their columns "
            "with --pair-column, as in 'first,second,third'"
        )
    return inputs, choices
