"""Dropout that is quick on a CPU."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def dropout(rows: Tensor, rate: float) -> Tensor:
    """On a CPU, drawing torch's mask takes as long as a small model's products.

    So each random 64-bit word serves four values here, which rounds the rate to 1/65,536.
    """
    if rows.device.type != "cpu" or not 0 < rate < 1:
        return functional.dropout(rows, rate)
    words = torch.empty((rows.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    draws = words.view(torch.int16)[: rows.numel()].view(rows.shape)
    return _KeepAndScale.apply(rows, draws >= round(rate * 2**16) - 2**15, 1 / (1 - rate))  # type: ignore[no-any-return,no-untyped-call]


class _KeepAndScale(torch.autograd.Function):
    """Only the mask is held for the backward pass, at a byte for each value."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, kept: Tensor, scale: float) -> Tensor:
        ctx.kept, ctx.scale = kept.view(torch.uint8), scale  # a bool is slower to convert
        return ctx.kept.to(rows.dtype).mul_(scale).mul_(rows)  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.kept.to(gradient.dtype).mul_(ctx.scale).mul_(gradient), None, None
