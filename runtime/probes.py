"""Stored answers, checked at every load: a damaged file or a faulty int8 kernel shows here."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..tasks.base import AnyTask
from ..tasks.tokens import Floats, Window
from .errors import ModelError
from .manifest import Manifest, Probe
from .runner import Runner


def relative_error(expected: Sequence[Floats], actual: Sequence[Floats]) -> float:
    """The size of the difference between two runs' logits, over the size of the first's."""
    reference = np.concatenate(expected)
    difference = np.concatenate(actual) - reference
    return float(np.linalg.norm(difference) / max(float(np.linalg.norm(reference)), 1e-6))


def probe_windows(task: AnyTask, inputs: Sequence[Any]) -> list[Window]:
    return [task.encode(item, task.parameters_type()).windows[0] for item in inputs]


def record_probes(task: AnyTask, runner: Runner, inputs: Sequence[Any]) -> list[Probe]:
    windows = probe_windows(task, inputs)
    return [
        Probe(input=item, ids=window.ids.tolist(), logits=logits.tolist())
        for item, window, logits in zip(inputs, windows, runner.run(windows), strict=True)
    ]


def check_probes(manifest: Manifest, task: AnyTask, runner: Runner, title: str) -> None:
    windows = probe_windows(task, [probe.input for probe in manifest.probes])
    if [window.ids.tolist() for window in windows] != [probe.ids for probe in manifest.probes]:
        raise ModelError(
            f"the tokenizer of {title} no longer gives the token ids that it gave at export; "
            "restore its tokenizer.json or export the model again"
        )
    stored = [np.array(probe.logits, np.float32) for probe in manifest.probes]
    error = relative_error(stored, runner.run(windows))
    if not error <= manifest.probe_tolerance:  # written so that NaN fails
        raise ModelError(
            f"{title} no longer gives the results that it gave at export (relative error "
            f"{error:.3g}, at most {manifest.probe_tolerance:.3g} allowed): its files are damaged, "
            f"or this processor computes {manifest.precision} differently; export it again on "
            "this machine"
        )
