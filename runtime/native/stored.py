"""An exported int8 graph, read by the names that export/graph.py gives to its parts."""

import mmap
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from ...tasks.text.tokens import Floats
from ._kernels import PANELS
from .memory import Arena
from .packing import activation_table, pack_linear


class Linear(NamedTuple):
    """One or more layers that read the same rows, side by side."""

    smoothing: Floats  # [1, inputs]
    zero_point: int
    width: int
    buffers: dict[str, NDArray[Any]]


class Norm(NamedTuple):
    gain: Floats
    bias: Floats
    epsilon: float
    output: str  # its name in the graph


class StoredGraph:
    """Each part is read once, for the first program, as the files may be gone for later ones.

    It raises KeyError for a graph that lacks a part.
    """

    def __init__(self, path: Path, target: str) -> None:
        self.target, self.folder = target, path.parent
        self._model = onnx.load(path, load_external_data=False)
        self._tensors = {tensor.name: tensor for tensor in self._model.graph.initializer}
        self._users = {name: node for node in self._model.graph.node for name in node.input}
        self._data = path.with_name(f"{path.name}.data")
        self._arena = Arena(2 * self._data.stat().st_size)
        self._linears: dict[Sequence[str], Linear] = {}
        self._norms: dict[str, Norm] = {}
        self._tables: dict[str, Floats] = {}
        self.depth = sum(name.endswith(".output_norm.gain") for name in self._tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def weights_like(self, pattern: str) -> list[str]:
        """Linear layers' names, in the order of the graph."""
        found = (re.fullmatch(rf"({pattern})\.weight", name) for name in self._tensors)
        return [each[1] for each in found if each]

    def table(self, name: str) -> Floats:
        """Mapped, so that only the rows in use take memory."""
        if name not in self._tables:
            shape, offset = self._tensors[name].dims, self._offset(name)
            with self._data.open("rb") as file:
                whole = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
            self._tables[name] = np.ndarray(shape, np.float32, whole, offset)
        return self._tables[name]

    def norm(self, name: str) -> Norm:
        if name not in self._norms:
            node = self._users[f"{name}.gain"]
            epsilon = helper.get_node_attr_value(node, "epsilon")
            gain, bias = (self._read(f"{name}.{part}")[None] for part in ("gain", "bias"))
            self._norms[name] = Norm(gain, bias, epsilon, node.output[0])
        return self._norms[name]

    def linear(self, *names: str) -> Linear:
        if names not in self._linears:
            self._linears[names] = self._pack(names)
        return self._linears[names]

    def activation(self, name: str) -> Floats:
        user = self._users[name]
        if user.op_type == "Add":  # ReLU has no form with a bias
            user = self._users[user.output[0]]
        return activation_table(user.op_type)

    def heads(self) -> int:
        loops = (node for node in self._model.graph.node if node.op_type == "SequenceMap")
        inner = {x.op_type: x for loop in loops for x in loop.attribute[0].g.node}
        return int(helper.get_node_attr_value(inner["MultiHeadAttention"], "num_heads"))

    def rest_after(self, states: Collection[str]) -> onnx.ModelProto:
        """What the output needs beyond those tensors, which become inputs. Weights stay on disk."""
        graph = self._model.graph
        needed, nodes = {graph.output[0].name}, []
        for node in reversed(graph.node):
            if node.output[0] in needed and node.output[0] not in states:
                nodes.append(node)
                inner = (x for attribute in node.attribute for x in attribute.g.node)
                needed.update(node.input, *(each.input for each in inner))
        inputs = [helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, None) for x in states]
        rest = helper.make_graph(
            nodes[::-1],
            "head",
            [each for each in (*inputs, *graph.input) if each.name in needed],
            graph.output,
            [each for each in graph.initializer if each.name in needed],
        )
        versions = {"opset_imports": self._model.opset_import, "ir_version": self._model.ir_version}
        return helper.make_model(rest, **versions)

    def _pack(self, names: Sequence[str]) -> Linear:
        weight = np.concatenate([self._read(f"{name}.weight") for name in names], axis=1)
        scales = [self._read(f"{name}.scale") for name in names]
        biases = [
            self._read(f"{name}.bias") if f"{name}.bias" in self else np.zeros_like(scale)
            for name, scale in zip(names, scales, strict=True)
        ]
        zero_point = int(self._read(self._users[f"{names[0]}.weight"].input[4]))
        columns = np.concatenate(scales), np.concatenate(biases)
        buffers = pack_linear(weight, *columns, zero_point, PANELS[self.target], self._arena)
        smoothing = self._read(f"{names[0]}.smoothing")[None]
        return Linear(smoothing, zero_point, weight.shape[1], buffers)

    def _read(self, name: str) -> NDArray[Any]:
        """Not mapped, or the unpacked weights would stay in memory beside the packed ones."""
        tensor = self._tensors[name]
        if not tensor.external_data:
            return numpy_helper.to_array(tensor)
        dtype, count = helper.tensor_dtype_to_np_dtype(tensor.data_type), int(np.prod(tensor.dims))
        return np.fromfile(self._data, dtype, count, offset=self._offset(name)).reshape(tensor.dims)

    def _offset(self, name: str) -> int:
        return int({each.key: each.value for each in self._tensors[name].external_data}["offset"])
