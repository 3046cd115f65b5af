"""Which head and task a checkpoint was saved with."""

from ..architectures.heads import Head
from ..tasks.errors import quote
from ..tasks.registry import new_settings
from ..tasks.settings import TaskName, TaskSettings
from .config import ModelConfig, Seq2SeqConfig
from .errors import CheckpointError
from .source import Source

_HEADS: dict[str, Head] = {
    "ForSequenceClassification": "text",
    "ForMultipleChoice": "choice",
    "ForTokenClassification": "token",
    "ForQuestionAnswering": "span",
}


def saved_head(config: ModelConfig) -> Head | None:
    """The head that fine-tuning gave it."""
    if config.tagger:
        return "tagger"
    for architecture in config.architectures:
        for suffix, head in _HEADS.items():
            if architecture.endswith(suffix):
                return head
    return None


def find_head(config: ModelConfig, source: Source) -> Head:
    if isinstance(config, Seq2SeqConfig):
        if saved_head(config):
            raise CheckpointError(
                f"{source.name} is a BART with a task head; only generation is served"
            )
        return "decoder"
    if head := saved_head(config):
        return head
    if config.has_vocabulary_head:
        return "mask"
    if any(name.endswith("Model") for name in config.architectures):
        return "features"
    saved_as = ", ".join(map(quote, config.architectures)) or "no architecture"
    raise CheckpointError(
        f"{source.name} has no trained head that can be served (it was saved with {saved_as}); "
        "train one with maskwell finetune and export the result, or use --features for its vectors"
    )


def task_settings(config: ModelConfig, head: Head, output_count: int) -> TaskSettings:
    if head == "span":
        usual = new_settings("qa", config.max_length)
        return usual.model_copy(update={"null_threshold": config.null_threshold})
    if head == "choice":
        return new_settings("multiple-choice", config.max_length)
    labels = tuple(config.id2label.get(index, f"LABEL_{index}") for index in range(output_count))
    if head in ("token", "tagger"):
        usual = new_settings("ner", config.max_length, labels)
        reading = config.model_dump(include={"document_context", "inside_words"})
        return usual.model_copy(update=reading)
    task: TaskName = "classification"
    if config.problem_type == "multi_label_classification":
        task = "multi-label"
    elif config.problem_type == "regression" or output_count == 1:
        task = "regression"
    return new_settings(task, config.max_length, labels)
