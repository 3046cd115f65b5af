"""sentence-transformers on each of its back ends, as a process that `embeddings.py` gives orders.

It imports nothing of ours, because those back ends need versions of transformers that we do not.
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # it falls back to a stub

import sentence_transformers as st  # noqa: E402


def load_all(
    source: str, is_reranker: bool, folder: Path, calibration: list[Any]
) -> dict[str, Any]:
    """Converted by the library's own calls, and kept in `folder`."""
    kind = st.CrossEncoder if is_reranker else st.SentenceTransformer

    def load(backend: str, file: str | None = None) -> Any:
        options = {"file_name": file} if file else {}
        return kind(str(folder), device="cpu", backend=backend, model_kwargs=options)

    if not (done := folder / "converted").exists():
        kind(source, device="cpu").save_pretrained(str(folder))
        (onnx := load("onnx")).save_pretrained(str(folder))
        st.export_optimized_onnx_model(onnx, "O3", str(folder))
        st.export_dynamic_quantized_onnx_model(onnx, "avx512_vnni", str(folder), file_suffix="int8")
        (openvino := load("openvino")).save_pretrained(str(folder))
        _quantise_for_openvino(openvino, calibration, folder / "openvino/openvino_model_int8.xml")
        done.touch()
    return {
        "PyTorch": kind(source, device="cpu"),
        "ONNX O3": load("onnx", "onnx/model_O3.onnx"),
        "ONNX int8": load("onnx", "onnx/model_int8.onnx"),
        "OpenVINO": load("openvino", "openvino/openvino_model.xml"),
        "OpenVINO int8": load("openvino", "openvino/openvino_model_int8.xml"),
    }


def _quantise_for_openvino(model: Any, calibration: list[Any], path: Path) -> None:
    """As `export_static_quantized_openvino_model` does, but on inputs like those that are timed."""
    import nncf
    import openvino

    graph = openvino.Core().read_model(path.with_name("openvino_model.xml"))
    names = [each.any_name for each in graph.inputs]
    encoded = (model.tokenizer([x], truncation=True, return_tensors="np") for x in calibration)
    samples = nncf.Dataset([{name: each[name] for name in names} for each in encoded])
    options = {"model_type": nncf.ModelType.TRANSFORMER, "subset_size": len(calibration)}
    openvino.save_model(nncf.quantize(graph, samples, **options), path, compress_to_fp16=False)


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", 1)
    os.dup2(2, 1)  # the libraries print
    models: dict[str, Any] = {}
    for order in map(json.loads, sys.stdin):
        reply: Any
        if "source" in order:
            models = load_all(**order | {"folder": Path(order["folder"])})
            reply = {"names": list(models), "version": st.__version__}
        else:
            model, size = models[order["name"]], order["batch_size"]
            call = model.predict if isinstance(model, st.CrossEncoder) else model.encode
            started = time.perf_counter()
            results = [call(inputs, batch_size=size) for inputs in order["calls"]]
            reply = [time.perf_counter() - started, [each.tolist() for each in results]]
        print(json.dumps(reply), file=replies)


if __name__ == "__main__":
    main()
