"""Other ways to run the same checkpoint, each set up as its own documentation advises."""

import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from maskwell.runtime.cpu import usable_cores
from maskwell.tasks.base import AnyTask
from maskwell.tasks.tokens import Floats, Ids, Window

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # it falls back to a stub

Predict = Callable[[Sequence[Any]], list[Any]]
Forward = Callable[[dict[str, Ids]], Floats]  # padded inputs to padded logits

_AUTO_CLASSES = {
    "qa": transformers.AutoModelForQuestionAnswering,
    "ner": transformers.AutoModelForTokenClassification,
}


def build_peers(source: str, task: AnyTask, folder: Path) -> dict[str, Predict]:
    """The names of the sorted ONNX Runtime int8 peers, the ones to beat, start with `*`."""
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    auto = _AUTO_CLASSES.get(task.settings.task, transformers.AutoModelForSequenceClassification)
    model = auto.from_pretrained(source, attn_implementation="eager").eval()
    fp32, int8, fused = (folder / f"{name}.onnx" for name in ("fp32", "int8", "fused"))
    names = _export(model, fp32)
    quantize_dynamic(fp32, int8)
    config = model.config
    optimized = optimize_model(str(fp32), "bert", config.num_attention_heads, config.hidden_size)
    quantize_dynamic(optimized.model, fused, extra_options={"DefaultTensorType": 1})

    def peer(forward: Forward, size: int = 32, streams: int = 1, sort: bool = True) -> Predict:
        return _batched(task, forward, names, config.pad_token_id, size, streams, sort)

    cores = usable_cores()
    stock_fp32, stock_int8 = _onnx_runtime(fp32, cores), _onnx_runtime(int8, cores)
    peers = {
        "* ONNX Runtime int8, sorted, batches of 32": peer(stock_int8),
        "* ONNX Runtime int8, sorted, fused, a stream per core, batches of 8": peer(
            _onnx_runtime(fused, 1), 8, cores
        ),
        "ONNX Runtime int8, batches of 32 as they arrive": peer(stock_int8, sort=False),
        "CTranslate2 int8, sorted, a stream per core, batches of 16": peer(
            _ctranslate2(source, model, folder, cores), 16, cores
        ),
        "ONNX Runtime fp32, sorted": peer(stock_fp32),
        "ONNX Runtime fp32, batches of 32 as they arrive": peer(stock_fp32, sort=False),
    }
    precision, forward = _openvino(fp32)
    peers[f"OpenVINO {precision}, sorted"] = peer(forward)
    if task.settings.task == "classification":  # the others' pipelines decode by other rules
        pipeline = transformers.pipeline("text-classification", source, device="cpu")
        peers["transformers pipeline, defaults"] = lambda texts: [
            [r] for r in pipeline(list(texts))
        ]
    return peers


def _batched(
    task: AnyTask,
    forward: Forward,
    names: list[str],
    pad_id: int,
    size: int,
    streams: int,
    sort: bool,
) -> Predict:
    """Peers share our tokenising and decoding, so that scores differ only by the model's run."""
    parameters = task.parameters_type.parse(task.scoring_parameters)

    def run(windows: list[Window]) -> list[Floats]:
        lengths = np.array([len(window) for window in windows])
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids, type_ids = np.full(mask.shape, pad_id), np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate([window.ids for window in windows])
        type_ids[mask] = np.concatenate([window.type_ids for window in windows])
        tensors = (ids, mask.astype(np.int64), type_ids)
        logits = forward(dict(zip(names, tensors, strict=False)))
        return [np.atleast_2d(rows)[:length] for rows, length in zip(logits, lengths, strict=True)]

    def predict(inputs: Sequence[Any]) -> list[Any]:
        encoded = [task.encode(item, parameters) for item in inputs]
        windows = [window for each in encoded for window in each.windows]
        order = sorted(windows, key=len, reverse=True) if sort else windows
        batches = [order[start : start + size] for start in range(0, len(order), size)]
        with ThreadPoolExecutor(streams) as pool:
            outputs = [logits for batch in pool.map(run, batches) for logits in batch]
        by_window = dict(zip(order, outputs, strict=True))
        return [task.decode(e, [by_window[w] for w in e.windows], parameters) for e in encoded]

    return predict


def _export(model: Any, path: Path) -> list[str]:
    names = ["input_ids", "attention_mask"]
    if getattr(model.config, "type_vocab_size", 1) > 1:
        names.append("token_type_ids")

    class Logits(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
            outputs = self.model(**dict(zip(names, tensors, strict=True))).to_tuple()
            return outputs[0] if len(outputs) == 1 else torch.stack(outputs, dim=-1)

    sample = torch.tensor([[1, 1, 1, 1], [1, 1, 1, 0]])  # with padding, or the mask is traced away
    torch.onnx.export(
        Logits().eval(),
        tuple(sample.clone() for _ in names),
        path,
        input_names=names,
        output_names=["logits"],
        dynamic_axes={name: {0: "texts", 1: "tokens"} for name in names},
        opset_version=17,
        dynamo=False,
    )
    return names


def _onnx_runtime(path: Path, threads: int) -> Forward:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)[0]


def _openvino(path: Path) -> tuple[str, Forward]:
    """It takes bf16 by itself where the processor has it."""
    import openvino

    compiled = openvino.Core().compile_model(path, "CPU")
    precision = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
    return precision, lambda inputs: compiled(inputs)[0]


def _ctranslate2(source: str, model: Any, folder: Path, streams: int) -> Forward:
    """It runs the encoder only, so the head is applied here."""
    import ctranslate2

    converted = ctranslate2.converters.TransformersConverter(source).convert(
        str(folder / "ctranslate2"), quantization="int8"
    )
    encoder = ctranslate2.Encoder(
        converted, compute_type="int8", inter_threads=streams, intra_threads=1
    )

    def forward(inputs: dict[str, Ids]) -> Floats:
        mask = inputs["attention_mask"].astype(bool)

        def unpadded(name: str) -> list[list[int]]:
            return [row[kept].tolist() for row, kept in zip(inputs[name], mask, strict=True)]

        type_ids = unpadded("token_type_ids") if "token_type_ids" in inputs else None
        output = encoder.forward_batch(unpadded("input_ids"), token_type_ids=type_ids)
        with torch.inference_mode():
            return _head(model, torch.from_numpy(np.array(output.last_hidden_state))).numpy()

    return forward


def _head(model: Any, hidden: torch.Tensor) -> torch.Tensor:
    if hasattr(model, "qa_outputs"):
        return model.qa_outputs(hidden)
    if hasattr(model, "pre_classifier"):
        hidden = model.pre_classifier(hidden[:, 0]).relu()
    elif getattr(model.base_model, "pooler", None):
        hidden = model.base_model.pooler(hidden)
    return model.classifier(hidden)
