"""Checks for the gate that a graph gives fp32's answers, whatever else is in its batch."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from ...common.choices import Precision, Target
from ...common.progress import Progress
from ...runtime.pipeline import Pipeline
from ...runtime.probes import relative_error
from ...runtime.repository.manifest import Check, Trial
from ...runtime.runners.base import Runner
from ...runtime.settings import RuntimeSettings
from ...tasks.base import AnyTask, Scores
from ...tasks.first_stage import FirstStage
from ...tasks.gate_rules import Agreement
from ...tasks.holding_out import tuned_with_scores
from ...tasks.search.metrics import Measured, margin_of
from ...tasks.search.searchers import searcher_of
from ...tasks.text.tokens import Floats, Window
from .data import GateData
from .settings import GateSettings
from .slices import Slice, order_agreement
from .unfamiliar import find_marks, kept_marks

_BATCH_SAMPLE = 16
# In logits. These allow only for a different order of summation. A GPU's kernels vary by shape.
_MAX_BATCH_DIFFERENCE = 1e-4
_MAX_GPU_BATCH_DIFFERENCE = {"fp32": 1e-3, "fp16": 0.1}
# In percent. `shrink` has bounded the exits' loss on texts like its own, so this only catches exits
# that do not suit the gate's texts at all.
_MIN_KEPT_BY_EXITS = 90


class SliceRun(NamedTuple):
    """Holds one graph's results on a slice's inputs."""

    decisions: list[Any]
    logits: Sequence[Floats] = ()


@dataclass(frozen=True)
class Run:
    """Holds one graph's results on the gate's inputs."""

    precision: Precision
    runner: str
    task: AnyTask  # for QA, with the threshold that is best for this graph
    data: GateData
    decisions: list[Any]  # one decision for each input that is compared
    scores: Scores
    sample_logits: list[Floats]
    batch_difference: float
    slices: Sequence[SliceRun]  # one for each of `data.slices`
    results: Sequence[Any] = ()  # one for each of `data.examples`
    marks: Sequence[bool] = ()  # whether each of some inputs is marked unfamiliar
    ranked: Measured | None = None  # a search model's scores on each of `data.judged`'s queries


def run_graph(
    precision: Precision,
    runner: Runner,
    task: AnyTask,
    data: GateData,
    progress: Progress,
    first_stage: FirstStage | None = None,
) -> Run:
    with closing(Pipeline(task, runner, RuntimeSettings.read(), first_stage)) as pipeline:
        stream = pipeline.results_to_score(data.inputs)
        results = list(progress.track(stream, f"Running {precision}", len(data.inputs)))
        slices = [_run_slice(pipeline, each) for each in data.slices]
        compared = [results[index] for index in data.compared]
        marks, kind = find_marks(pipeline, compared), searcher_of(task)
        ranked = kind(pipeline, progress).measure(data.judged) if kind and data.judged else None

    scores, labelled = ranked.scores if ranked else Scores(), results[: len(data.examples)]
    if data.examples:
        task, scores = tuned_with_scores(task, data.examples, labelled)

    logits, change = batch_check(runner, task.gate.first_windows(data.sample(_BATCH_SAMPLE)))
    return Run(
        precision,
        runner.name,
        task,
        data,
        compared,
        scores,
        logits,
        change,
        slices,
        labelled,
        marks,
        ranked,
    )


def _run_slice(pipeline: Pipeline, each: Slice) -> SliceRun:
    request = pipeline.prepare(each.inputs, {**pipeline.task.scoring_parameters, **each.parameters})
    logits = pipeline.run(replace(request, keeps_tokens=True))  # pooling would hide errors
    return SliceRun(pipeline.decode(request, logits), logits)


def batch_check(runner: Runner, windows: Sequence[Window]) -> tuple[list[Floats], float]:
    """Return each window's logits when run alone, and the largest change when run as a batch."""
    alone = [runner.run([window])[0] for window in windows]
    return alone, float(np.abs(np.concatenate(runner.run(windows)) - np.concatenate(alone)).max())


