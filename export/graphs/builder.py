"""A thin layer over onnx.helper: named nodes, and weights streamed to a file beside the graph."""

from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

RUNTIME_DOMAIN = "com.microsoft"  # ONNX Runtime's fused operators
_OPSETS = [helper.make_opsetid("", 18), helper.make_opsetid(RUNTIME_DOMAIN, 1)]
_IR_VERSION = 8
_ALIGNMENT_BYTES = 4096  # so that each weight can be memory-mapped where it lies


class GraphBuilder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._weights_path = path.with_name(path.name + ".data")
        self._weights_path.write_bytes(b"")
        self._nodes: list[onnx.NodeProto] = []
        self._initializers: dict[str, TensorProto] = {}
        self._serial = count()

    def weight(self, name: str, array: NDArray[Any]) -> str:
        """Weights go straight to disk: memory stays low, and protobuf's 2 GB limit is no bar."""
        if name in self._initializers:
            return name
        with self._weights_path.open("ab") as file:
            file.write(bytes(-file.tell() % _ALIGNMENT_BYTES))
            offset = file.tell()
            file.write(np.ascontiguousarray(array).data)
        tensor = TensorProto(
            name=name,
            dims=array.shape,
            data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
            data_location=TensorProto.EXTERNAL,
        )
        place = {"location": self._weights_path.name, "offset": offset, "length": array.nbytes}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        self._initializers[name] = tensor
        return name

    def constant(self, value: Any, dtype: type[np.generic] = np.int64) -> str:
        name = f"constant_{next(self._serial)}"
        self._initializers[name] = numpy_helper.from_array(np.array(value, dtype), name)
        return name

    def op(self, operator: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        name = output or f"{operator}_{next(self._serial)}"
        self._nodes.append(helper.make_node(operator, inputs, [name], name=name, **attributes))
        return name

    def cast(self, value: str, to: int = TensorProto.FLOAT) -> str:
        return self.op("Cast", value, to=to)

    def fused(self, operator: str, *inputs: str, **attributes: Any) -> str:
        return self.op(operator, *inputs, domain=RUNTIME_DOMAIN, **attributes)

    def map_sequences(
        self, body: Callable[..., str], floats: Sequence[str], integers: Sequence[str] = ()
    ) -> str:
        """The sequence of what `body` builds from an element of each of these, in turn."""
        types = [TensorProto.FLOAT] * len(floats) + [TensorProto.INT64] * len(integers)
        inputs = [
            helper.make_tensor_value_info(f"element_{next(self._serial)}", each, None)
            for each in types
        ]
        outer, self._nodes = self._nodes, []
        result = body(*(each.name for each in inputs))
        output = helper.make_tensor_value_info(result, TensorProto.FLOAT, None)
        inner, self._nodes = helper.make_graph(self._nodes, result, inputs, [output]), outer
        return self.op("SequenceMap", *floats, *integers, body=inner)

    def save(
        self,
        inputs: Sequence[onnx.ValueInfoProto],
        outputs: Sequence[onnx.ValueInfoProto],
        description: str = "",
    ) -> None:
        tensors = list(self._initializers.values())
        graph = helper.make_graph(self._nodes, "encoder", inputs, outputs, tensors)
        is_fused = any(node.domain for node in self._nodes)
        model = helper.make_model(
            graph,
            opset_imports=_OPSETS[: 1 + is_fused],
            ir_version=_IR_VERSION,
            producer_name="maskwell",
            doc_string=description,
        )
        self._path.write_bytes(model.SerializeToString())
