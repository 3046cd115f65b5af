"""Loading a checkpoint for training, and saving the result as an ordinary Hugging Face folder."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer

from ..checkpoints.config import ModelConfig, read_config, saved_head, task_settings
from ..checkpoints.families import Head
from ..checkpoints.source import Source, find_source
from ..checkpoints.tokenizer import load_tokenizer
from ..checkpoints.weights import Weights
from ..tasks.settings import TaskSettings
from .encoder import PackedModel

_AUTO_CLASSES = {
    "text": transformers.AutoModelForSequenceClassification,
    "token": transformers.AutoModelForTokenClassification,
    "span": transformers.AutoModelForQuestionAnswering,
}
_PROBLEM_TYPES = {
    "classification": "single_label_classification",
    "multi-label": "multi_label_classification",
    "regression": "regression",
}


@dataclass(frozen=True)
class Base:
    """The checkpoint that a run starts from."""

    source: Source
    config: ModelConfig
    tokenizer: Tokenizer
    settings: TaskSettings | None  # of its trained head, if it has one


def open_base(name: str) -> Base:
    source = find_source(name)
    config = read_config(source)
    tokenizer = load_tokenizer(source, config.family)
    weights = Weights(source, config)
    head = saved_head(config)
    settings = task_settings(config, head, len(weights.classifier(head).bias)) if head else None
    return Base(source, config, tokenizer, settings)


def load_model(base: Base, settings: TaskSettings, *, keep_head: bool) -> PackedModel:
    head: Head = "span" if settings.task == "qa" else "token" if settings.task == "ner" else "text"
    labels = getattr(settings, "labels", ("LABEL_0", "LABEL_1"))
    transformers.logging.set_verbosity_error()  # its report on a new head reads like a fault
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(base.source.folder)
    config.id2label = dict(enumerate(labels))
    config.label2id = {label: index for index, label in enumerate(labels)}
    config.problem_type = _PROBLEM_TYPES.get(settings.task)
    pretrained = _AUTO_CLASSES[head].from_pretrained(
        base.source.folder,
        config=config,
        dtype=torch.float32,
        use_safetensors=True,
        ignore_mismatched_sizes=True,
    )
    if not keep_head:  # an old head of the same shape would have been loaded
        last = pretrained.get_submodule(base.config.family.classifier_of(head))
        torch.nn.init.normal_(last.weight, std=config.initializer_range)
        torch.nn.init.zeros_(last.bias)
    return PackedModel(pretrained, base.config, head)


def save_model(model: PackedModel, base: Base, folder: Path, extra_config: dict[str, Any]) -> None:
    """config.json arrives last, so a folder that has one is complete."""
    with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as draft:
        model.pretrained.config.update(extra_config)
        model.pretrained.save_pretrained(draft)
        base.tokenizer.save(f"{draft}/tokenizer.json")
        # transformers reads options such as do_lower_case from these, not from tokenizer.json.
        for name in ("tokenizer_config.json", "special_tokens_map.json"):
            if (base.source.folder / name).is_file():
                Path(draft, name).write_bytes((base.source.folder / name).read_bytes())
        for path in sorted(Path(draft).iterdir(), key=lambda each: each.name == "config.json"):
            path.replace(folder / path.name)
