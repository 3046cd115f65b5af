"""Attention and dropout on packed rows."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .packing import Grid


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


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    queries: Grid,
    keys: Grid,
    visible: Tensor,
    heads: int,
    rate: float,
) -> Tensor:
    """`visible` is [texts, queries or 1, keys]. `rate` is that of dropout."""

    def by_head(rows: Tensor, grid: Grid) -> Tensor:  # to [texts, heads, length, head size]
        return grid.spread(rows.view(len(rows), heads, -1)).transpose(1, 2)

    query, key, value = by_head(query, queries), by_head(key, keys), by_head(value, keys)
    if rate and query.device.type == "cpu":  # torch has no fused kernel for this case
        bias = torch.where(visible[:, None], 0.0, -torch.inf).to(query.dtype)
        scores = (query * query.shape[-1] ** -0.5) @ key.transpose(2, 3)
        mixed = dropout(scores.add_(bias).softmax(-1), rate) @ value
    else:
        mixed = functional.scaled_dot_product_attention(query, key, value, visible[:, None], rate)
    return queries.gather(mixed.transpose(1, 2)).flatten(1)
