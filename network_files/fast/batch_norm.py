"""Training-mode batch norm for channels-last maps on the CPU.

torch's kernel for that layout adds the pixels up one by one in float32. Its statistics are off by enough to move a
deep network's gradients by several percent; `Tensor.mean` sums pairwise, and is as exact as the channel-first kernel.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from network_files.fast.memory import empty_map, rows


class LiveBatchNorm(torch.autograd.Function):
    """Computes `norm(x)` for an `nn.BatchNorm2d` in training mode, the update of its running statistics included."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: Any) -> Tensor:
        output = empty_map(*x.shape)
        table, output_table = rows(x), rows(output)
        mean = table.mean(0)
        variance = torch.sub(table, mean, out=output_table).square_().mean(0)
        inverse_std = (variance + norm.eps).rsqrt()
        scale = weight * inverse_std
        torch.addcmul(bias - mean * scale, table, scale, out=output_table)

        norm.num_batches_tracked += 1
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * len(table) / (len(table) - 1), norm.momentum)
        ctx.save_for_backward(x, weight, mean, inverse_std)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inverse_std = ctx.saved_tensors
        table, gradient_table = rows(x), rows(gradient)
        result = empty_map(*x.shape)
        for_bias = gradient_table.sum(0)
        for_weight = torch.sub(table, mean, out=rows(result)).mul_(gradient_table).sum(0) * inverse_std
        # Each pixel also moved the mean and the variance: that part is a straight line in x, for each channel.
        scale = weight * inverse_std
        slope = -scale * inverse_std * for_weight / len(table)
        offset = -scale * for_bias / len(table) - slope * mean
        torch.addcmul(offset, table, slope, out=rows(result)).addcmul_(gradient_table, scale)
        return result, for_weight, for_bias, None
