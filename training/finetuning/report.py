"""A run's report: one HTML file with no scripts and nothing from elsewhere."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from ...tasks.analysis import Analysis
from ..loop.run_state import RunState

REPORT_FILE = "report.html"
_MAX_POINTS = 200
_MAX_MATRIX_LABELS = 20  # beyond this, a list of the commonest confusions reads better


@dataclass(frozen=True)
class Chart:
    title: str
    x_range: tuple[float, float]
    y_range: tuple[float, float]
    points: list[tuple[float, float]]  # each from 0 to 1


def write_report(
    folder: Path,
    state: RunState,
    main_score: str,
    analysis: Analysis,
    runs: Sequence[Mapping[str, Any]],
) -> None:
    dev_scores = [scores[main_score] for scores in state.dev_scores]
    best_epoch = int(np.argmax(dev_scores))
    curves: dict[str, Sequence[tuple[float, float]]] = {
        "Training loss by step": list(enumerate(state.losses, 1)),
        f"Dev {main_score} by epoch": list(enumerate(dev_scores, 1)),
        "Dev F1 by no-answer threshold": analysis.f1_by_threshold,
    }
    # Autoescaping keeps users' texts and labels from becoming markup.
    templates = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    page = templates.from_string((files(__package__) / REPORT_FILE).read_text("utf-8")).render(
        settings=state.identity,
        runs=runs,
        epoch=best_epoch + 1,
        scores=state.dev_scores[best_epoch],
        charts=[_chart(title, points) for title, points in curves.items() if len(points) > 1],
        analysis=analysis,
        as_matrix=len(analysis.labels) <= _MAX_MATRIX_LABELS,
    )
    (folder / REPORT_FILE).write_text(page, "utf-8", errors="backslashreplace")


def _chart(title: str, points: Sequence[tuple[float, float]]) -> Chart:
    """Neighbouring points are averaged, which also smooths a noisy loss."""
    values = np.array(points, float)
    groups = np.array_split(values, min(len(values), _MAX_POINTS))
    means = np.array([group.mean(axis=0) for group in groups])
    low = np.array([values[:, 0].min(), means[:, 1].min()])
    high = np.array([values[:, 0].max(), means[:, 1].max()])
    scaled = (means - low) / np.where(high > low, high - low, 1)
    return Chart(title, (low[0], high[0]), (low[1], high[1]), [(x, y) for x, y in scaled.tolist()])
