"""The building block of every convolutional part: convolution, then normalisation, then activation."""

from collections.abc import Callable

from torch import Tensor, nn

NormLayer = Callable[[int], nn.Module]


def conv_block(
    in_channels: int,
    out_channels: int,
    kernel_size: int,
    *,
    stride: int = 1,
    groups: int = 1,
    norm_layer: NormLayer | None = None,
    activation: Callable[..., nn.Module] | None = None,
) -> nn.Sequential:
    """Build a block that keeps the map's size, stride aside. The convolution has a bias only if no norm follows."""
    padding = kernel_size // 2
    block = nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, groups=groups, bias=norm_layer is None)
    )
    if norm_layer:
        block.append(norm_layer(out_channels))
    if activation:
        block.append(activation(inplace=True))
    return block


def initialise_convs(module: nn.Module, fill: Callable[[Tensor], object]) -> None:
    """Fill the weight of every convolution in `module`, and zero its bias."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d):
            fill(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


def he_normal(weight: Tensor) -> Tensor:
    """Fill `weight` so that gradients keep one scale through ReLU layers (He et al., 2015)."""
    return nn.init.kaiming_normal_(weight, mode="fan_out", nonlinearity="relu")
