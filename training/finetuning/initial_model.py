"""The model that fine-tuning starts from: a checkpoint's encoder, with a task's head."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ...checkpoints.config import TAGGER_KEY, TaggerConfig
from ...checkpoints.saved_task import HEADS, PROBLEM_TYPES
from ...tasks.registry import task_type
from ...tasks.settings import Layers, TaskSettings
from ..model.pretrained import BaseCheckpoint, load_pretrained, save_model
from ..model.tagger import Tagger
from ..model.task_model import TaskModel

CLASS_ENDINGS = {head: ending for ending, head in HEADS.items()} | {"mask": "ForMaskedLM"}


def load_model(base: BaseCheckpoint, settings: TaskSettings, *, keep_head: bool) -> TaskModel:
    head, loss = task_type(settings.task).head, task_type(settings.task).loss
    pretrained = load_pretrained(
        base,
        CLASS_ENDINGS[head],
        problem_type=PROBLEM_TYPES[loss] if head == "text" else None,
        **label_maps(getattr(settings, "labels", ("LABEL_0", "LABEL_1"))),
    )
    if not keep_head:  # an old head of the same shape would have been loaded
        last = pretrained.get_submodule(base.config.family.module(f"{head}.classifier"))
        torch.nn.init.normal_(last.weight, std=pretrained.config.initializer_range)
        torch.nn.init.zeros_(last.bias)
    return TaskModel(pretrained, base.config, head)


def load_tagger(
    base: BaseCheckpoint, layers: Layers, labels: Sequence[str], *, keep_head: bool
) -> Tagger:
    tagger = Tagger(base.config, layers, len(labels))
    if keep_head and base.weights:
        read, shapes = base.weights.tensors.read, tagger.state_dict().items()
        tagger.load_state_dict({k: torch.tensor(read(f"tagger.{k}", *v.shape)) for k, v in shapes})
    return tagger


def save_tagger(
    tagger: torch.nn.Module,
    layers: Layers,
    labels: Sequence[str],
    base: BaseCheckpoint,
    folder: Path,
    extra_config: dict[str, Any],
) -> None:
    """Beside the bare encoder, so that transformers does not take it for a linear head."""
    pretrained = load_pretrained(base, "Model", **label_maps(labels))
    pretrained.tagger = tagger
    # cuDNN keeps an LSTM's weights in one buffer, which safetensors would refuse as shared.
    for parameter in tagger.parameters():
        parameter.data = parameter.data.to("cpu", copy=True)
    extra_config = extra_config | {TAGGER_KEY: TaggerConfig(layers=layers).model_dump()}
    save_model(pretrained, base, folder, extra_config)


def label_maps(labels: Sequence[str]) -> dict[str, Any]:
    ids = {label: index for index, label in enumerate(labels)}
    return {"id2label": dict(enumerate(labels)), "label2id": ids}
