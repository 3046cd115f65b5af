"""A user's training files: their labels, a dev part, and the windows to learn from."""

from collections import Counter
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...checkpoints.out_of_fold import read_choices, row_key
from ...tasks.base import AnyTask, Example
from ...tasks.errors import DataError, InputError, quote
from ...tasks.holding_out import hold_out, split_folds
from ...tasks.progress import Progress, check_examples
from ...tasks.readers.files import convert_rows, read_examples, read_labelled_rows
from ...tasks.readers.options import ReadOptions
from ...tasks.registry import build_task, new_settings, reader_for, task_type
from ...tasks.supervision import Supervised
from ...tasks.text.tokens import TextEncoder
from ..model.pretrained import BaseCheckpoint
from ..recipe import Recipe
from .linear_heads import label_words

_SHOWN_LABELS = 12
_FEW_ROWS = 2000  # a tenth of these is too few to score on
_FOLDS = 3
_LEAST_NEW_ROWS = 30


@dataclass(frozen=True)
class TrainingData:
    task: AnyTask
    keeps_head: bool
    items: list[Supervised]  # with a vector head, one for each of `train`, and then labels' names
    dev: list[Example]  # with folds, the first rows of `train`
    train: list[Example] = field(default_factory=list)
    folds: list[list[int]] = field(default_factory=list)  # places in both `items` and `dev`
    earlier_choices: dict[str, Any] = field(default_factory=dict)  # the checkpoint's, out of fold
    has_vector_head: bool = False
    has_baseline: bool = False
    may_keep_baseline: bool = False

    @property
    def has_few_rows(self) -> bool:
        return len(self.train) < _FEW_ROWS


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
    keeps_head &= recipe.head in ("auto", "vector" if base.vector_head else "standard")
    reader = reader_for(saved if saved and keeps_head else settings)
    settings = new_settings(name, settings.max_length, reader.labels if keeps_head else labels)
    fixed = task_type(name).format_1_settings if is_format_1 else {}
    fitted = reader.fitted(rows, train_path, dict(recipe) | fixed, progress.note)
    settings = settings.model_copy(update=fitted | fixed)
    task = build_task(settings, TextEncoder(base.tokenizer))

    examples, documents = convert_rows(train_path, rows, settings, progress.note)
    fits_vectors = task.has_classes and all(isinstance(x.input, str) for x in examples)
    if recipe.head == "vector" and not fits_vectors:
        raise InputError("head: vector is for classification or multi-label of single texts")
    fits_vectors &= not is_format_1
    is_small = len(examples) < _FEW_ROWS
    on_vectors = fits_vectors and _wants_vectors(base, recipe, keeps_head, is_small)
    keeps_head &= on_vectors or not base.vector_head
    _describe_head(base, keeps_head, on_vectors, progress)

    folds: list[list[int]] = []
    earlier = read_choices(base.source.folder) if base.settings else {}
    if dev_path:
        train, dev = examples, read_examples(dev_path, settings, options, progress.note)
    elif on_vectors and is_small and not recipe.chooses_on_dev:
        train, dev, folds = _cross_validated(name, examples, earlier)
        check_examples(task, train, progress)
        progress.note(f"{len(train):,} examples to train on, and {len(dev):,} scored over folds")
    else:
        train, dev = hold_out(name, examples, documents)
    if not folds:
        check_parts(task, train, dev, dev_path, progress)
    if learnt := sum(row_key(example) in earlier for example in dev):
        problem = f"checkpoint has already learnt {learnt:,} of the rows that it is scored on"
        if recipe.sure_accuracy is not None:
            raise InputError(f"the {problem}; for --sure-accuracy, give other rows as --dev")
        progress.note(f"The {problem}, which flatters it")
    if counts := Counter(label for each in train for label in reader.counted(each.target)):
        shown = [f"{quote(label)} {count:,}" for label, count in counts.most_common(_SHOWN_LABELS)]
        more = f" and {len(counts) - len(shown)} more" if len(counts) > len(shown) else ""
        progress.note(f"Labels: {', '.join(shown)}{more}")
    parameters = task.parameters_type.parse(task.format_1_parameters if is_format_1 else {})
    names = named_examples(task) if on_vectors else []
    return TrainingData(
        task,
        keeps_head,
        task.supervise([*train, *names], parameters, progress.note),
        dev,
        train,
        folds,
        earlier,
        has_vector_head=on_vectors,
        has_baseline=fits_vectors and not keeps_head,
        may_keep_baseline=on_vectors or (recipe.head == "auto" and not recipe.is_set_by_hand),
    )


def _cross_validated(
    name: str, examples: list[Example], earlier: Container[str]
) -> tuple[list[Example], list[Example], list[list[int]]]:
    """The rows to train on, which begin with those to score on; and the folds of those.

    A row that the checkpoint has learnt is not scored, unless there are too few others.
    """
    new = [example for example in examples if row_key(example) not in earlier]
    if len(new) >= _LEAST_NEW_ROWS:
        with suppress(DataError):
            learnt = [example for example in examples if row_key(example) in earlier]
            return new + learnt, new, split_folds(name, new, _FOLDS)
    return examples, examples, split_folds(name, examples, _FOLDS)


def _describe_head(
    base: BaseCheckpoint, keeps_head: bool, on_vectors: bool, progress: Progress
) -> None:
    if keeps_head:
        progress.note("Continuing the checkpoint's own head")
    elif base.settings is not None:
        progress.note(
            "The checkpoint's head is for another task or other labels: it gets a new one"
        )
    if on_vectors and not keeps_head:
        pooling = base.pooling or "mean"
        progress.note(f"The head starts from the data, on each text's {pooling} vector")
    elif base.pooling and not on_vectors:
        progress.note("Only the encoder is trained: its pooling is left out")


def _wants_vectors(base: BaseCheckpoint, recipe: Recipe, keeps_head: bool, is_small: bool) -> bool:
    """A random head on the first token throws away what an embedding model knows.

    It also needs more steps than a small file gives, whatever the model.
    """
    if keeps_head:
        return base.vector_head is not None
    if recipe.head != "auto":
        return recipe.head == "vector"
    return base.pooling is not None or (is_small and not recipe.is_set_by_hand)


def named_examples(task: AnyTask) -> list[Example]:
    worded = {label: label_words(label) for label in task.settings.labels}
    return [Example(words, task.answer_of(label)) for label, words in worded.items() if words]


def check_parts(
    task: AnyTask, train: list[Example], dev: list[Example], path: Path | None, progress: Progress
) -> None:
    check_examples(task, [*train, *dev], progress)
    origin = f"from {path}" if path else "held out"
    progress.note(f"{len(train):,} examples to train on, and {len(dev):,} {origin} for dev")
