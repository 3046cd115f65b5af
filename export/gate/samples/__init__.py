"""Built-in English texts for calibration and for the gate, written for this project.

They carry no labels: the gate compares a model with itself. Calibration and probes share no text.
"""

import re
from importlib.resources import files
from typing import Any, Literal

from ....tasks.settings import TaskSettings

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
    sentences = [part for context in contexts for part in re.split(r"(?<=\w\w\.) ", context)]
    if settings.task == "generation":
        return sentences[::2] if settings.use == "translation" else contexts
    if settings.task == "features":
        return [*remarks, *sentences, *contexts[::4]]
    if settings.task == "fill-mask":
        halves = [_halves(text) for text in sentences + remarks if " " in text]
        return [f"{start} {settings.mask_token} {end.partition(' ')[2]}" for start, end in halves]
    if settings.task == "multiple-choice":  # a sentence's true ending, among two of others
        halves = [_halves(text) for text in sentences + remarks if " " in text]
        endings = [ending for _, ending in halves]
        return [
            {"context": start, "choices": [endings[index - step] for step in (7, 0, 19)]}
            for index, (start, _) in enumerate(halves)
        ]
    # A checkpoint does not say whether it was trained on single texts or pairs, so it gets both.
    pairs = [
        {"text": question, "text_pair": context.partition(". ")[0] + "."}
        for context, question, *_ in passages
    ]
    return [*remarks, *sentences, *contexts[::4], *pairs]


def stored_probes(settings: TaskSettings) -> list[list[str]]:
    """A few texts and pairs for the manifest, which must hold none of the user's own."""
    count = 2 if settings.task in ("qa", "ner", "features", "generation") else 12  # many rows
    inputs = builtin_inputs(settings, "probes")
    chosen = inputs[:: len(inputs) // count][:count]
    if settings.task == "multiple-choice":
        return [[item["context"], item["choices"][0]] for item in chosen]
    return [[item] if isinstance(item, str) else list(item.values()) for item in chosen]


def _halves(sentence: str) -> tuple[str, str]:
    words = sentence.split()
    return " ".join(words[: len(words) // 2]), " ".join(words[len(words) // 2 :])


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8").strip()
