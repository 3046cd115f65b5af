"""Other ways to run the same checkpoint, each set up as its own documentation advises."""

import os
import queue
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from maskwell.tasks.base import AnyTask
from maskwell.tasks.text.tokens import Floats, Ids, Window

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # it falls back to a stub

Predict = Callable[[Sequence[Any]], list[Any]]
Forward = Callable[[dict[str, Ids]], Floats]  # padded inputs to padded logits

_AUTO_CLASSES = {
    "qa": transformers.AutoModelForQuestionAnswering,
    "ner": transformers.AutoModelForTokenClassification,
}


class Engines:
    """By name, a function from streams and each stream's threads to the model's forward pass."""

    def __init__(
        self, source: str, task: AnyTask, calibration: Sequence[Any], folder: Path
    ) -> None:
        from onnxruntime.quantization import quantize_dynamic
        from onnxruntime.transformers.optimizer import optimize_model

        kind = task.settings.task
        auto = _AUTO_CLASSES.get(kind, transformers.AutoModelForSequenceClassification)
        model = auto.from_pretrained(source, attn_implementation="eager").eval()
        fp32, int8, fused = (folder / f"{name}.onnx" for name in ("fp32", "int8", "fused"))
        self._task, self._names, config = task, _export(model, fp32), model.config
        self._pad_id = config.pad_token_id
        quantize_dynamic(fp32, int8)
        shape = config.num_attention_heads, config.hidden_size
        optimized = optimize_model(str(fp32), "bert", *shape)
        quantize_dynamic(optimized.model, fused, extra_options={"DefaultTensorType": 1})
        samples = [_padded([w], self._names, 0) for w in task.first_windows(calibration)]
        vino_precision, vino, vino_int8 = _openvino_models(fp32, samples)
        self.by_name: dict[str, Callable[[int, int], Forward]] = {
            "ONNX Runtime int8": partial(_onnx_runtime, int8),
            "ONNX Runtime int8, fused": partial(_onnx_runtime, fused),
            "CTranslate2 int8": partial(_ctranslate2, _convert(source, folder), model),
            "OpenVINO int8": partial(_openvino, vino_int8),
            f"OpenVINO {vino_precision}": partial(_openvino, vino),
        }

    def predictor(self, forward: Forward, batch_size: int, streams: int) -> Predict:
        return _batched(self._task, forward, self._names, self._pad_id, batch_size, streams)


def _padded(windows: Sequence[Window], names: Sequence[str], pad_id: int) -> dict[str, Ids]:
    lengths = np.array([len(window) for window in windows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids, type_ids = np.full(mask.shape, pad_id), np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate([window.ids for window in windows])
    type_ids[mask] = np.concatenate([window.type_ids for window in windows])
    return dict(zip(names, (ids, mask.astype(np.int64), type_ids), strict=False))


def _batched(
    task: AnyTask,
    forward: Forward,
    names: list[str],
    pad_id: int,
    size: int,
    streams: int,
) -> Predict:
    """Peers share our tokenising and decoding, so that scores differ only by the model's run."""
    parameters = task.parameters_type.parse(task.scoring_parameters)
    pool = ThreadPoolExecutor(streams)

    def run(windows: list[Window]) -> list[Floats]:
        logits = forward(_padded(windows, names, pad_id))
        return [np.atleast_2d(rows)[: len(w)] for rows, w in zip(logits, windows, strict=True)]

    def predict(inputs: Sequence[Any]) -> list[Any]:
        encoded = [task.encode(item, parameters) for item in inputs]
        windows = [window for each in encoded for window in each.windows]
        order = sorted(windows, key=len, reverse=True)
        batches = [order[start : start + size] for start in range(0, len(order), size)]
        spread = pool.map if streams > 1 and len(batches) > 1 else map
        outputs = [logits for batch in spread(run, batches) for logits in batch]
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


def _onnx_runtime(path: Path, _: int, threads: int) -> Forward:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)[0]


def _openvino_models(path: Path, samples: list[dict[str, Ids]]) -> tuple[str, Any, Any]:
    """It takes bf16 by itself where the processor has it. Its int8 has static scales, from NNCF."""
    import nncf
    import openvino

    core = openvino.Core()
    precision = core.get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
    int8 = nncf.quantize(
        core.read_model(path),
        nncf.Dataset(samples),
        model_type=nncf.ModelType.TRANSFORMER,
        subset_size=len(samples),
    )
    return precision, core.read_model(path), int8


def _openvino(model: Any, streams: int, threads: int) -> Forward:
    import openvino

    layout = {"NUM_STREAMS": streams, "INFERENCE_NUM_THREADS": streams * threads}
    hint = {"PERFORMANCE_HINT": "THROUGHPUT" if streams > 1 else "LATENCY"}
    compiled = openvino.Core().compile_model(model, "CPU", hint | layout)
    idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
    for _ in range(streams):
        idle.put(compiled.create_infer_request())

    def forward(inputs: dict[str, Ids]) -> Floats:
        request = idle.get()
        try:
            return request.infer(inputs)[0]
        finally:
            idle.put(request)

    return forward


def _convert(source: str, folder: Path) -> str:
    import ctranslate2

    converter = ctranslate2.converters.TransformersConverter(source)
    return converter.convert(str(folder / "ctranslate2"), quantization="int8")


def _ctranslate2(converted: str, model: Any, streams: int, threads: int) -> Forward:
    """It runs the encoder only, so the head is applied here."""
    import ctranslate2

    torch.set_num_threads(1)  # or the head's threads would spin on the encoder's cores
    encoder = ctranslate2.Encoder(
        converted, compute_type="int8", inter_threads=streams, intra_threads=threads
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
