"""Built-in English texts for calibration and for the gate, written for this project.

They carry no labels: the gate compares a model with itself. Calibration and probes share no text.
"""

from importlib.resources import files
from typing import Any, Literal

from ...tasks.settings import TaskSettings

Use = Literal["calibration", "probes"]


def builtin_inputs(settings: TaskSettings, use: Use) -> list[Any]:
    passages = [block.split("\n") for block in _read(f"{use}_passages.txt").split("\n\n")]
    if settings.task == "qa":
        return [
            {"question": question, "context": context}
            for context, *questions in passages
            for question in questions
        ]
    remarks = _read(f"{use}_remarks.txt").split("\n")
    contexts = [context for context, *_ in passages]
    if settings.task == "ner":
        return contexts + remarks[::4]
    # A checkpoint does not say whether it was trained on single texts or pairs, so it gets both.
    pairs = [
        {"text": question, "text_pair": context.partition(". ")[0] + "."}
        for context, question, *_ in passages
    ]
    return [*remarks, *contexts[::4], *pairs]


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8").strip()
