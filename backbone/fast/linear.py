"""A linear layer or 1x1 convolution as one matrix product, written straight into recycled memory."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from backbone.fast.memory import empty_map, rows


def _multiply(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    output = empty_map(x.shape[0], matrix.shape[1], *x.shape[2:])
    if bias is None:
        torch.mm(rows(x), matrix, out=rows(output))
    else:
        torch.addmm(bias, rows(x), matrix, out=rows(output))
    return output


class Linear(torch.autograd.Function):
    """Equals `F.linear(x, weight, bias)` for a matrix, and `F.conv2d(x, weight, bias)` for a map and a 1x1 kernel."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _multiply(x, weight.flatten(1).T, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        table = rows(gradient)
        return (
            _multiply(gradient, weight.flatten(1)) if for_x else None,
            torch.mm(table.T, rows(x), out=empty_map(*weight.shape[:2])).view_as(weight) if for_weight else None,
            table.sum(0) if for_bias else None,
        )
