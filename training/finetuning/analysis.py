"""Where a model goes wrong on dev: which labels it confuses, and its worst single errors."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...tasks.base import AnyTask, Example
from ...tasks.classification import Classification
from ...tasks.metrics import squad as squad_metrics
from ...tasks.ner import on_words

_WORST_ERRORS = 25
_Pair = tuple[str | None, str | None]  # (right label, chosen label); None for no label


class Mistake(NamedTuple):
    severity: float  # comparable within one task only
    place: str
    text: str
    expected: str
    found: str


class LabelScore(NamedTuple):
    label: str
    precision: float
    recall: float
    f1: float
    support: int


@dataclass
class Analysis:
    confusion: Counter[_Pair] = field(default_factory=Counter)
    mistakes: list[Mistake] = field(default_factory=list)
    f1_by_threshold: list[tuple[float, float]] = field(default_factory=list)

    @property
    def worst(self) -> list[Mistake]:
        return sorted(self.mistakes, reverse=True)[:_WORST_ERRORS]

    @property
    def labels(self) -> list[str | None]:
        seen = {label for pair in self.confusion for label in pair}
        return sorted(seen, key=lambda label: (label is None, label))

    def label_scores(self) -> Iterator[LabelScore]:
        for label in filter(None, self.labels):
            hits = self.confusion[label, label]
            support = sum(count for (right, _), count in self.confusion.items() if right == label)
            chosen = sum(count for (_, found), count in self.confusion.items() if found == label)
            precision, recall = 100 * hits / max(chosen, 1), 100 * hits / max(support, 1)
            yield LabelScore(label, precision, recall, 200 * hits / (support + chosen), support)


def analyse(task: AnyTask, examples: Sequence[Example], results: Sequence[Any]) -> Analysis:
    """`results` are decoded with the task's scoring parameters."""
    analysis = Analysis()
    if task.settings.task == "qa":
        _add_answers(analysis, examples, results)
        return analysis
    for example, result in zip(examples, results, strict=True):
        if isinstance(task, Classification):
            _add_labels(analysis, example, task.choice(result), result)
        elif task.settings.task == "multiple-choice":
            _add_choice(analysis, example, result)
        elif task.settings.task == "generation":
            _add_text(analysis, example, result["generated_text"])
        else:
            _add_entities(analysis, example, result)
    return analysis


def _add_labels(analysis: Analysis, example: Example, chosen: Any, result: Any) -> None:
    right = example.target
    scores = {entry["label"]: entry["score"] for entry in result}
    if isinstance(right, str):
        analysis.confusion[right, chosen] += 1
        severity, shown = scores[chosen] - scores[right], (right, chosen)
    elif isinstance(right, set):
        analysis.confusion.update(
            (label if label in right else None, label if label in chosen else None)
            for label in right | chosen
        )
        severity = sum(abs(scores[label] - 0.5) for label in right ^ chosen)
        shown = (", ".join(sorted(right)), ", ".join(sorted(chosen)))
    else:
        severity, shown = abs(right - chosen), (f"{right:g}", f"{chosen:.3g}")
    if right != chosen:
        analysis.mistakes.append(Mistake(severity, example.place, _text(example), *shown))


def _add_choice(analysis: Analysis, example: Example, result: Any) -> None:
    chosen, right = result[0], next(each for each in result if each["index"] == example.target)
    analysis.confusion[f"choice {right['index']}", f"choice {chosen['index']}"] += 1
    if chosen is not right:
        severity, shown = chosen["score"] - right["score"], (right["choice"], chosen["choice"])
        analysis.mistakes.append(Mistake(severity, example.place, _text(example), *shown))


def _add_text(analysis: Analysis, example: Example, text: str) -> None:
    if text not in example.target:
        missed = 100 - squad_metrics.squad_scores([example.target], [text])["f1"]  # shared words
        analysis.mistakes.append(
            Mistake(missed, example.place, example.input, example.target[0], text)
        )


def _add_entities(analysis: Analysis, example: Example, result: Any) -> None:
    starts = [*example.target.word_starts, len(example.input)]
    right, found = (
        {(start, end): kind for kind, start, end in chunks}
        for chunks in (example.target.entities, on_words(result, example.target.word_starts))
    )
    spans = sorted(right | found)
    analysis.confusion.update((right.get(span), found.get(span)) for span in spans)
    if wrong := [span for span in spans if right.get(span) != found.get(span)]:
        expected, actual = (
            ", ".join(
                f"{example.input[starts[start] : starts[end]].strip()} ({kinds[start, end]})"
                for start, end in wrong
                if (start, end) in kinds
            )
            for kinds in (right, found)
        )
        analysis.mistakes.append(
            Mistake(len(wrong), example.place, example.input, expected, actual)
        )


def _add_answers(analysis: Analysis, examples: Sequence[Example], results: Sequence[Any]) -> None:
    golds = [[gold.text for gold in example.target] for example in examples]
    columns = golds, [r["answer"] for r in results], [r["null_margin"] for r in results]
    thresholds, scores = squad_metrics.f1_by_threshold(*columns)
    analysis.f1_by_threshold = list(zip(thresholds.tolist(), scores.tolist(), strict=True))
    _, threshold = squad_metrics.best_threshold(*columns)
    for example, gold, span, margin in zip(examples, *columns, strict=True):
        answer = "" if margin > threshold else span
        right, chosen = ("answer" if given else "no answer" for given in (gold, answer))
        analysis.confusion[right, chosen] += 1
        if not squad_metrics.squad_scores([gold], [answer])["f1"]:
            shown = " / ".join(dict.fromkeys(gold)), answer
            severity = abs(margin - threshold)
            analysis.mistakes.append(Mistake(severity, example.place, _text(example), *shown))


def _text(example: Example) -> str:
    item = example.input
    texts = [item] if isinstance(item, str) else item.values()
    return "\n".join(text for text in texts if isinstance(text, str))
