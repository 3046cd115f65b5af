"""Which of a record's fields hold the input, and which the right answer."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import DataError, quote, quote_all
from ..settings import TaskSettings
from .options import ReadOptions

# Usual names, in order of preference, as `_simplify` writes them.
_TEXTS = (
    "text sentence inputs input review comment commenttext message tweet utterance content body"
)
_PAIRS = (
    "text+textpair sentence1+sentence2 premise+hypothesis question1+question2 question+sentence "
    "1string+2string texta+textb text1+text2 sentencea+sentenceb query+passage"
)
_INPUTS = {
    "qa": "question+context question+passage",
    "ner": f"tokens words {_TEXTS}",
    "classification": f"{_PAIRS} {_TEXTS}",
}
_TARGETS = {
    "qa": "answers answer answertext",
    "ner": "tags nertags labels",
    "regression": "label score target similarity rating",
    "classification": "label labels goldlabel category class intent sentiment target quality "
    "isduplicate tags",
}
# Row numbers and halves of a pair: if only these are left, the text's column is missing.
_NOT_A_TEXT = re.compile(r"id|idx|index|row|unnamed0|premise|hypothesis|textpair|\D+[12]")


class Columns(NamedTuple):
    inputs: tuple[str, ...]  # one text, a pair, or a question and its context
    targets: tuple[str, ...]  # none if unlabelled; several for one 0/1 column per label

    def describe(self) -> str:
        targets = f", labels from {quote_all(self.targets, most=5)}" if self.targets else ""
        return f"inputs from {quote_all(self.inputs)}{targets}"


def choose_columns(
    names: Sequence[str], settings: TaskSettings, options: ReadOptions, labelled: bool
) -> Columns:
    known = {_simplify(name): name for name in reversed(names)}

    def given(name: str) -> str:
        if name not in names and not (_simplify(name) and _simplify(name) in known):
            raise DataError(f"there is no column {quote(name)}; choose from {quote_all(names)}")
        return name if name in names else known[_simplify(name)]

    def usual(choices: dict[str, str]) -> tuple[str, ...]:
        for choice in choices.get(settings.task, choices["classification"]).split():
            if all(part in known for part in choice.split("+")):
                return tuple(known[part] for part in choice.split("+"))
        return ()

    targets = (given(options.label_column),) if options.label_column else usual(_TARGETS)
    if settings.task == "multi-label" and not targets and set(settings.labels) <= set(names):
        targets = settings.labels

    inputs = usual(_INPUTS)
    if options.text_column:
        inputs = (given(options.text_column), *inputs[1 : 2 if settings.task == "qa" else 1])
    others = [name for name in names if name and name not in targets]
    is_only_choice = len(others) == 1 and not _NOT_A_TEXT.fullmatch(_simplify(others[0]))
    if not inputs and is_only_choice and (targets or not options.header):
        inputs = (others[0],)
    if inputs and options.pair_column:
        inputs = (inputs[0], given(options.pair_column))

    if settings.task == "qa" and len(inputs) != 2:
        raise DataError(
            f"QA needs a 'question' and a 'context', and the fields are {quote_all(names)}; "
            "name them with --text-column and --pair-column"
        )
    if not inputs:
        raise DataError(f"none of {quote_all(names)} is known to be the text; use --text-column")
    if labelled and not targets:
        raise DataError(f"none of {quote_all(names)} is known to be the label; use --label-column")
    return Columns(inputs, targets if labelled else ())


def _simplify(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())
