"""An ordinary convolution, but for its weight gradient: on channels-last maps a matrix product is far quicker."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from network_files.fast.memory import empty_map, rows
from network_files.fast.products import sum_of_outer_products


class DirectConv(torch.autograd.Function):
    """Computes `F.conv2d(x, weight, bias, conv.stride, conv.padding)`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, conv: nn.Conv2d) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stride, ctx.padding = conv.stride, conv.padding
        return F.conv2d(x, weight, bias, conv.stride, conv.padding)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, _, for_bias, _ = ctx.needs_input_grad
        (pad_y, pad_x), table = ctx.padding, rows(gradient)
        padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, pad_x, pad_x, pad_y, pad_y))
        windows = padded.unfold(1, weight.shape[2], ctx.stride[0]).unfold(2, weight.shape[3], ctx.stride[1])
        windows = windows.permute(0, 1, 2, 4, 5, 3)  # [N, H, W, kernel rows, kernel columns, C]
        columns = empty_map(len(table), weight[0].numel())
        columns.view(windows.shape).copy_(windows)
        for_weight = sum_of_outer_products(table, columns).view(-1, *windows.shape[3:]).permute(0, 3, 1, 2)
        options = (ctx.stride, ctx.padding, (1, 1), False, (0, 0), 1, (True, False, False))
        return (
            torch.ops.aten.convolution_backward(gradient, x, weight, None, *options)[0] if for_x else None,
            torch.empty_like(weight).copy_(for_weight),
            table.sum(0) if for_bias else None,
            None,
        )
