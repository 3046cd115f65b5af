"""Measuring, on real texts, how large each linear layer's input channels get."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ..runtime.onnx_runner import open_session, pack
from ..runtime.settings import RuntimeSettings
from ..tasks.tokens import Floats, Window


class Observer:
    """A session on a copy of an fp32 graph, which notes the peaks of every product's input."""

    def __init__(self, fp32_graph: Path) -> None:
        model = onnx.load(fp32_graph, load_external_data=False)
        graph = model.graph
        graph.initializer.append(numpy_helper.from_array(np.array([0]), "token_axis"))
        products = {node.name: node.input[0] for node in graph.node if node.op_type == "MatMul"}
        for name, rows in products.items():
            size, peaks = f"{name}.size", f"{name}.peaks"
            graph.node.append(helper.make_node("Abs", [rows], [size]))
            graph.node.append(helper.make_node("ReduceMax", [size, "token_axis"], [peaks]))
            graph.output.append(helper.make_tensor_value_info(peaks, TensorProto.FLOAT, None))

        observed = fp32_graph.with_name("calibration.onnx")  # beside the weights that it shares
        observed.write_bytes(model.SerializeToString())
        try:
            self._session = open_session(observed, RuntimeSettings.read().thread_count)
        finally:
            observed.unlink()
        self._products = list(products)
        self.peaks: dict[str, Floats] = {}

    def run(self, outputs: list[str], inputs: dict[str, Any]) -> list[Any]:
        found = self._session.run(outputs + [f"{name}.peaks" for name in self._products], inputs)
        for name, [row] in zip(self._products, found[len(outputs) :], strict=True):
            self.peaks[name] = np.maximum(self.peaks.get(name, row), row)
        return list(found[: len(outputs)])


def measure_input_peaks(fp32_graph: Path, windows: Iterable[Window]) -> dict[str, Floats]:
    observer = Observer(fp32_graph)
    for window in windows:
        observer.run([], pack([window]))
    return observer.peaks
