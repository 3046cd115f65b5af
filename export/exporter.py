"""From a checkpoint to the next version of a model: write, test, choose, publish."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Literal

import numpy as np

from ..checkpoints.checkpoint import Checkpoint
from ..runtime.layout import DECODER_FILE, GRAPH_FILE, TOKENIZER_FILE
from ..runtime.manifest import Fidelity, Manifest, Origin, Precision, Probe, Trial, write_manifest
from ..runtime.onnx_runner import OnnxRunner
from ..runtime.probes import record_probes, relative_error
from ..runtime.repository import Repository
from ..runtime.runner import Runner
from ..runtime.seq2seq import Seq2SeqRunner
from ..runtime.settings import RuntimeSettings
from ..tasks.base import AnyTask, Example
from ..tasks.errors import MaskwellError
from ..tasks.generation import Generation
from ..tasks.progress import Progress, check_examples
from ..tasks.registry import build_task
from ..tasks.tokens import Floats, TextEncoder
from .calibration import measure_input_peaks
from .decoder_graph import write_decoder
from .gate import Run, describe_failure, judge, run_graph
from .gate_data import GateData, choose_gate_data
from .generation_gate import measure_channels, run_generation
from .graph import Products, float_products, write_graph
from .int8 import Int8Products
from .publishing import check_destination, publish, scratch_folder
from .samples import stored_probes
from .settings import GateSettings

# Another processor rounds a few activations the other way, which moves int8 logits about as far
# as they are from fp32's. A faulty kernel moves them many times further.
_TOLERANCE_FACTOR = 3
_MIN_TOLERANCE = {"fp32": 1e-3, "int8": 0.05}


class GateError(MaskwellError):
    def __init__(self, fidelity: Fidelity) -> None:
        super().__init__(fidelity.verdict)
        self.fidelity = fidelity


@dataclass(frozen=True)
class _Candidate:
    folder: Path
    run: Run
    probes: list[Probe]


def export_model(
    checkpoint: Checkpoint,
    repository: Repository,
    name: str,
    *,
    progress: Progress,
    precision: Precision | Literal["auto"] = "auto",
    examples: Sequence[Example] = (),
    unlabelled: Sequence[Example] = (),
    gate: GateSettings | None = None,
) -> tuple[int, Manifest]:
    """Publish the next version of `name`, or raise and leave the repository untouched."""
    check_destination(repository, name)
    gate = gate or GateSettings.read()
    task = build_task(checkpoint.settings, TextEncoder(checkpoint.tokenizer))
    check_examples(task, [*examples, *unlabelled], progress)
    data = choose_gate_data(checkpoint.settings, examples, unlabelled, compare=precision != "fp32")

    with scratch_folder() as scratch:
        fp32 = _build(checkpoint, task, data, scratch, None, progress)
        candidates = [fp32]
        if precision != "fp32":
            candidates.append(_build(checkpoint, task, data, scratch, fp32, progress))

        trials = [judge(each.run, fp32.run, gate) for each in candidates]
        allowed = [
            (candidate, trial)
            for candidate, trial in zip(candidates, trials, strict=True)
            if trial.passed and precision in ("auto", trial.precision)
        ]
        chosen = allowed[-1][0] if allowed else None
        fidelity = Fidelity(
            verdict=_verdict(
                chosen.run.precision if chosen else None, trials[-1], bool(examples or unlabelled)
            ),
            calibrated_on=data.calibrated_on,
            compared_on=data.compared_on,
            trials=trials,
        )
        if chosen is None:
            raise GateError(fidelity)

        manifest = _manifest(checkpoint, chosen, fp32, fidelity)
        checkpoint.tokenizer.save(str(chosen.folder / TOKENIZER_FILE), pretty=False)
        write_manifest(manifest, chosen.folder)
        return publish(chosen.folder, repository, name), manifest


def _build(
    checkpoint: Checkpoint,
    task: AnyTask,
    data: GateData,
    scratch: Path,
    fp32: _Candidate | None,
    progress: Progress,
) -> _Candidate:
    """The fp32 candidate; or, given that one, the int8 one."""
    precision: Precision = "int8" if fp32 else "fp32"
    folder = scratch / precision
    folder.mkdir()
    peaks = _calibrate(fp32.folder, task, data, progress) if fp32 else {}

    def products(graph_file: str) -> Products:
        return Int8Products(peaks[graph_file]) if fp32 else float_products

    write_graph(checkpoint, folder / GRAPH_FILE, products(GRAPH_FILE))
    threads = RuntimeSettings.read().session_threads
    runner: Runner
    if isinstance(task, Generation):
        write_decoder(checkpoint, folder / DECODER_FILE, products(DECODER_FILE))
        runner = Seq2SeqRunner.open(folder, threads, task.settings)
        run = run_generation(precision, runner, task, data, fp32.run if fp32 else None, progress)
    else:
        runner = OnnxRunner(folder / GRAPH_FILE, threads)
        run = run_graph(precision, runner, task, data, progress)
    samples = stored_probes(task.settings)
    return _Candidate(
        folder, run, record_probes(task.encoder, runner, samples, task.settings.max_length)
    )


def _calibrate(
    folder: Path, task: AnyTask, data: GateData, progress: Progress
) -> dict[str, dict[str, Floats]]:
    if isinstance(task, Generation):
        return measure_channels(folder, task, data.calibration, progress)
    windows = task.first_windows(data.calibration)
    tracked = progress.track(windows, "Calibrating", len(windows))
    return {GRAPH_FILE: measure_input_peaks(folder / GRAPH_FILE, tracked)}


def _verdict(chosen: Precision | None, lowest: Trial, has_own_texts: bool) -> str:
    if lowest.passed:
        return f"{lowest.precision} passed the gate"
    failure = f"{lowest.precision} failed the gate: {describe_failure(lowest)}."
    if lowest.precision == "int8" and not has_own_texts:
        failure += (
            " Texts like your traffic, as --eval-data or --calibration-data, may let it pass."
        )
    if chosen:
        return f"{chosen} was chosen, because {failure}"
    remedy = "Export with --precision fp32" if lowest.precision == "int8" else "Check the weights"
    return f"nothing was exported, because {failure} {remedy}."


def _manifest(
    checkpoint: Checkpoint, chosen: _Candidate, fp32: _Candidate, fidelity: Fidelity
) -> Manifest:
    error = relative_error(
        *([np.array(p.logits, np.float32) for p in each.probes] for each in (fp32, chosen))
    )
    return Manifest(
        precision=chosen.run.precision,
        settings=chosen.run.task.settings,
        origin=Origin(
            source=checkpoint.source.name,
            revision=checkpoint.source.revision,
            model_type=checkpoint.config.model_type,
            exported_at=datetime.now(UTC).isoformat(timespec="seconds"),
            maskwell_version=metadata.version("maskwell"),
        ),
        fidelity=fidelity,
        probes=chosen.probes,
        probe_tolerance=max(_TOLERANCE_FACTOR * error, _MIN_TOLERANCE[chosen.run.precision]),
    )
