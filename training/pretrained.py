"""Loading a checkpoint for training, and saving the result as an ordinary Hugging Face folder."""

import logging
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer

from ..checkpoints.config import (
    DOCUMENTS_KEY,
    INSIDE_WORDS_KEY,
    TAGGER_KEY,
    THRESHOLD_KEY,
    ModelConfig,
    Seq2SeqConfig,
    TaggerConfig,
    saved_head,
    task_settings,
)
from ..checkpoints.errors import CheckpointError, Note
from ..checkpoints.families import CLASS_PREFIXES, POOLED_HEADS, Head
from ..checkpoints.leftovers import check_unread_weights, foreign_weights
from ..checkpoints.parts import open_parts
from ..checkpoints.source import Source
from ..checkpoints.weights import Weights
from ..tasks.errors import quote_all
from ..tasks.settings import Layers, TaskSettings
from .encoder import PackedEncoder
from .flushing import flush, move_flushed
from .tagger import Tagger
from .task_model import TaskModel

_TASK_HEADS: dict[str, Head] = {"qa": "span", "ner": "token", "multiple-choice": "choice"}
_CLASS_ENDINGS = {
    "choice": "ForMultipleChoice",
    "text": "ForSequenceClassification",
    "token": "ForTokenClassification",
    "span": "ForQuestionAnswering",
}
_PROBLEM_TYPES = {
    "classification": "single_label_classification",
    "multi-label": "multi_label_classification",
    "regression": "regression",
}
_warn = logging.getLogger(__name__).warning


@dataclass(frozen=True)
class Base:
    """The checkpoint that a run starts from."""

    source: Source
    config: ModelConfig
    tokenizer: Tokenizer
    settings: TaskSettings | None  # of its trained head, if it has one
    weights: Weights | None = field(default=None, kw_only=True)  # None for a new model
    note: Note = field(default=_warn, kw_only=True)


def open_base(name: str, note: Note = _warn, *, tokenizer_as_saved: bool = False) -> Base:
    note = cache(note)  # a search loads the model many times, and says each thing once
    parts = open_parts(name, note, tokenizer_as_saved=tokenizer_as_saved)
    source, config = parts.source, parts.config
    weights, tokenizer = parts.load_weights(note)
    _check_table_sizes(source, weights)
    head = None if isinstance(config, Seq2SeqConfig) else saved_head(config)
    settings = None
    if head:
        settings = task_settings(config, head, len(weights.classifier(head).bias))
        if head not in POOLED_HEADS or f"{config.family.pooler_of(head)}.weight" in weights.tensors:
            weights.check_head(head)
    check_unread_weights(source, config, weights, note, serves_head=False)
    if parts.modules and not parts.modules.is_cross_encoder:
        note("Only the encoder is trained: its pooling, prompts and any SetFit head are left out")
    return Base(source, config, tokenizer, settings, weights=weights, note=note)


def _check_table_sizes(source: Source, weights: Weights) -> None:
    """Export takes these from the weights, but a model to train is built from its config."""
    saved, tables = source.read_json("config.json"), weights.embeddings()
    for key, table in (("vocab_size", tables.words), ("type_vocab_size", tables.token_types)):
        if table is not None and saved.get(key, len(table)) != len(table):
            raise CheckpointError(
                f"config.json of {source.name} has a {key} of {saved[key]}, but its weights have "
                f"{len(table)} rows for that; correct config.json"
            )


def check_is_encoder(source: Source, config: ModelConfig) -> None:
    if isinstance(config, Seq2SeqConfig):
        raise CheckpointError(
            f"{source.name} is an encoder-decoder, which suits only --task generation and "
            "--method mass with --model; choose a BERT-family encoder"
        )


def transformers_config(source: Source) -> Any:
    """Less what we recorded about its old head, and any pointer to code of its own."""
    dropped = (TAGGER_KEY, DOCUMENTS_KEY, INSIDE_WORDS_KEY, THRESHOLD_KEY, "auto_map")
    saved = source.read_json("config.json")
    return transformers.AutoConfig.for_model(**{k: v for k, v in saved.items() if k not in dropped})


def load_pretrained(base: Base, class_ending: str, **changes: Any) -> Any:
    """The checkpoint as a transformers model, such as its family's ...ForMaskedLM."""
    silence_transformers()
    config = transformers_config(base.source)
    config.update(changes)
    model_class = getattr(transformers, CLASS_PREFIXES[base.config.model_type] + class_ending)
    return load_weights(model_class, config, base)


def load_weights(model_class: Any, config: Any, base: Base) -> Any:
    """From the tensors that export would read. Only a head or a pooler may start at random."""
    assert base.weights
    tensors, foreign = base.weights.tensors, set(foreign_weights(base.weights))
    state = {
        name: torch.from_numpy(tensors.read(name, *stored.shape))
        for name, stored in tensors.stored.items()
        if stored.is_float and name not in foreign
    }
    model, report = model_class.from_pretrained(
        None,
        config=config,
        state_dict=state,
        dtype=torch.float32,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    names = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
    new = sorted({name.rpartition(".")[0] or name for name in names})
    is_bare = model.base_model is model
    prefix = "" if is_bare else f"{model.base_model_prefix}."
    if lost := [name for name in new if name.startswith(prefix) and "pooler" not in name]:
        raise CheckpointError(
            f"the weights of {base.source.name} lack {quote_all(lost, most=5)} in the shape that "
            "its config.json implies; save the whole model again with save_pretrained"
        )
    if new and not is_bare:  # nothing reads a bare encoder's pooler
        base.note(f"The checkpoint has none that fit, so these start at random: {quote_all(new)}")
    return model


def load_model(base: Base, settings: TaskSettings, *, keep_head: bool) -> TaskModel:
    head = _TASK_HEADS.get(settings.task, "text")
    pretrained = load_pretrained(
        base,
        _CLASS_ENDINGS[head],
        problem_type=_PROBLEM_TYPES.get(settings.task),
        **_label_maps(getattr(settings, "labels", ("LABEL_0", "LABEL_1"))),
    )
    if not keep_head:  # an old head of the same shape would have been loaded
        last = pretrained.get_submodule(base.config.family.classifier_of(head))
        torch.nn.init.normal_(last.weight, std=pretrained.config.initializer_range)
        torch.nn.init.zeros_(last.bias)
    return TaskModel(pretrained, base.config, head)


def load_encoder(base: Base) -> PackedEncoder:
    return PackedEncoder(load_pretrained(base, "Model"), base.config)


def load_tagger(base: Base, layers: Layers, labels: Sequence[str], *, keep_head: bool) -> Tagger:
    tagger = Tagger(base.config, layers, len(labels))
    if keep_head and base.weights:
        read, shapes = base.weights.tensors.read, tagger.state_dict().items()
        tagger.load_state_dict({k: torch.tensor(read(f"tagger.{k}", *v.shape)) for k, v in shapes})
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
    pretrained = load_pretrained(base, "Model", **_label_maps(labels))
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
        copy_tokenizer_options(base.source, Path(draft))
        for path in [path for path in Path(draft).iterdir() if path.name != "config.json"]:
            path.replace(folder / path.name)
        # With the record and the report, as the run's state is deleted next.
        flush(*(path for path in folder.iterdir() if path.is_file()), folder)
        move_flushed(Path(draft, "config.json"), folder / "config.json")


def copy_tokenizer_options(source: Source, folder: Path) -> None:
    """transformers reads options such as do_lower_case from these, not from tokenizer.json."""
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        if path := source.find(name):
            (folder / name).write_bytes(path.read_bytes())
