"""Measuring, on real texts, how large each linear layer's input channels get."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ..runtime.cpu import usable_cores
from ..runtime.onnx_runner import open_session, pack
from ..tasks.tokens import Floats, Window


def measure_input_peaks(fp32_graph: Path, windows: Iterable[Window]) -> dict[str, Floats]:
    """Run a copy of the fp32 graph that also reports the peaks of every product's input."""
    model = onnx.load(fp32_graph, load_external_data=False)
    graph = model.graph
    graph.initializer.append(numpy_helper.from_array(np.array([0]), "token_axis"))
    products = {node.name: node.input[0] for node in graph.node if node.op_type == "MatMul"}
    for name, rows in products.items():
        graph.node.append(helper.make_node("Abs", [rows], [f"{name}.size"]))
        graph.node.append(
            helper.make_node("ReduceMax", [f"{name}.size", "token_axis"], [f"{name}.peaks"])
        )
        graph.output.append(helper.make_tensor_value_info(f"{name}.peaks", TensorProto.FLOAT, None))

    observed = fp32_graph.with_name("calibration.onnx")  # beside the weights that it shares
    observed.write_bytes(model.SerializeToString())
    try:
        session = open_session(observed, usable_cores())
        peaks: dict[str, Floats] = {}
        for window in windows:
            seen = session.run([f"{name}.peaks" for name in products], pack([window]))
            for name, [row] in zip(products, seen, strict=True):
                peaks[name] = np.maximum(peaks.get(name, row), row)
        return peaks
    finally:
        observed.unlink()
