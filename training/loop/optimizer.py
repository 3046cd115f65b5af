"""AdamW, with or without the bias correction that BERT's own optimiser leaves out."""

import math

import torch
from torch import nn

from ..recipe import LoopSettings

_EPSILON = 1e-6


def new_optimizer(model: nn.Module, recipe: LoopSettings) -> torch.optim.Optimizer:
    matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    biases_and_norms = [parameter for parameter in model.parameters() if parameter.ndim == 1]
    groups = [{"params": matrices}, {"params": biases_and_norms}]
    return torch.optim.AdamW(groups, betas=recipe.betas, weight_decay=0.0, fused=True)


def set_rate(
    optimizer: torch.optim.Optimizer, recipe: LoopSettings, rate: float, step: int
) -> None:
    """The fused kernel always corrects, so the correction is undone through its settings."""
    first, second = (1.0, 1.0)
    if not recipe.bias_correction:
        first, second = (1 - beta ** (step + 1) for beta in recipe.betas)
    factor = first / math.sqrt(second)
    for group in optimizer.param_groups:
        group["lr"], group["eps"] = rate * factor, _EPSILON / math.sqrt(second)
    optimizer.param_groups[0]["weight_decay"] = recipe.weight_decay / factor
