"""Fine-tuning, from a labelled file to a checkpoint that export can take."""

from pathlib import Path
from typing import Any

from ...tasks.progress import Progress
from ...tasks.readers.options import ReadOptions
from ...tasks.registry import task_type
from ..generation.data import load_pairs
from ..generation.initial_model import as_seq2seq, translates
from ..loop.run_state import began_in_format_1
from ..loop.trainer import OnStep
from ..loop.workspace import accelerating, claiming_output
from ..model.pretrained import check_is_encoder, open_base
from ..recipe import Recipe
from .data import load_data
from .finishing import Outcome, finish
from .planning import describe_plan, plan
from .runs import Runs
from .search import search
from .vector_runs import VectorRuns


def finetune(
    task: str,
    source: str,
    train_path: Path,
    dev_path: Path | None,
    output: Path,
    *,
    recipe: Recipe,
    reading: ReadOptions,
    progress: Progress,
    threads: int,
    on_step: OnStep = lambda *_: None,
) -> Outcome | None:
    """Train and save. Under torchrun, only the main process returns an outcome."""
    recipe = recipe.for_task(task)
    with claiming_output(output), accelerating(recipe, threads) as accelerator:
        if is_old := began_in_format_1(output):
            recipe = recipe.as_in_format_1()
        with accelerator.local_main_process_first():  # one download per machine
            base = open_base(source, progress.note, tokenizer_as_saved=is_old)
        if task_type(task).head == "decoder":
            languages = recipe.languages if recipe.languages and recipe.is_two_way else ()
            if recipe.back_translation:  # format 1 had no dictionary
                is_able = is_old or translates(base, languages)
                recipe = recipe.for_back_translation(needs_dictionary=not is_able)
            base = as_seq2seq(base, languages, dropout=recipe.dropout)
            data = load_pairs(base, train_path, dev_path, reading, progress, recipe)
        else:
            check_is_encoder(base.source, base.config)
            data = load_data(
                task, base, train_path, dev_path, reading, progress, recipe, is_format_1=is_old
            )
        if data.has_vector_head:
            recipe = recipe.for_vector_head(is_small=data.has_few_rows)
        if data.task.tags_words and not is_old:
            recipe = recipe.for_tags(base.config, data.task.passage_tokens)
        trials = plan(base, [data], recipe)
        progress.note(describe_plan(trials, accelerator))
        shared = (base, data, recipe, accelerator, output, progress, on_step)
        on_vectors = VectorRuns(*shared)
        runs = on_vectors if data.has_vector_head else Runs(*shared)
        trained, searched = None, list[dict[str, Any]]()
        if data.folds:
            state, trained = on_vectors.cross_validate(trials[0])
        else:
            score = data.task.main_score
            state, searched = search(trials, runs.run, score, accelerator, output, progress)
        accelerator.wait_for_everyone()
        if not accelerator.is_main_process:
            return None
    baseline = on_vectors.baseline() if data.has_baseline else None
    return finish(runs, state, trained or runs.candidate(state), baseline, searched)
