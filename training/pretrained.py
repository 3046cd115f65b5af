"""Loading a checkpoint for training, and saving the result as an ordinary Hugging Face folder."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from tokenizers import Tokenizer

from ..checkpoints.config import (
    DOCUMENTS_KEY,
    INSIDE_WORDS_KEY,
    TAGGER_KEY,
    THRESHOLD_KEY,
    ModelConfig,
    Seq2SeqConfig,
    TaggerConfig,
    read_config,
    saved_head,
    task_settings,
)
from ..checkpoints.families import Head
from ..checkpoints.source import CheckpointError, Source, find_source
from ..checkpoints.tokenizer import load_tokenizer
from ..checkpoints.weights import Weights
from ..tasks.settings import Layers, TaskSettings
from .encoder import PackedEncoder
from .tagger import Tagger
from .task_model import TaskModel

# transformers reads options such as do_lower_case from these, not from tokenizer.json.
TOKENIZER_OPTIONS = ("tokenizer_config.json", "special_tokens_map.json")
_TASK_HEADS: dict[str, Head] = {"qa": "span", "ner": "token", "multiple-choice": "choice"}
_AUTO_CLASSES = {
    "choice": transformers.AutoModelForMultipleChoice,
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
    head = None if isinstance(config, Seq2SeqConfig) else saved_head(config)
    settings = task_settings(config, head, len(weights.classifier(head).bias)) if head else None
    return Base(source, config, tokenizer, settings)


def check_is_encoder(source: Source, config: ModelConfig) -> None:
    if isinstance(config, Seq2SeqConfig):
        raise CheckpointError(
            f"{source.name} is an encoder-decoder, which suits only --task generation and "
            "--method mass with --model; choose a BERT-family encoder"
        )


def load_pretrained(base: Base, auto_class: Any, **changes: Any) -> Any:
    """The checkpoint as a transformers model, less what we recorded about its old head."""
    silence_transformers()
    config = transformers.AutoConfig.from_pretrained(base.source.folder)
    for name in (TAGGER_KEY, DOCUMENTS_KEY, INSIDE_WORDS_KEY, THRESHOLD_KEY):
        vars(config).pop(name, None)
    config.update(changes)
    return auto_class.from_pretrained(
        base.source.folder,
        config=config,
        dtype=torch.float32,
        use_safetensors=True,
        ignore_mismatched_sizes=True,
    )


def load_model(base: Base, settings: TaskSettings, *, keep_head: bool) -> TaskModel:
    head = _TASK_HEADS.get(settings.task, "text")
    pretrained = load_pretrained(
        base,
        _AUTO_CLASSES[head],
        problem_type=_PROBLEM_TYPES.get(settings.task),
        **_label_maps(getattr(settings, "labels", ("LABEL_0", "LABEL_1"))),
    )
    if not keep_head:  # an old head of the same shape would have been loaded
        last = pretrained.get_submodule(base.config.family.classifier_of(head))
        torch.nn.init.normal_(last.weight, std=pretrained.config.initializer_range)
        torch.nn.init.zeros_(last.bias)
    return TaskModel(pretrained, base.config, head)


def load_encoder(base: Base) -> PackedEncoder:
    return PackedEncoder(load_pretrained(base, transformers.AutoModel), base.config)


def load_tagger(base: Base, layers: Layers, labels: Sequence[str], *, keep_head: bool) -> Tagger:
    tagger = Tagger(base.config, layers, len(labels))
    if keep_head:
        with safe_open(base.source.folder / "model.safetensors", "pt") as saved:
            names = tagger.state_dict()
            tagger.load_state_dict({name: saved.get_tensor(f"tagger.{name}") for name in names})
    return tagger


def save_tagger(
    tagger: torch.nn.Module,
    layers: Layers,
    labels: Sequence[str],
    base: Base,
    folder: Path,
    extra_config: dict[str, Any],
) -> None:
    """Beside the bare encoder, so that transformers does not take it for a linear head."""
    pretrained = load_pretrained(base, transformers.AutoModel, **_label_maps(labels))
    pretrained.tagger = tagger
    # cuDNN keeps an LSTM's weights in one buffer, which safetensors would refuse as shared.
    for parameter in tagger.parameters():
        parameter.data = parameter.data.to("cpu", copy=True)
    extra_config = extra_config | {TAGGER_KEY: TaggerConfig(layers=layers).model_dump()}
    save_model(pretrained, base, folder, extra_config)


def silence_transformers() -> None:
    transformers.logging.set_verbosity_error()  # its report on a new head reads like a fault
    transformers.logging.disable_progress_bar()


def _label_maps(labels: Sequence[str]) -> dict[str, Any]:
    ids = {label: index for index, label in enumerate(labels)}
    return {"id2label": dict(enumerate(labels)), "label2id": ids}


def save_model(
    pretrained: Any,
    base: Base,
    folder: Path,
    extra_config: dict[str, Any],
    extra_files: Mapping[str, str] | None = None,
) -> None:
    """config.json arrives last, so a folder that has one is complete."""
    silence_transformers()
    with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as draft:
        pretrained.config.update(extra_config)
        pretrained.save_pretrained(draft)
        base.tokenizer.save(f"{draft}/tokenizer.json")
        for name, text in (extra_files or {}).items():
            Path(draft, name).write_text(text, "utf-8")
        for name in TOKENIZER_OPTIONS:
            if (base.source.folder / name).is_file():
                Path(draft, name).write_bytes((base.source.folder / name).read_bytes())
        for path in sorted(Path(draft).iterdir(), key=lambda each: each.name == "config.json"):
            path.replace(folder / path.name)
