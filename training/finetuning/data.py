"""A user's training files: their labels, a dev part, and the windows to learn from."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from ...tasks.base import AnyTask, Example
from ...tasks.errors import quote
from ...tasks.holding_out import hold_out
from ...tasks.progress import Progress, check_examples
from ...tasks.readers.files import convert_rows, read_examples, read_labelled_rows
from ...tasks.readers.options import ReadOptions
from ...tasks.registry import build_task, new_settings, reader_for
from ...tasks.supervision import Supervised
from ...tasks.text.tokens import TextEncoder
from ..model.pretrained import BaseCheckpoint
from ..recipe import Recipe

_SHOWN_LABELS = 12


@dataclass(frozen=True)
class TrainingData:
    task: AnyTask
    keeps_head: bool
    items: list[Supervised]
    dev: list[Example]


def load_data(
    name: str,
    base: BaseCheckpoint,
    train_path: Path,
    dev_path: Path | None,
    options: ReadOptions,
    progress: Progress,
    recipe: Recipe,
    *,
    is_format_1: bool = False,
) -> TrainingData:
    """A run that began in format 1 must go on with the same windows."""
    settings = new_settings(name, base.config.max_length)
    rows = read_labelled_rows(train_path, settings, options, progress.note)
    labels = reader_for(settings).find_labels([row.label for row in rows], train_path)
    saved = base.settings if base.settings and base.settings.task == name else None
    keeps_head = saved is not None and reader_for(saved).fits(labels)
    keeps_head &= recipe.frozen == (base.config.tagger and base.config.tagger.layers)
    if keeps_head:
        progress.note("Continuing the checkpoint's own head")
    elif base.settings is not None:
        progress.note(
            "The checkpoint's head is for another task or other labels: it gets a new one"
        )
    reader = reader_for(saved if saved and keeps_head else settings)
    settings = new_settings(name, settings.max_length, reader.labels if keeps_head else labels)
    asked = dict(recipe) | ({"inside_words": False} if is_format_1 else {})
    settings = settings.model_copy(update=reader.fitted(rows, train_path, asked, progress.note))
    task = build_task(settings, TextEncoder(base.tokenizer))

    examples, documents = convert_rows(train_path, rows, settings, progress.note)
    if dev_path:
        train, dev = examples, read_examples(dev_path, settings, options, progress.note)
    else:
        train, dev = hold_out(name, examples, documents)
    check_parts(task, train, dev, dev_path, progress)
    if counts := Counter(label for each in train for label in reader.counted(each.target)):
        shown = [f"{quote(label)} {count:,}" for label, count in counts.most_common(_SHOWN_LABELS)]
        more = f" and {len(counts) - len(shown)} more" if len(counts) > len(shown) else ""
        progress.note(f"Labels: {', '.join(shown)}{more}")
    parameters = task.parameters_type.parse(task.format_1_parameters if is_format_1 else {})
    return TrainingData(task, keeps_head, task.supervise(train, parameters, progress.note), dev)


def check_parts(
    task: AnyTask, train: list[Example], dev: list[Example], path: Path | None, progress: Progress
) -> None:
    check_examples(task, [*train, *dev], progress)
    origin = f"from {path}" if path else "held out"
    progress.note(f"{len(train):,} examples to train on, and {len(dev):,} {origin} for dev")
