"""Reading an upload as training will. `checking.py` runs this module, and reads what it prints."""

import json
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...runtime.repository.root import Repository
from ...tasks.base import Example
from ...tasks.errors import DataError, MaskwellError
from ...tasks.holding_out import hold_out
from ...tasks.readers.files import convert_rows, read_examples, read_labelled_rows
from ...tasks.readers.labels import find_labels
from ...tasks.readers.lines import binary_format
from ...tasks.readers.workbooks import split_sheet
from ...tasks.registry import new_settings
from ...tasks.settings import DecodingDefaults, GenerationSettings, SpecialTokens, TaskSettings
from .record import TrainedTask
from .store import Job

_ANY_LENGTH = 512  # the readers use nothing of a model but its task and labels
_SHOWN_ROWS, _SHOWN_LABELS, _SHOWN_CHARS = 5, 50, 300


def preview(draft: Job) -> dict[str, Any]:
    record, notes = draft.read(), list[str]()
    train, dev, options = *draft.sources(record), record.settings.reading()
    _check_sheet(train, "sheet")
    if dev:
        _check_sheet(dev, "dev_sheet")
    if dev == train:
        raise DataError(
            "`sheet` and `dev_sheet` are the same; score on rows that are not trained on"
        )
    rows = read_labelled_rows(train, _settings(record.task), options, notes.append)
    labels: tuple[str, ...] = ()
    if record.task != "generation":
        labels = find_labels(record.task, [row.label for row in rows], train)
    settings = _settings(record.task, labels)
    examples, documents = convert_rows(train, rows, settings, notes.append)
    notes.append(f"train has {len(rows):,} examples")
    if dev:
        notes.append(
            f"dev has {len(read_examples(dev, settings, options, notes.append)):,} examples"
        )
    else:
        hold_out(record.task, examples, documents)  # refuses too few now, and not in the worker
    counts = Counter(label for each in examples for label in _labels(record.task, each.target))
    return {
        "notes": list(dict.fromkeys(map(draft.plain, notes))),
        "examples": [
            {"place": row.place, "input": _texts(each.input), "target": _target(record.task, each)}
            for row, each in zip(rows[:_SHOWN_ROWS], examples, strict=False)
        ],
        "labels": [[_cut(label), count] for label, count in counts.most_common(_SHOWN_LABELS)],
        "label_count": len(counts),
    }


def _check_sheet(source: Path, field: str) -> None:
    file, sheet = split_sheet(source)
    if not file.exists():  # the readers cut a path at its last #
        raise DataError(f"`{field}` cannot hold a #; rename the sheet")
    if sheet and binary_format(file) in (None, "Parquet"):
        raise DataError(f"{file} is not a workbook; leave `{field}` empty")


def _settings(task: TrainedTask, labels: tuple[str, ...] = ()) -> TaskSettings:
    if task != "generation":
        return new_settings(task, _ANY_LENGTH, labels)
    return GenerationSettings(
        max_length=_ANY_LENGTH,
        special=SpecialTokens(start=0, end=0),
        defaults=DecodingDefaults(max_new_tokens=_ANY_LENGTH),
        cache=(1, 1, 1),
    )


def _labels(task: TrainedTask, target: Any) -> Sequence[str]:
    if task == "ner":
        return [entity.kind for entity in target.entities]
    return [target] if task == "classification" else sorted(target) if task == "multi-label" else []


def _texts(item: Any) -> dict[str, str]:
    parts = item if isinstance(item, dict) else {"text": item}
    return {name: _cut(" | ".join(x) if isinstance(x, list) else x) for name, x in parts.items()}


def _target(task: TrainedTask, example: Example) -> str:
    text, target = example.input, example.target
    if task == "ner":
        edges = [*target.word_starts, len(text)]
        shown = [
            f"{text[edges[x.start] : edges[x.end]].strip()} ({x.kind})" for x in target.entities
        ]
    elif task == "qa":
        shown = [gold.text for gold in target]
    elif task == "multiple-choice":
        shown = [example.input["choices"][target]]
    else:
        shown = sorted(target) if isinstance(target, set | list) else [str(target)]
    return _cut(", ".join(shown))


def _cut(text: object) -> str:
    whole = str(text)
    return whole if len(whole) <= _SHOWN_CHARS else f"{whole[:_SHOWN_CHARS]}…"


def _main(folder: Path) -> None:
    draft = Job(folder, Repository(folder))
    try:
        print(json.dumps(preview(draft)))
    except MaskwellError as error:
        print(json.dumps({"error": draft.plain(error)}))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
