"""A fine-tuned checkpoint, opened and checked as a whole."""

from dataclasses import dataclass

from tokenizers import Tokenizer

from ..tasks.settings import TaskSettings
from .config import ModelConfig, find_head, read_config, task_settings
from .families import Head
from .source import CheckpointError, Source, find_source
from .tokenizer import load_tokenizer
from .weights import Weights


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    config: ModelConfig
    head: Head
    settings: TaskSettings
    tokenizer: Tokenizer
    weights: Weights


def open_checkpoint(name: str) -> Checkpoint:
    source = find_source(name)
    config = read_config(source)
    head = find_head(config, source)
    tokenizer = load_tokenizer(source, config.family)
    weights = Weights(source, config)
    settings = task_settings(config, head, output_count=len(weights.classifier(head).bias))

    # Otherwise a rare token would fail its whole batch, long after the export.
    highest_id, rows = max(tokenizer.get_vocab().values()), len(weights.embeddings().words)
    if highest_id >= rows:
        raise CheckpointError(
            f"the tokenizer of {source.name} has ids up to {highest_id}, but the model has only "
            f"{rows} embeddings; save the tokenizer that the model was trained with"
        )
    return Checkpoint(source, config, head, settings, tokenizer, weights)
