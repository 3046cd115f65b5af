"""The loss and the dev score of fine-tuning to generate, from pairs or by back-translation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from accelerate.utils import extract_model_from_parallel
from torch import Tensor, nn
from torch.nn import functional

from ...tasks.base import Example, Scores
from ...tasks.decoding import Greedy, Prompt, Rules
from ...tasks.generation import Generation, GenerationParameters
from ...tasks.supervision import Supervised
from ...tasks.text.tokens import Window
from ..loop.step import split_passes
from ..recipe import Recipe
from .generate import write
from .model import Seq2Seq
from .pairs import Pair, logits_and_targets


class GenerationObjective:
    def __init__(
        self,
        task: Generation,
        items: Sequence[Supervised],
        dev: Sequence[Example],
        recipe: Recipe,
        device: torch.device,
    ) -> None:
        self._task, self._items, self._dev = task, items, dev
        self._recipe, self._device = recipe, device
        self.main_score = task.main_score

    def load(self, indices: Sequence[int], step: int) -> list[Pair]:
        chosen = (self._items[index] for index in indices)
        return [Pair(source, fed, np.arange(len(fed)), ids) for (source, fed), ids in chosen]

    def length(self, item: Pair) -> int:
        return max(len(item.source), len(item.fed))

    def target_counts(self, items: Sequence[Pair]) -> list[int]:
        return [sum(len(item.targets) for item in items)]

    def loss_sums(self, model: nn.Module, items: Sequence[Pair]) -> Tensor:
        if self._recipe.back_translation:
            items = self.back_translated(extract_model_from_parallel(model), items)
        return functional.cross_entropy(
            *logits_and_targets(model, items, self._device),
            reduction="sum",
            label_smoothing=self._recipe.label_smoothing,
        )

    def back_translated(self, model: Seq2Seq, items: Sequence[Pair]) -> list[Pair]:
        """Each text's source becomes the model's own translation of it."""
        settings, template = self._task.settings, self._task.encoder.single
        room = settings.max_length - template.special_count
        marks = set(template.fill([]).ids.tolist())
        prompts = []
        for item in items:
            text = Window(item.source.ids, np.full(len(item.source), item.fed.type_ids[0]))
            rules = Rules(settings.special, min(int(1.3 * len(text) + 5), room))
            prompts.append(Prompt(text, int(item.source.type_ids[0]), Greedy(rules)))
        pairs = []
        for item, prompt, ids in zip(
            items, prompts, write(model, prompts, self._device), strict=True
        ):
            source = template.fill([token for token in ids if token not in marks])
            source.type_ids[:] = prompt.language
            pairs.append(item._replace(source=source))
        return pairs

    def dev_scores(self, model: nn.Module) -> Scores:
        return self._task.score(self._dev, self.dev_results(model))

    def dev_results(self, model: nn.Module) -> list[Any]:
        """With the decoding defaults that the checkpoint will have."""
        assert isinstance(model, Seq2Seq)
        task, usual = self._task, GenerationParameters()
        encoded = [task.encode(example.input, usual) for example in self._dev]
        lengths = [len(each.windows[0]) for each in encoded]
        order = sorted(range(len(encoded)), key=lengths.__getitem__, reverse=True)
        budget = self._recipe.pass_tokens(self._device.type) // self._recipe.num_beams
        outputs: dict[int, list[int]] = {}
        for group in split_passes(order, lengths.__getitem__, budget):
            prompts = [task.prompt(encoded[index], usual) for index in group]
            outputs |= zip(group, write(model, prompts, self._device), strict=True)
        return [
            task.decode(each, [np.array(outputs[at])], usual) for at, each in enumerate(encoded)
        ]
