"""Opening a GPU before an export, so that a missing card or driver shows at once."""

from onnx import TensorProto, helper

from ..runtime.repository.manifest import Target
from ..runtime.runners.onnx_runtime import open_cuda_session
from ..runtime.runners.tensorrt_engine import check_gpu


def check_device(target: Target) -> None:
    if target == "cuda":
        open_cuda_session(_smallest_graph())
    elif target == "tensorrt":
        check_gpu()


def _smallest_graph() -> bytes:
    given, made = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "check", [given], [made])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    return bytes(model.SerializeToString())
