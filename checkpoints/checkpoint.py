"""A checkpoint to export, opened and checked as a whole."""

from dataclasses import dataclass

from tokenizers import Tokenizer

from ..tasks.settings import FeatureSettings, FillMaskSettings, Layers, TaskSettings
from .config import ModelConfig, Seq2SeqConfig, find_head, read_config, task_settings
from .families import Head
from .pooling import saved_pooling
from .seq2seq import Seq2SeqWeights, fit_tokenizer, generation_settings
from .source import CheckpointError, Source, find_source
from .tokenizer import find_mask, load_tokenizer
from .weights import Weights


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    config: ModelConfig
    head: Head
    settings: TaskSettings
    tokenizer: Tokenizer
    weights: Weights
    layers: Layers  # what the head reads

    @property
    def read_states(self) -> range:
        return self.config.states_of(self.layers)


def open_checkpoint(name: str, features: Layers | None = None) -> Checkpoint:
    """With `features`, its head is ignored."""
    source = find_source(name)
    config = read_config(source)
    head: Head = "features" if features else find_head(config, source)
    tokenizer = load_tokenizer(source, config.family)
    weights = (Seq2SeqWeights if isinstance(config, Seq2SeqConfig) else Weights)(source, config)
    layers = features or (config.tagger.layers if config.tagger else "last")
    settings: TaskSettings
    if isinstance(config, Seq2SeqConfig) and not features:
        tokenizer, settings = fit_tokenizer(tokenizer, config), generation_settings(source, config)
    elif head == "features":
        settings = FeatureSettings(
            max_length=config.max_length,
            layers=layers,
            width=config.feature_width(layers),
            **({} if features else saved_pooling(source)),
        )
    elif head == "mask":
        weights.vocabulary_head()  # it is checked before anything is written
        token, token_id = find_mask(source, tokenizer)
        settings = FillMaskSettings(
            max_length=config.max_length, mask_token=token, mask_id=token_id
        )
    else:
        settings = task_settings(config, head, output_count=len(weights.classifier(head).bias))

    # Otherwise a rare token would fail its whole batch, long after the export.
    highest_id, rows = max(tokenizer.get_vocab().values()), len(weights.embeddings().words)
    if highest_id >= rows:
        raise CheckpointError(
            f"the tokenizer of {source.name} has ids up to {highest_id}, but the model has only "
            f"{rows} embeddings; save the tokenizer that the model was trained with"
        )
    return Checkpoint(source, config, head, settings, tokenizer, weights, layers)
