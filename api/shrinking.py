"""Defines `shrink`, which makes a trained model faster while keeping nearly the same answers."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..checkpoints.checkpoint import Checkpoint, open_checkpoint
from ..commands.shrink import Shrink
from ..common.errors import InputError, MaskwellError
from ..common.wording import option, phrase
from ..export.benchmark import Benchmark
from ..export.publishing import check_destination
from ..tasks.base import AnyTask, check_examples
from ..tasks.readers.unlabelled import (
    MIN_UNRELATED_TEXTS,
    read_texts,
    split_queries,
    split_texts,
    split_unrelated,
)
from ..tasks.registry import build_task
from ..tasks.search.agreement import by_query
from ..tasks.text.tokens import TextEncoder
from ..tasks.token_exits import MIN_TRIALS, can_have_exits
from ..tasks.unfamiliar import check_has_known_class
from .call import Call, require_train_extra, takes
from .exporting import Exported, Rules, deploy_trained, unless_staged
from .search_data import Labelled, find_corpus, read_labelled, read_search_inputs

DEFAULT_LOSS = 1.0  # the default limit, in points of the main score on dev
# The default limit without dev, in points of agreement. Some changed answers are better and some
# are worse, so this costs about one point of the score.
DEFAULT_DISAGREEMENT = 4.0
_GATE_TEXTS = 400


@dataclass(frozen=True)
class Stage:
    """Describes one model between the original and the result, measured as it would be served."""

    speedup: float  # over the original
    agreement: float  # the percentage of held-out decisions that match the original model's
    score: float | None  # the task's main score on dev
    loss: float  # points of that score or, with no dev, of agreement
    precision: str
    path: Path | None  # the stage's checkpoint; None for the original model
    early_share: float = 0  # the percentage of held-out texts that stop at a first stage
    token_share: float = 0  # the percentage of held-out tokens that stop at a token exit


@dataclass(frozen=True)
class Shrunk:
    output: Path  # the checkpoint's folder, with report.html
    curve: tuple[Stage, ...]  # from the original to the result
    deployed: Exported | None = None
    notes: tuple[str, ...] = field(default=(), repr=False)

    @property
    def result(self) -> Stage:
        return self.curve[-1]


@takes(Shrink)
def shrink(options: Shrink, call: Call) -> Shrunk:
    """Prune and distil a trained model on unlabelled texts, until it is `speedup` times faster.

    A classifier may also gain a first stage, which answers easy texts without the transformer.
    Other models may gain token exits, at which easy tokens or whole inputs skip the later layers.

    If the result loses more than the limit and `deploy` is given, it is staged, and this raises
    `StagedError`. Without `deploy`, that is an error only if `max_score_loss` was given. A stopped
    run resumes when it is called again with the same texts and `output`. `start` is a model that
    was shrunk from `source` earlier, to continue from.
    """
    source, deploy, max_score_loss = options.source, options.deploy, options.max_score_loss
    rules = Rules(options.stage, options.force)
    require_train_extra()
    from ..training.shrinking.ledger import predates_early_exits
    from ..training.shrinking.recipe import ShrinkRecipe

    keys = options.chosen(ShrinkRecipe.model_fields)
    settings = ShrinkRecipe.read(call.recipe(options.recipe), **keys)
    folder, models = call.path(options.output), call.repository(options, refresh=False)
    if deploy is not None:
        check_destination(models, deploy)
    original = replace(open_checkpoint(os.fspath(source)), first_stage=None, token_exits=None)
    if original.head.generates:
        raise InputError(f"{source} generates text, and only encoders can be shrunk")
    for note in original.notes:
        call.note(note)

    task, reading = build_task(original.settings, TextEncoder(original.tokenizer)), call.reading
    corpus, (scored, judged) = find_corpus(options.corpus, call), Labelled()
    if options.dev is not None:
        scored, judged = read_labelled(original, call.data("dev", options.dev), corpus, call)
    path = call.stream("texts", options.texts)
    texts = read_search_inputs(task, path, corpus, judged, call)
    # Any model with one output can rerank, but a plain regression's values matter, not their order.
    reranks = "rerank" in task.abilities and bool(texts or judged or original.config.stock)
    texts = texts or read_texts(path, task.settings, reading, scored, call.note)
    check_has_known_class(task, scored, "dev")
    check_examples(task, [*texts, *scored], call)
    is_new_run = not predates_early_exits(folder)
    may_stop = is_new_run and task.may_stop_early(task.parameters_type())
    queries = split_queries(texts) if is_new_run and reranks else None
    unrelated = None
    if may_stop and settings.first_stage and not (unrelated := split_unrelated(texts, task)):
        call.note(
            f"Every text will reach the model, as a first stage needs {MIN_UNRELATED_TEXTS:,} "
            "single texts that fit in one window and are not near-duplicates"
        )
    learned, held_out = unrelated or queries or split_texts(texts, task.settings)
    checked = [example.input for example in held_out]
    rankings = by_query(checked) if queries else []
    may_exit = is_new_run and settings.token_exits and _suits_exits(original, task, len(rankings))
    call.note(f"{len(learned):,} texts to learn from, and {len(held_out):,} held out")
    for_gate = learned[:: max(len(learned) // _GATE_TEXTS, 1)]
    # These come last, because importing torch takes seconds.
    from ..training.loop.workspace import remove_state
    from ..training.shrinking.stages import shrink as run

    parts = {"calibration": for_gate, "held_out": held_out, "dev": scored}
    benchmark = Benchmark(original, task, **parts, progress=call, judged=judged, rankings=rankings)
    with closing(benchmark):
        points = run(
            original,
            task,
            [example.input for example in learned],
            options.speedup,
            folder,
            start=None if options.start is None else call.path(options.start).resolve(),
            unrelated=checked if unrelated else [],
            may_exit=checked if may_exit else [],
            benchmark=benchmark,
            recipe=settings,
            progress=call,
            threads=call.threads,
        )
    curve = tuple(
        Stage(
            point.speedup,
            point.agreement,
            point.score,
            points_lost(points[0].score, point.score, point.agreement),
            point.precision,
            None if point.folder is None else folder / point.folder,
            point.early_share,
            point.token_share,
        )
        for point in points
    )

    has_dev = bool(scored or judged)
    limit = default_limit(has_dev=has_dev) if max_score_loss is None else max_score_loss
    problem, deployed = None, None
    if round(curve[-1].loss, 9) > limit:
        problem = _too_lossy(curve, limit, benchmark.main_score if has_dev else "agreement")
    if deploy is not None:
        rules = replace(rules, allowed_loss=limit, fault=problem)
        rows = {"examples": scored, "unlabelled": for_gate, "judged": judged}
        deployed = deploy_trained(folder, models, deploy, call, rules, **rows)
    remove_state(folder)  # only now, so that a run that is killed while deploying can resume
    if problem and deploy is None:
        if max_score_loss is not None:
            raise MaskwellError(problem)
        call.note(f"Note that {problem}")
    return unless_staged(Shrunk(folder, curve, deployed, tuple(call.notes)), [deployed], rules)


def _suits_exits(original: Checkpoint, task: AnyTask, held_out_queries: int) -> bool:
    if not can_have_exits(original.head):
        return False
    if not original.head.per_text or held_out_queries >= MIN_TRIALS:
        return True
    # The mark of an unfamiliar text needs the last layer, and zero-shot needs exact logits.
    needs_every_layer = original.familiarity or "zero-shot" in task.abilities
    return task.may_stop_early(task.parameters_type()) and not needs_every_layer


def points_lost(original: float | None, score: float | None, agreement: float) -> float:
    """Return the loss in the score on dev or, with no dev, in agreement with the original."""
    return 100 - agreement if score is None else (original or 0) - score


def default_limit(*, has_dev: bool) -> float:
    return DEFAULT_LOSS if has_dev else DEFAULT_DISAGREEMENT


def _too_lossy(curve: Sequence[Stage], limit: float, measure: str) -> str:
    first, last = curve[1], curve[-1]
    problem = (
        f"the model in {last.path} loses {last.loss:.2f} points of {measure} at "
        f"{last.speedup:.3g}x, and the limit is {limit:g}"
    )
    if held := [stage for stage in curve[1:] if stage.loss <= limit]:
        best = max(held, key=lambda stage: stage.speedup)
        go_on = f"give it as {option('start')}"
        go_on = phrase(command_line=go_on, python=go_on, form="start a new job")
        return (
            f"{problem}. {best.speedup:.3g}x holds, with {best.loss:.2f}: export {best.path}, or "
            f"{go_on} with a {option('speedup')} between the two"
        )
    likely = 1 + (first.speedup - 1) * limit / first.loss
    return (
        f"{problem}. Even {first.speedup:.3g}x loses {first.loss:.2f}; at that rate, about "
        f"{likely:.2g}x would hold. More texts or {option('tokens')} may take it further"
    )
