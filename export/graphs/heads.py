"""What follows the encoder in a graph. A head's errors reach the answer undamped, so it is fp32."""

from collections.abc import Callable, Sequence

import numpy as np

from ...checkpoints.checkpoint import Checkpoint
from ...checkpoints.weights import Linear, Lstm
from ...runtime.repository.layout import OUTPUT_NAME
from ...tasks.text.tokens import Floats
from .builder import GraphBuilder

_GATE_ORDER = [0, 3, 1, 2]  # torch has input, forget, cell, output; ONNX puts output second


#: From rows, an LSTM's weights and its width, to both directions' states in the order of the rows.
OverTexts = Callable[[GraphBuilder, str, Sequence[str], int], str]


def _packed_lstm(graph: GraphBuilder, rows: str, weights: Sequence[str], width: int) -> str:
    """It runs once per text, as attention does, so that no state passes between texts."""

    def one_text(text: str) -> str:
        return graph.op("LSTM", text, *weights, direction="bidirectional", hidden_size=width)

    batch_of_one = graph.op("Unsqueeze", rows, graph.constant([1]))
    texts = graph.op("SplitToSequence", batch_of_one, "lengths", axis=0)
    return graph.op("ConcatFromSequence", graph.map_sequences(one_text, [texts]), axis=0)


def add_head(
    graph: GraphBuilder,
    checkpoint: Checkpoint,
    states: list[str],
    over_texts: OverTexts = _packed_lstm,
) -> None:
    """`states` are the embeddings and then each layer's output."""
    weights, head, hidden = checkpoint.weights, checkpoint.head, states[-1]
    if head == "features":
        graph.op("Identity", _features(graph, checkpoint, states), output=OUTPUT_NAME)
        return
    if head == "mask":
        _add_vocabulary_head(graph, checkpoint, hidden)
        return
    if head == "tagger":
        hidden = _features(graph, checkpoint, states)
        for index, lstm in enumerate(weights.tagger_lstms()):
            hidden = _bilstm(graph, hidden, f"tagger.lstm.{index}", lstm, over_texts)
    elif head in ("text", "choice"):
        hidden = _dense(graph, hidden, "pooler", weights.pooler(head))
        hidden = graph.op(checkpoint.config.family.pooler_activation.capitalize(), hidden)
    _dense(graph, hidden, "classifier", weights.classifier(head), output=OUTPUT_NAME)


def _add_vocabulary_head(graph: GraphBuilder, checkpoint: Checkpoint, rows: str) -> None:
    config = checkpoint.config
    dense, norm, projection = checkpoint.weights.vocabulary_head()
    rows = _dense(graph, rows, "vocabulary.dense", dense)
    if config.vocabulary_activation == "relu":
        rows = graph.op("Relu", rows)
    else:
        rows = graph.fused("Gelu" if config.vocabulary_activation == "gelu" else "FastGelu", rows)
    gain, bias = (graph.weight(f"vocabulary.norm.{k}", v) for k, v in norm._asdict().items())
    rows = graph.op("LayerNormalization", rows, gain, bias, epsilon=config.layer_norm_eps)
    _dense(graph, rows, "vocabulary.projection", projection, output=OUTPUT_NAME)


def _features(graph: GraphBuilder, checkpoint: Checkpoint, states: list[str]) -> str:
    chosen = [states[index] for index in checkpoint.read_states]
    if checkpoint.layers != "weighted-sum":
        return graph.op("Concat", *chosen, axis=1)
    shares = np.full(len(chosen), 1 / len(chosen))
    if checkpoint.head == "tagger":
        shares = checkpoint.weights.tagger_shares()
    terms = (
        graph.op("Mul", state, graph.constant(share, np.float32))
        for state, share in zip(chosen, shares, strict=True)
    )
    return graph.op("Sum", *terms)


def _bilstm(graph: GraphBuilder, rows: str, name: str, lstm: Lstm, over_texts: OverTexts) -> str:
    width = lstm.recurrent.shape[2]

    def stored(part: str, *arrays: Floats) -> str:
        by_gate = [each.reshape(2, 4, -1)[:, _GATE_ORDER].reshape(each.shape) for each in arrays]
        return graph.weight(f"{name}.{part}", np.concatenate(by_gate, axis=1))

    weights = [
        stored("input", lstm.input),
        stored("recurrent", lstm.recurrent),
        stored("bias", lstm.input_bias, lstm.recurrent_bias),
    ]

    return graph.op(
        "Reshape", over_texts(graph, rows, weights, width), graph.constant([-1, 2 * width])
    )


def _dense(
    graph: GraphBuilder, rows: str, name: str, linear: Linear, output: str | None = None
) -> str:
    weight = graph.weight(f"{name}.weight", linear.weight)
    return graph.op("Gemm", rows, weight, graph.weight(f"{name}.bias", linear.bias), output=output)
