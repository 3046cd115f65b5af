"""What each model family calls its weights and config fields. No other file knows."""

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from ..architectures.heads import Head


class VocabularyHead(NamedTuple):
    """The masked-LM head: dense, activation, norm, and the embedding matrix with a bias."""

    dense: str
    norm: str
    projection: str
    activation: str | None = None  # None is the encoder's


@dataclass(frozen=True)
class Family:
    prefix: str  # of the encoder's weights
    tokenizer: Literal["wordpiece", "byte-level", "sentencepiece"]
    layer: str  # a format string of the layer's index
    layer_parts: dict[str, str]  # our name -> theirs, within a layer
    # A text classifier is dense, activation, dense on the first token.
    pooler: str
    choice_pooler: str
    pooler_activation: Literal["tanh", "relu"]
    classifier: str
    vocabulary_head: VocabularyHead
    has_token_types: bool = True
    positions_follow_padding: bool = False  # RoBERTa counts positions from pad id + 1
    config_names: dict[str, str] = field(default_factory=dict)  # BERT's name -> theirs

    @property
    def words(self) -> str:
        return f"{self.prefix}.embeddings.word_embeddings.weight"

    def classifier_of(self, head: Head) -> str:
        special = {"text": self.classifier, "span": "qa_outputs", "tagger": "tagger.classifier"}
        return special.get(head, "classifier")

    def pooler_of(self, head: Head) -> str:
        return self.choice_pooler if head == "choice" else self.pooler


_BERT = Family(
    prefix="bert",
    tokenizer="wordpiece",
    layer="encoder.layer.{}",
    layer_parts={
        "query": "attention.self.query",
        "key": "attention.self.key",
        "value": "attention.self.value",
        "attention_out": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "expand": "intermediate.dense",
        "contract": "output.dense",
        "output_norm": "output.LayerNorm",
    },
    pooler="bert.pooler.dense",
    choice_pooler="bert.pooler.dense",
    pooler_activation="tanh",
    classifier="classifier",
    vocabulary_head=VocabularyHead(
        "cls.predictions.transform.dense",
        "cls.predictions.transform.LayerNorm",
        "cls.predictions.decoder",
    ),
)
_ROBERTA = replace(
    _BERT,
    prefix="roberta",
    tokenizer="byte-level",
    pooler="classifier.dense",
    choice_pooler="roberta.pooler.dense",
    classifier="classifier.out_proj",
    vocabulary_head=VocabularyHead(
        "lm_head.dense", "lm_head.layer_norm", "lm_head.decoder", "gelu"
    ),
    positions_follow_padding=True,
)
_DISTILBERT = Family(
    prefix="distilbert",
    tokenizer="wordpiece",
    layer="transformer.layer.{}",
    layer_parts={
        "query": "attention.q_lin",
        "key": "attention.k_lin",
        "value": "attention.v_lin",
        "attention_out": "attention.out_lin",
        "attention_norm": "sa_layer_norm",
        "expand": "ffn.lin1",
        "contract": "ffn.lin2",
        "output_norm": "output_layer_norm",
    },
    pooler="pre_classifier",
    choice_pooler="pre_classifier",
    pooler_activation="relu",
    classifier="classifier",
    vocabulary_head=VocabularyHead("vocab_transform", "vocab_layer_norm", "vocab_projector"),
    has_token_types=False,
    config_names={
        "hidden_size": "dim",
        "intermediate_size": "hidden_dim",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
        "hidden_act": "activation",
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "attention_dropout",
    },
)

#: The encoder of BART and of MASS. seq2seq.py knows the rest.
SEQ2SEQ_TYPES = ("bart", "mass")
SEQ2SEQ = replace(
    _ROBERTA,
    prefix="model",
    layer="encoder.layers.{}",
    layer_parts={
        "query": "self_attn.q_proj",
        "key": "self_attn.k_proj",
        "value": "self_attn.v_proj",
        "attention_out": "self_attn.out_proj",
        "attention_norm": "self_attn_layer_norm",
        "expand": "fc1",
        "contract": "fc2",
        "output_norm": "final_layer_norm",
    },
    config_names={
        "hidden_size": "d_model",
        "intermediate_size": "encoder_ffn_dim",
        "num_attention_heads": "encoder_attention_heads",
        "num_hidden_layers": "encoder_layers",
        "hidden_act": "activation_function",
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "attention_dropout",
    },
)

#: By the `model_type` in config.json.
FAMILIES = {
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": replace(_ROBERTA, tokenizer="sentencepiece"),
    "camembert": replace(_ROBERTA, tokenizer="sentencepiece"),
    "distilbert": _DISTILBERT,
}
#: How the names of each model type's classes begin in transformers.
CLASS_PREFIXES = {
    "bert": "Bert",
    "roberta": "Roberta",
    "xlm-roberta": "XLMRoberta",
    "camembert": "Camembert",
    "distilbert": "DistilBert",
    **dict.fromkeys(SEQ2SEQ_TYPES, "Bart"),
}
