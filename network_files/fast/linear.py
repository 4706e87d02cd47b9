"""A linear layer or 1x1 convolution as one matrix product."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from network_files.fast.memory import rows
from network_files.fast.products import product, sum_of_outer_products


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    table = product(rows(x), weight, bias)
    return table.view(x.shape[0], *x.shape[2:], -1).movedim(-1, 1).detach()  # a view could not be changed in place


class LinearProduct(torch.autograd.Function):
    """Computes `F.linear(x, weight, bias)` for a matrix, and `F.conv2d(x, weight, bias)` for a map and a 1x1 kernel."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _multiply(x, weight.flatten(1), bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        table = rows(gradient)
        return (
            _multiply(gradient, weight.flatten(1).T) if for_x else None,
            sum_of_outer_products(table, rows(x)).view_as(weight) if for_weight else None,
            table.sum(0) if for_bias else None,
        )
