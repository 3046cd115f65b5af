"""Training an encoder under a head that starts from the data, and cross-validating that."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...checkpoints.saved_task import PROBLEM_TYPES
from ...checkpoints.vector_head import VectorHead, vector_head_files
from ...tasks.text.tokens import Floats
from ..loop.run_state import STATE_FILE, RunState, load_state, save_state
from ..model.encoder import PackedEncoder
from ..model.pretrained import load_encoder, load_pretrained, save_model
from ..model.vector_classifier import VectorClassifier, embed
from .frozen_vectors import FrozenVectors, first_windows
from .initial_model import label_maps
from .linear_heads import COSINE_SCALE
from .objective import TaskObjective
from .runs import Candidate, Runs
from .search import Trial

_MARGIN = 0.1  # of cosine, by which the right label must win in training
_LOGITS = "logits"  # all that the state of a finished fold keeps


class VectorRuns(Runs):
    def run(self, trial: Trial, folder: Path) -> RunState:
        return self._train_on(self._all_rows, trial, folder)[1]

    def candidate(self, state: RunState) -> Candidate:
        self.accelerator.free_memory()
        model = self._new_classifier(self._all_rows)
        model.load_state_dict(state.best_model)
        head = model.to(self.accelerator.device).head
        vectors = embed(model, first_windows(self.data.task, self.data.dev), head.pooling)
        return self._as_candidate(head.logits(vectors), model, head)

    def cross_validate(self, trial: Trial) -> tuple[RunState, Candidate]:
        """Each row is scored by a model that never saw it. The result then learns from them all."""
        logits, count = self._blank_logits(), len(self.data.folds)
        for number, held in enumerate(self.data.folds, 1):
            self.progress.note(f"Fold {number} of {count}")
            logits[held] = self._fold_logits(trial, number, held)
        self.progress.note("Training on every row")
        model, state = self._train_on(self._all_rows, trial, self.output)
        return state, self._as_candidate(logits, model, model.head)

    def baseline(self) -> Candidate:
        """Logistic regression on the vectors of the encoder as it came."""
        frozen, logits = self._frozen, self._blank_logits()
        head = frozen.baseline(self._all_rows)
        for held in self.data.folds:
            logits[held] = frozen.baseline(self._rows_but(held)).logits(frozen.dev[held])
        return self._as_candidate(
            logits if self.data.folds else head.logits(frozen.dev), None, head
        )

    @cached_property
    def _frozen(self) -> FrozenVectors:
        return FrozenVectors(self.base, self.data, self.accelerator.device, self.progress)

    @property
    def _all_rows(self) -> Sequence[int]:
        return range(len(self.data.items))

    def _rows_but(self, held: Sequence[int]) -> list[int]:
        return sorted({*self._all_rows} - {*held})

    def _blank_logits(self) -> Floats:
        return np.zeros((len(self.data.dev), len(self.data.task.settings.labels)), np.float32)

    def _fold_logits(self, trial: Trial, number: int, held: list[int]) -> Floats:
        folder = self.output / f"{STATE_FILE}.fold-{number}"
        folder.mkdir(exist_ok=True)
        if _LOGITS not in (state := load_state(folder, trial.identity)).best_model:
            rows = self._rows_but(held)
            model, state = self._train_on(rows, replace(trial, part=f"-fold-{number}"), folder)
            head = model.head
            vectors = embed(model, [self.data.items[at].windows[0] for at in held], head.pooling)
            state.best_model = {_LOGITS: torch.from_numpy(head.logits(vectors))}
            if self.accelerator.is_main_process:
                save_state(state, folder)
            self.accelerator.wait_for_everyone()
        return state.best_model[_LOGITS].numpy()

    def _train_on(self, rows: Sequence[int], trial: Trial, folder: Path) -> tuple[Any, RunState]:
        data, device = self.data, self.accelerator.device
        items, dev = [data.items[at] for at in rows], [] if data.folds else data.dev
        objective = TaskObjective(data.task, items, dev, device, _MARGIN * COSINE_SCALE)
        trial = replace(trial, schedule=replace(trial.schedule, set_sizes=(len(items),)))
        return self.train(partial(self._new_classifier, rows), objective, trial, folder)

    def _new_classifier(self, rows: Sequence[int]) -> VectorClassifier:
        base, kept = self.base, self.base.vector_head if self.data.keeps_head else None
        model = VectorClassifier(
            load_pretrained(base, "Model"), base.config, kept or self._frozen.start(rows)
        )
        if self.data.has_few_rows:  # the words that they hold would drift from those they lack
            model.pretrained.embeddings.requires_grad_(False)
        return model

    def _as_candidate(
        self, rows: Floats, encoder: PackedEncoder | None, head: VectorHead
    ) -> Candidate:
        logits = [[row[None]] for row in rows]
        return Candidate([], logits, partial(self._save_with_head, encoder, head))

    def _save_with_head(
        self,
        encoder: PackedEncoder | None,
        head: VectorHead,
        temperature: float,
        keys: dict[str, Any],
    ) -> None:
        task = self.data.task
        head = VectorHead(head.pooling, head.weight / temperature, head.bias / temperature)
        keys = keys | label_maps(task.settings.labels) | {"problem_type": PROBLEM_TYPES[task.loss]}
        files = vector_head_files(head, task.settings.max_length)
        pretrained = (encoder or load_encoder(self.base)).pretrained
        save_model(pretrained, self.base, self.output, keys, files)
