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
from torch.nn import functional
from transformers.modeling_outputs import SequenceClassifierOutput

from maskwell.checkpoints.checkpoint import open_checkpoint
from maskwell.checkpoints.vector_head import VectorHead
from maskwell.tasks.base import AnyTask
from maskwell.tasks.text.tokens import Floats, Ids, Window

from .common import describe_machine

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # it falls back to a stub

Predict = Callable[[Sequence[Any]], list[Any]]
Forward = Callable[[dict[str, Ids]], Floats]  # padded inputs to padded logits

_CTRANSLATE2_FAMILIES = ("bert", "distilbert", "roberta", "xlm-roberta", "camembert")
FULL_PRECISION = "ONNX Runtime fp32"


class Engines:
    """By name, a function from streams and each stream's threads to the model's forward pass.

    Each model is converted when it is first run, unless `folder` already has it.
    """

    def __init__(
        self, source: str, task: AnyTask, calibration: Sequence[Any], folder: Path
    ) -> None:
        import openvino

        self._task, self._folder, self._calibration = task, folder, calibration
        self._model = _load(source, task)
        config = self._model.eval().config
        self._names, self._pad_id = ["input_ids", "attention_mask"], config.pad_token_id
        if task.head.reads_mark or getattr(config, "type_vocab_size", 1) > 1:
            self._names.append("token_type_ids")
        # It takes bf16 by itself where the processor has it.
        usual = openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
        routes = {
            FULL_PRECISION: (_onnx_runtime, "fp32.onnx"),
            "ONNX Runtime int8": (_onnx_runtime, "int8.onnx"),
            "ONNX Runtime int8, fused": (_onnx_runtime, "fused.onnx"),
            "ONNX Runtime int8, by channel": (_onnx_runtime, "channels.onnx"),
            "OpenVINO int8": (_openvino, "static.xml"),
            "OpenVINO int8 weights": (_openvino, "weights.xml"),
            f"OpenVINO {usual}": (_openvino, "fp32.onnx"),
        }
        if config.model_type in _CTRANSLATE2_FAMILIES:
            routes["CTranslate2 int8"] = (partial(_ctranslate2, self._model), "ctranslate2")
        self._source = source
        self.by_name = {name: partial(self._open, *route) for name, route in routes.items()}

    def _open(self, run: Callable[..., Forward], file: str, streams: int, threads: int) -> Forward:
        return run(self._converted(file), streams, threads)

    def _converted(self, file: str) -> Path:
        import ctranslate2
        import nncf
        import openvino
        from onnxruntime.quantization import quantize_dynamic
        from onnxruntime.transformers.optimizer import optimize_model

        if (path := self._folder / file).exists():
            return path
        if file == "fp32.onnx":
            _export(self._model, self._names, self._task.head.reads_mark, path)
            return path
        fp32, config = self._converted("fp32.onnx"), self._model.config
        if file == "int8.onnx":
            quantize_dynamic(fp32, path)
        elif file == "fused.onnx":
            fused = optimize_model(
                str(fp32), "bert", config.num_attention_heads, config.hidden_size
            )
            quantize_dynamic(fused.model, path, extra_options={"DefaultTensorType": 1})
        elif file == "channels.onnx":  # without VNNI, weights of 8 bits would saturate
            is_safe = "vnni" in describe_machine()
            quantize_dynamic(fp32, path, ["MatMul"], per_channel=True, reduce_range=not is_safe)
        elif file == "static.xml":
            windows = self._task.gate.first_windows(self._calibration)
            samples = nncf.Dataset([_padded([each], self._names, 0) for each in windows])
            options = {"model_type": nncf.ModelType.TRANSFORMER, "subset_size": len(windows)}
            int8 = nncf.quantize(openvino.Core().read_model(fp32), samples, **options)
            openvino.save_model(int8, path, compress_to_fp16=False)
        elif file == "weights.xml":
            compressed = nncf.compress_weights(openvino.Core().read_model(fp32))
            openvino.save_model(compressed, path, compress_to_fp16=False)
        else:
            converter = ctranslate2.converters.TransformersConverter(self._source)
            converter.convert(str(path), quantization="int8")
        return path

    def predictor(self, forward: Forward, batch_size: int, streams: int) -> Predict:
        return _batched(self._task, forward, self._names, self._pad_id, batch_size, streams)


