"""Finds the weights, files and code that Maskwell would not use, and refuses or reports them."""

import re
from collections.abc import Container, Iterable
from pathlib import Path

from ..common.errors import CheckpointError, Notify, quote, quote_all
from ..common.wording import command, option
from .config import ModelConfig
from .source import Source
from .stated_elsewhere import MULTI_LABEL_CLASS
from .weights import Weights

# These are buffers, copies of tied weights and pretraining heads, which most checkpoints keep.
_EXPECTED_WEIGHTS = re.compile(
    r"\.(position_ids|token_type_ids|version|inv_freq)$|\.pooler\.dense\.|\.(shared|embed_tokens)\.weight$"
    r"|^(cls\.(predictions|seq_relationship)|lm_head|vocab_[a-z_]+)\.|^final_logits_bias$"
    r"|^((lm|mask|generator|discriminator)_predictions|generator_lm_head|head\.(dense|norm))\."
    r"|^decoder\.(weight|bias)$"
)
_TRAINING_WEIGHTS = re.compile(r"loss|criterion|class_weight|pos_weight")
# These change the model's outputs even if the checkpoint names a standard transformers class.
_ADAPTER_WEIGHTS = re.compile(r"lora_|loras\.|adapter|prefix_tuning|prompt_tuning|ia3_")
_CRF_WEIGHTS = re.compile(r"crf|transitions", re.IGNORECASE)
_WEIGHT_SUFFIXES = (".bin", ".ckpt", ".joblib", ".npy", ".pkl", ".pt", ".pth", ".safetensors")
_SETTINGS_SUFFIXES = (".cfg", ".config", ".csv", ".json", ".py", ".tsv", ".txt", ".yaml", ".yml")
# These are the files that Maskwell reads, other copies of the model, and training state and scores.
_EXPECTED_FILES = re.compile(
    r"(pytorch_|adapter_|openvino_)?model([-.].*)?|decoder|run-state.*|optimizer|scheduler|scaler"
    r"|rng_state.*|(adapter_|generation_|tokenizer_)?config|tokenizer|vocab|merges|added_tokens"
    r"|special_tokens_map|training|rows|familiarity|out-of-fold|trainer_state|.*_results"
    r"|first-stage|token-exits"
)
_MODULE_FILES = re.compile(r"modules|config_sentence_transformers|sentence_.*_config")
_HEAD_WEIGHTS = re.compile(r"(?<![a-z])(heads?|classifier|pooler|crf)(?![a-z])", re.IGNORECASE)
# A Hub model's files are not listed, so these are requested by name. SetFit wrote no config file
# before 1.0.
_HEAD_FILES = {
    "config_setfit.json": "SetFit",
    "model_head.pkl": "SetFit",
    "prediction_head_0_config.json": "FARM",
    "pooler_config.json": "Tevatron",
}


def check_no_separate_head(source: Source, *, has_head: bool) -> None:
    """Refuse a checkpoint whose head is in a separate file, which only its own library can run."""
    known = list(filter(source.find, _HEAD_FILES))
    # Beside a model that has its head, classifier.pt is likely a copy, but a CRF is an extra layer.
    pattern = _CRF_WEIGHTS if has_head else _HEAD_WEIGHTS
    files = set(known).union(
        path.name
        for path in source.folder.iterdir()
        if path.suffix in _WEIGHT_SUFFIXES and pattern.search(path.stem)
    )
    if files:
        kind = f"is a {_HEAD_FILES[known[0]]} model" if known else "is a model"
        raise CheckpointError(
            f"{source.name} {kind}, whose head is not served, as it is saved apart from the "
            f"model's weights ({quote_all(sorted(files))}); to serve the model without that head, "
            f"export a copy without those files, or train a new head with {command('finetune')}"
        )


def check_is_plain_class(source: Source, config: ModelConfig, *, has_modules: bool) -> None:
    """Refuse a custom model class, because it may use the same weights in a different way.

    sentence-transformers picks the class by auto_map alone, whatever the architecture's name.
    """
    is_known = has_modules or MULTI_LABEL_CLASS.fullmatch(config.custom_class or "")
    if (custom := config.custom_class) and (config.auto_map or not is_known):
        raise CheckpointError(
            f"{source.name} was saved from its own code, {quote(custom)}, which is not run, so "
            "its answers could differ; if that code only changes training, such as the loss, name "
            "transformers' class under architectures in a copy's config.json and remove any "
            f"auto_map; otherwise {_head_remedy()}"
        )


def note_other_files(source: Source, note: Notify, read: Container[str]) -> None:
    """Report the files that could hold weights or settings, apart from those that were `read`.

    For a Hub id, only the files that were requested by name are known.
    """
    has_modules = source.find("modules.json")
    names = [
        path.name
        for path in source.folder.iterdir()
        if path.name not in read
        and _may_change_answers(path)
        and not (has_modules and _MODULE_FILES.fullmatch(path.stem))
    ]
    if not source.find("adapter_config.json"):
        names += [f"{path.parent.name}/" for path in source.folder.glob("*/adapter_config.json")]
        names += [path.name for path in source.folder.glob("adapter_model.*")]
    if names:
        note(
            f"These files are not used: {quote_all(sorted(names))}. If one holds labels, a length "
            "or a pooling, state that in a copy's config.json"
        )


def _may_change_answers(path: Path) -> bool:
    if path.name == "training_args.bin":
        # This pickle is never loaded. Only arguments that a script added to Trainer's matter.
        return bool(re.search(rb"max_seq_len|pooler_type|pooling", path.read_bytes()))
    is_candidate = path.suffix in (*_WEIGHT_SUFFIXES, *_SETTINGS_SUFFIXES)
    return (
        is_candidate and not path.name.startswith(".") and not _EXPECTED_FILES.fullmatch(path.stem)
    )


def foreign_weights(weights: Weights) -> list[str]:
    """Return the names of unexpected tensors. Call it after the model has read all that it uses."""
    return [name for name in weights.unread() if not _EXPECTED_WEIGHTS.search(name)]


def check_unread_weights(
    source: Source, config: ModelConfig, weights: Weights, note: Notify, *, serves_head: bool
) -> None:
    unread = foreign_weights(weights)
    if adapters := list(filter(_ADAPTER_WEIGHTS.search, unread)):
        raise CheckpointError(
            f"{source.name} has adapter layers among its weights ({_modules(adapters)}), which "
            "are not run; merge them with the library that added them, and save the model again"
        )
    custom = config.custom_class
    essential = [
        name
        for name in unread
        if _CRF_WEIGHTS.search(name) or (custom and not _TRAINING_WEIGHTS.search(name))
    ]
    if serves_head and essential:
        raise CheckpointError(
            f"{source.name} has weights that only its own code can run ({_modules(essential)}), "
            f"and without them its answers would differ; {_head_remedy()}"
        )
    if custom:
        note(f"The checkpoint's own code, {quote(custom)}, is not run: it is read as a plain model")
    if unread:
        note(f"These weights of the checkpoint are not used: {_modules(unread)}")


def _modules(names: Iterable[str]) -> str:
    return quote_all(sorted({name.rpartition(".")[0] or name for name in names}), most=5)


def _head_remedy() -> str:
    return (
        f"train a head with {command('finetune')}, or "
        f"use {option('features', 'last')} for the encoder's vectors"
    )