def judge(run: Run, fp32: Run | None, settings: GateSettings, target: Target) -> tuple[Trial, str]:
    """Check a run against fp32's, or else only check its batching.

    The second result describes what a more careful int8 recipe might fix, or is "".
    """
    limit = _MAX_BATCH_DIFFERENCE if target == "cpu" else _MAX_GPU_BATCH_DIFFERENCE[run.precision]
    checks = [_check("logit change in a batch", run.batch_difference, "max", limit)]
    counts = []  # the checks that there were enough inputs, which no recipe can fix
    task, unit = run.task, run.task.gate.decisions
    near_ties, below_aim = 0, ""
    if fp32 and math.isfinite(run.batch_difference):
        decisions, near_ties = _settle_ties(task, fp32.decisions, run.decisions)
        same, total = task.gate.agreement(fp32.decisions, decisions)
        kept, aim = 100 * same / total if total else 100, task.gate.agreement_aim
        if settings.min_agreement is None and kept < aim:
            below_aim = f"{kept:.3g}% of {unit} are kept, and the aim is {aim:g}%"
        error = relative_error(fp32.sample_logits, run.sample_logits)
        if settings.min_agreement is None and error > task.gate.error_aim:
            below_aim = f"the logit error is {error:.3g}, and the aim is {task.gate.error_aim:g}"
        counts.append(_check(f"{unit} compared", total, "min", settings.min_decisions))
        checks += [
            counts[-1],
            _check(f"% of {unit} kept", kept, "min", settings.agreement_floor(unit)),
            _check("relative logit error", error, "max", settings.max_logit_error),
        ]
        if run.precision == "int8" and (count := run.data.in_its_language) is not None:
            name = "inputs in the model's language compared"
            counts.append(_check(name, count, "min", settings.min_decisions))
            checks.append(counts[-1])
        for index in range(len(run.slices)):
            checks += _slice_checks(run, fp32, index, settings)
        for name, marks, floor in kept_marks(fp32.marks, run.marks):
            checks += _kept_checks(name, marks, min(floor, settings.agreement_floor(unit)))
        if run.ranked and fp32.ranked:
            checks.append(_ranking_check(fp32.ranked, run.ranked, settings))
        elif run.scores:
            results, settled = _settle_ties(task, fp32.results, run.results)
            scores = task.score(run.data.examples, results) if settled else run.scores
            loss = fp32.scores[task.main_score] - scores[task.main_score]
            checks.append(_check(f"{task.main_score} lost", loss, "max", settings.max_score_loss))
    trial = Trial(
        precision=run.precision,
        runner=run.runner,
        checks=checks,
        scores=run.scores,
        near_ties=near_ties,
    )
    fixable = [check for check in checks if check not in counts]
    return trial, below_aim if trial.passed else describe_failures(fixable)


def judge_exits(run: Run, full_path: Run) -> list[Check]:
    """Check a run with token exits against the same graph's run without them."""
    gate, change = run.task.gate, run.batch_difference
    kept = gate.kept_by_exits(full_path.decisions, run.decisions)
    return [
        _check("logit change in a batch, with token exits", change, "max", _MAX_BATCH_DIFFERENCE),
        *_kept_checks(f"% of {gate.decisions} kept by token exits", kept, _MIN_KEPT_BY_EXITS),
    ]


def _ranking_check(fp32: Measured, candidate: Measured, settings: GateSettings) -> Check:
    """Check the loss of nDCG.

    Among 100 queries, one near tie that goes the other way costs 0.4 points. So the default limit
    rises to the loss's own margin of error, if that is wider. The other checks bound that margin.
    """
    losses, limit = fp32.ndcg - candidate.ndcg, settings.max_score_loss
    if "max_score_loss" not in settings.model_fields_set:
        limit = max(limit, round(margin_of(losses), 2))
    return _check(f"{next(iter(fp32.by_name))} lost", float(losses.mean()), "max", limit)


def _slice_checks(run: Run, fp32: Run, index: int, settings: GateSettings) -> list[Check]:
    """Check the slice with this index."""
    each, reference, candidate = run.data.slices[index], fp32.slices[index], run.slices[index]
    gate, floor = run.task.gate, settings.agreement_floor(run.task.gate.decisions)
    if each.is_ranking:
        kept = order_agreement(each.inputs, reference.decisions, candidate.decisions)
        return _kept_checks(f"% of {each.name} kept", kept, floor)
    decisions, _ = _settle_ties(run.task, reference.decisions, candidate.decisions)
    # A regression's tolerance is a fraction of its outputs' range, which a few inputs do not span.
    # So fp32's other decisions are added to both sides, and then subtracted from the counts.
    same, total = gate.agreement(fp32.decisions + reference.decisions, fp32.decisions + decisions)
    added = gate.agreement(fp32.decisions, fp32.decisions).total
    kept = Agreement(same - added, total - added)
    checks = _kept_checks(f"% of {gate.decisions} kept in {each.name}", kept, floor)
    if reference.logits:
        error = relative_error(reference.logits, candidate.logits)
        checks.append(_check(f"logit error in {each.name}", error, "max", settings.max_logit_error))
    return checks


def _kept_checks(name: str, kept: Agreement, floor: float) -> list[Check]:
    """Check a slice's agreement. A slice is small, so it may change one decision more."""
    if not kept.total:
        return []
    limit = round(max(floor - 100 / kept.total, 0), 9)
    return [_check(name, 100 * kept.same / kept.total, "min", limit)]


def _settle_ties(
    task: AnyTask, reference: Sequence[Any], candidate: Sequence[Any]
) -> tuple[list[Any], int]:
    """Replace near-ties that went the other way with the reference's results, and count them."""
    results, count = list(candidate), 0
    for at, pair in enumerate(zip(reference, candidate, strict=True)):
        if task.gate.is_near_tie(*pair) and task.choice(pair[0]) != task.choice(pair[1]):
            results[at], count = pair[0], count + 1
    return results, count


def describe_failures(checks: Sequence[Check]) -> str:
    return "; ".join(
        f"{check.name} is {'not finite' if check.value is None else f'{check.value:.4g}'}, "
        f"and must be at {'least' if check.bound == 'min' else 'most'} {check.limit:g}"
        for check in checks
        if not check.passed
    )


def _check(name: str, value: float, bound: Literal["min", "max"], limit: float) -> Check:
    value = round(value, 9)  # so that a loss of exactly the limit is not failed by float error
    return Check(
        name=name,
        value=value if math.isfinite(value) else None,
        bound=bound,
        limit=limit,
        passed=value >= limit if bound == "min" else value <= limit,
    )