class _VectorClassifier(torch.nn.Module):
    """Runs a classifier with a vector head, for which transformers has no class."""

    def __init__(self, encoder: Any, head: VectorHead) -> None:
        super().__init__()
        self.encoder, self.config, self._pooling = encoder, encoder.config, head.pooling
        self._weight, self._bias = torch.tensor(head.weight), torch.tensor(head.bias)

    def forward(self, **inputs: torch.Tensor) -> SequenceClassifierOutput:
        hidden = self.encoder(**inputs).last_hidden_state
        logits: Any = self.head(hidden, inputs["attention_mask"])
        return SequenceClassifierOutput(logits=logits)

    def head(self, hidden: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """Add a last column of ones, which marks every text as familiar without checking it."""
        if self._pooling == "mean":
            pooled = (hidden * mask[..., None]).sum(1)
        elif self._pooling == "cls":
            pooled = hidden[:, 0]
        else:
            pooled = hidden[torch.arange(len(hidden)), mask.sum(1) - 1]
        logits = functional.linear(functional.normalize(pooled), self._weight, self._bias)
        return functional.pad(logits, (0, 1), value=1)


def _load(source: str, task: AnyTask) -> Any:
    head = open_checkpoint(source).vector_head
    ending = "" if head else task.head.class_ending.removeprefix("Model")
    auto_class = getattr(transformers, f"AutoModel{ending}")
    model = auto_class.from_pretrained(source, attn_implementation="eager")
    return _VectorClassifier(model, head) if head else model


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


def _export(model: Any, names: list[str], picks_mask: bool, path: Path) -> None:
    class Logits(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
            inputs = dict(zip(names, tensors, strict=True))
            if not picks_mask:
                outputs = self.model(**inputs)
                return torch.stack(outputs[:2], dim=-1) if "start_logits" in outputs else outputs[0]
            marks = inputs.pop("token_type_ids")[..., None]

            def pick(_: Any, __: Any, output: Any) -> None:
                """As in our graph, only the mask's row meets the vocabulary."""
                output.last_hidden_state = (output.last_hidden_state * marks).sum(1, keepdim=True)

            with model.base_model.register_forward_hook(pick):
                return self.model(**inputs).logits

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


def _onnx_runtime(path: Path, _: int, threads: int) -> Forward:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)[0]


def _openvino(path: Path, streams: int, threads: int) -> Forward:
    import openvino

    layout = {"NUM_STREAMS": streams, "INFERENCE_NUM_THREADS": streams * threads}
    hint = {"PERFORMANCE_HINT": "THROUGHPUT" if streams > 1 else "LATENCY"}
    compiled = openvino.Core().compile_model(path, "CPU", hint | layout)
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


def _ctranslate2(model: Any, path: Path, streams: int, threads: int) -> Forward:
    """It runs the encoder only, so the head is applied here."""
    import ctranslate2

    torch.set_num_threads(1)  # or the head's threads would spin on the encoder's cores
    encoder = ctranslate2.Encoder(
        str(path), compute_type="int8", inter_threads=streams, intra_threads=threads
    )

    def forward(inputs: dict[str, Ids]) -> Floats:
        mask = inputs["attention_mask"].astype(bool)

        def unpadded(name: str) -> list[list[int]]:
            return [row[kept].tolist() for row, kept in zip(inputs[name], mask, strict=True)]

        type_ids = unpadded("token_type_ids") if "token_type_ids" in inputs else None
        output = encoder.forward_batch(unpadded("input_ids"), token_type_ids=type_ids)
        with torch.inference_mode():
            hidden = torch.from_numpy(np.array(output.last_hidden_state))
            return _head(model, hidden, torch.from_numpy(mask)).numpy()

    return forward


def _head(model: Any, hidden: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    if isinstance(model, _VectorClassifier):
        return model.head(hidden, mask)
    if hasattr(model, "qa_outputs"):
        return model.qa_outputs(hidden)
    if hasattr(model, "pre_classifier"):
        hidden = model.pre_classifier(hidden[:, 0]).relu()
    elif getattr(model.base_model, "pooler", None):
        hidden = model.base_model.pooler(hidden)
    return model.classifier(hidden)
