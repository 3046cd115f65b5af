"""Writing one precision of a model into a folder, and running it for the gate."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..checkpoints.checkpoint import Checkpoint
from ..runtime.errors import ModelError, NotFiniteError
from ..runtime.native.loader import open_native
from ..runtime.probes import record_probes, relative_error
from ..runtime.repository.layout import DECODER_FILE, ENGINE_FILE, GRAPH_FILE
from ..runtime.repository.manifest import Precision, Probe, Target
from ..runtime.runners.base import Runner
from ..runtime.runners.loader import open_runner
from ..runtime.runners.seq2seq import Seq2SeqRunner
from ..runtime.settings import RuntimeSettings
from ..tasks.base import AnyTask
from ..tasks.generation import Generation
from ..tasks.progress import Progress
from ..tasks.text.tokens import Floats
from .gate.data import GateData
from .gate.generation import measure_channels, run_generation
from .gate.samples import stored_probes
from .gate.trials import Run, run_graph
from .graphs.decoder import write_decoder
from .graphs.ops import Products, float_products
from .graphs.packed import write_graph
from .graphs.padded import write_padded_graph
from .graphs.tensorrt_builder import build_engine
from .quantisation.int8 import Int8Products
from .quantisation.ranges import measure_input_peaks

# Another processor rounds a few activations the other way, which moves int8 logits about as far
# as they are from fp32's. A faulty kernel moves them many times further.
_TOLERANCE_FACTOR = 3
_MIN_TOLERANCE = {"fp32": 1e-3, "int8": 0.05}
_MIN_GPU_TOLERANCE = 0.01  # Triton's own back ends may use TF32


@dataclass(frozen=True)
class Candidate:
    folder: Path
    run: Run
    probes: list[Probe]


def build_for_cpu(
    checkpoint: Checkpoint,
    task: AnyTask,
    data: GateData,
    scratch: Path,
    fp32: Candidate | None,
    progress: Progress,
) -> Candidate:
    """The fp32 candidate; or, given that one, the int8 one."""
    precision: Precision = "int8" if fp32 else "fp32"
    folder = scratch / precision
    folder.mkdir()
    peaks = _calibrate(fp32.folder, task, data, progress) if fp32 else {}

    def products(graph_file: str) -> Products:
        return Int8Products(peaks[graph_file]) if fp32 else float_products

    write_graph(checkpoint, folder / GRAPH_FILE, products(GRAPH_FILE))
    if task.head == "decoder":
        write_decoder(checkpoint, folder / DECODER_FILE, products(DECODER_FILE))
    return _try(folder, task, data, "cpu", precision, fp32, progress)


def build_for_gpu(
    checkpoint: Checkpoint,
    task: AnyTask,
    data: GateData,
    scratch: Path,
    target: Target,
    precision: Precision,
    progress: Progress,
) -> Candidate:
    folder = scratch / f"{target}-{precision}"
    folder.mkdir()
    write_padded_graph(checkpoint, folder / GRAPH_FILE, half=precision == "fp16")
    if target == "tensorrt":
        progress.note(f"Building the {precision} engine")
        build_engine(folder / GRAPH_FILE, folder / ENGINE_FILE, task.settings.max_length)
    try:
        return _try(folder, task, data, target, precision, None, progress)
    except NotFiniteError:  # fp16 can overflow; the gate then fails it, and auto takes fp32
        unknown = [np.full((1, 1), np.nan, np.float32)]
        return Candidate(folder, Run(precision, target, task, [], {}, unknown, np.nan), [])


def _try(
    folder: Path,
    task: AnyTask,
    data: GateData,
    target: Target,
    precision: Precision,
    fp32: Candidate | None,
    progress: Progress,
) -> Candidate:
    """The probes come from the runner that every machine has; the gate runs the one that serves."""
    settings = RuntimeSettings.read()
    samples = stored_probes(task.settings)

    def probe(runner: Runner) -> list[Probe]:
        return record_probes(task.encoder, runner, samples, task.settings.max_length)

    runner = open_runner(folder, task.settings, target, settings.session_threads)
    probes = probe(runner)
    if fp32:
        with suppress(ModelError):  # as at load, ONNX Runtime serves where the kernels do not
            native = open_native(folder, task.settings, precision, settings)
            if _probe_error(probes, probe(native)) <= probe_tolerance(fp32, probes, precision):
                runner = native
    if isinstance(task, Generation) and isinstance(runner, Seq2SeqRunner):
        run = run_generation(precision, runner, task, data, fp32.run if fp32 else None, progress)
    else:
        run = run_graph(precision, runner, task, data, progress)
    return Candidate(folder, run, probes)


def probe_tolerance(
    fp32: Candidate, probes: list[Probe], precision: Precision, target: Target = "cpu"
) -> float:
    least = _MIN_TOLERANCE[precision] if target == "cpu" else _MIN_GPU_TOLERANCE
    return max(_TOLERANCE_FACTOR * _probe_error(fp32.probes, probes), least)


def _probe_error(expected: list[Probe], actual: list[Probe]) -> float:
    return relative_error(
        *([np.array(probe.logits, np.float32) for probe in each] for each in (expected, actual))
    )


def _calibrate(
    folder: Path, task: AnyTask, data: GateData, progress: Progress
) -> dict[str, dict[str, Floats]]:
    if isinstance(task, Generation):
        return measure_channels(folder, task, data.calibration, progress)
    windows = task.first_windows(data.calibration)
    tracked = progress.track(windows, "Calibrating", len(windows))
    return {GRAPH_FILE: measure_input_peaks(folder / GRAPH_FILE, tracked)}
