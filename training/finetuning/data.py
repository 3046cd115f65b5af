"""A user's training files: their labels, a dev part, and the windows to learn from."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...tasks.base import AnyTask, Example
from ...tasks.errors import DataError, quote
from ...tasks.holding_out import hold_out
from ...tasks.progress import Progress, check_examples
from ...tasks.readers.cells import fold_label
from ...tasks.readers.entities import Tagged
from ...tasks.readers.files import convert_rows, read_examples, read_labelled_rows
from ...tasks.readers.labels import find_labels
from ...tasks.readers.options import ReadOptions
from ...tasks.registry import build_task, new_settings
from ...tasks.settings import TaskName
from ...tasks.supervision import Supervised, supervise
from ...tasks.text.tokens import TextEncoder
from ..model.pretrained import BaseCheckpoint
from ..recipe import Recipe

_SLIPS = 0.05  # of the spans
_SHOWN_LABELS = 12


@dataclass(frozen=True)
class TrainingData:
    task: AnyTask
    keeps_head: bool
    items: list[Supervised]
    dev: list[Example]


def load_data(
    name: TaskName,
    base: BaseCheckpoint,
    train_path: Path,
    dev_path: Path | None,
    options: ReadOptions,
    progress: Progress,
    recipe: Recipe,
    *,
    reads_whole_texts: bool = False,
) -> TrainingData:
    """`reads_whole_texts` is for an NER run that began so, and must go on with the same windows."""
    max_length = base.config.max_length
    rows = read_labelled_rows(train_path, new_settings(name, max_length), options, progress.note)
    labels = find_labels(name, [row.label for row in rows], train_path)
    inherited = getattr(base.settings, "labels", ())
    if name == "regression":
        fits = len(inherited) == 1
    elif name == "ner":
        fits = set(labels) <= set(inherited)
    else:
        fits = set(map(fold_label, labels)) <= set(map(fold_label, inherited))
    fits &= recipe.frozen == (base.config.tagger and base.config.tagger.layers)
    keeps_head = base.settings is not None and base.settings.task == name and fits
    if keeps_head:
        progress.note("Continuing the checkpoint's own head")
    elif base.settings is not None:
        progress.note(
            "The checkpoint's head is for another task or other labels: it gets a new one"
        )
    settings = new_settings(name, max_length, inherited if keeps_head else labels)
    if recipe.document_context:
        if all(row.document is None for row in rows):
            raise DataError(
                f"{train_path} marks no documents; add -DOCSTART- lines or a 'document' field, "
                "or leave out --document-context"
            )
        settings = settings.model_copy(update={"document_context": True})
    if name == "ner" and not reads_whole_texts:
        was_inside = keeps_head and base.config.inside_words
        inside = _tags_inside_words([row.label for row in rows], recipe, progress, was_inside)
        settings = settings.model_copy(update={"inside_words": inside})
    task = build_task(settings, TextEncoder(base.tokenizer))

    examples, documents = convert_rows(train_path, rows, settings, progress.note)
    if dev_path:
        train, dev = examples, read_examples(dev_path, settings, options, progress.note)
    else:
        train, dev = hold_out(name, examples, documents)
    check_examples(task, [*train, *dev], progress)
    origin = f"from {dev_path}" if dev_path else "held out"
    progress.note(f"{len(train):,} examples to train on, and {len(dev):,} {origin} for dev")
    if counts := _label_counts(name, train):
        shown = [f"{quote(label)} {count:,}" for label, count in counts.most_common(_SHOWN_LABELS)]
        more = f" and {len(counts) - len(shown)} more" if len(counts) > len(shown) else ""
        progress.note(f"Labels: {', '.join(shown)}{more}")
    parameters = {"split": "none"} if reads_whole_texts else {}
    return TrainingData(task, keeps_head, supervise(task, train, progress.note, **parameters), dev)


def _tags_inside_words(
    rows: Sequence[Tagged], recipe: Recipe, progress: Progress, inherited: bool
) -> bool:
    """Many languages write particles onto a name. A few such spans are only slips of the mouse."""
    if recipe.inside_words is not None:
        return recipe.inside_words
    inside = sum(row.inside_words for row in rows)
    spans = sum(tag.startswith("B-") for row in rows for tag in row.tags)
    if inside <= _SLIPS * spans:
        return inherited
    progress.note(
        f"{inside:,} of the {spans:,} spans start or end inside a word, so the model will tag each "
        "piece of a word; if their offsets are slips, set 'inside_words: false' in a --recipe"
    )
    return True


def _label_counts(name: TaskName, examples: Sequence[Example]) -> Counter[str]:
    targets = [example.target for example in examples]
    if name == "multi-label":
        return Counter(label for target in targets for label in sorted(target))
    if name == "ner":
        return Counter(entity.kind for target in targets for entity in target.entities)
    if name == "qa":
        return Counter("answerable" if target else "unanswerable" for target in targets)
    if name == "multiple-choice":
        return Counter(f"choice {target}" for target in targets)
    return Counter(targets if name == "classification" else ())
