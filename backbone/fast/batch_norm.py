"""Training-mode batch norm for channels-last maps on the CPU.

torch's kernel for that layout adds the pixels up one by one in float32. Its statistics are off by enough to move a
deep network's gradients by several percent; `Tensor.mean` sums pairwise, and is as exact as the channel-first kernel.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from backbone.fast.memory import empty_map, rows


class LiveBatchNorm(torch.autograd.Function):
    """Equals `norm(x)` for an `nn.BatchNorm2d` in training mode, the update of its running statistics included."""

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
        ctx.eps = norm.eps
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inverse_std = ctx.saved_tensors
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        gradients = torch.ops.aten.native_batch_norm_backward(
            gradient, x, weight, None, None, mean, inverse_std, True, ctx.eps, ctx.needs_input_grad[:3]
        )
        return *gradients, None
