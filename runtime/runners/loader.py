"""Opens a version's folder on the native kernels, ONNX Runtime or TensorRT."""

from functools import partial
from pathlib import Path
from typing import cast

from ...common.choices import Precision, Target
from ...common.errors import ModelError
from ...tasks.first_stage import FirstStage
from ...tasks.generation import GenerationSettings
from ...tasks.registry import task_type
from ...tasks.settings import TaskSettings
from ..repository.blueprint import read_blueprint
from ..repository.layout import DECODER_FILE, ENGINE_FILE, GRAPH_FILE, OUTPUT_NAME
from ..settings import RuntimeSettings
from .base import Runner
from .onnx_runtime import OnnxRunner, open_cuda_session, open_session
from .padded import PaddedRunner
from .padded_seq2seq import PaddedSeq2Seq
from .seq2seq import Seq2SeqRunner
from .tensorrt_engine import Engine


def open_runner(folder: Path, settings: TaskSettings, target: Target, threads: int) -> Runner:
    if task_type(settings.task).head.generates:
        generation, is_cpu = cast(GenerationSettings, settings), target == "cpu"
        open_graph = partial(open_session, threads=threads) if is_cpu else open_cuda_session
        encoder, decoder = (open_graph(folder / name) for name in (GRAPH_FILE, DECODER_FILE))
        return (Seq2SeqRunner if is_cpu else PaddedSeq2Seq)(encoder, decoder, generation)
    if target == "tensorrt":
        return PaddedRunner("tensorrt", Engine(folder / ENGINE_FILE))
    if target == "cuda":
        session = open_cuda_session(folder / GRAPH_FILE)
        return PaddedRunner("onnxruntime-cuda", lambda x: session.run([OUTPUT_NAME], x)[0])
    return OnnxRunner(folder / GRAPH_FILE, threads)


def open_native(
    folder: Path, settings: TaskSettings, precision: Precision, runtime: RuntimeSettings
) -> Runner:
    """Open the native runner, or raise `ModelError` with the reason why it is not used."""
    if runtime.runner == "onnxruntime":
        raise ModelError("MASKWELL_RUNNER says so")
    if precision != "int8":
        raise ModelError("they run only int8 versions for the CPU")
    is_forced, cores = runtime.runner == "native", runtime.thread_count
    try:
        from ..native._kernels import PANELS
    except ImportError:
        raise ModelError("they are not built; install gcc, and then Maskwell again") from None
    if not (target := next(iter(PANELS), None)):
        raise ModelError("this processor has no AVX2")

    from ..native.encoder import NativeEncoder
    from ..native.format1 import infer_blueprint
    from ..native.generation import NativeSeq2Seq
    from ..native.race import is_slower
    from ..native.stored import StoredGraph

    if target == "avx2" and not is_forced and is_slower(target):
        raise ModelError("ONNX Runtime multiplies faster on this processor")
    has_decoder = task_type(settings.task).head.generates
    generation = cast(GenerationSettings, settings) if has_decoder else None
    try:
        graph = StoredGraph(folder / GRAPH_FILE, target)
        text = graph.model.doc_string
        blueprint = read_blueprint(text) if text else infer_blueprint(graph.model.graph, generation)
        encoder = NativeEncoder(graph, blueprint, settings, cores)
        if generation:
            return NativeSeq2Seq(encoder, StoredGraph(folder / DECODER_FILE, target), generation)
        return encoder
    except Exception as error:  # ONNX Runtime may still run it, or will say what is damaged
        raise ModelError(f"they do not cover this graph: {error!r}") from None


def on_kernels(stage: FirstStage, runtime: RuntimeSettings) -> FirstStage:
    """Return the stage with its network on the native kernels, or as it is if they cannot run."""
    try:
        from ..native.first_stage import NativeNetwork
    except ImportError:
        return stage
    if runtime.runner == "onnxruntime" or not NativeNetwork.target:
        return stage
    return stage._replace(network=NativeNetwork(*stage.network))
