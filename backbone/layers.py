"""What backbones are made of: convolutional blocks, and stages that give feature maps or are frozen."""

from collections.abc import Callable, Mapping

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


class LayerOutputs(nn.ModuleDict):
    """Runs a network's children in order, up to the last of `return_layers`, and returns those ones' outputs."""

    def __init__(self, network: nn.Module, return_layers: Mapping[str, str]) -> None:
        layers = dict(network.named_children())
        if unknown := [name for name in return_layers if name not in layers]:
            raise ValueError(f"return_layers names {unknown[0]!r}, but the backbone's layers are {list(layers)}")
        last = max(map(list(layers).index, return_layers))
        super().__init__(dict(list(layers.items())[: last + 1]))
        self.return_layers = dict(return_layers)
        self.stage_ends = getattr(network, "stage_ends", tuple(return_layers))

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        maps = {}
        for name, layer in self.items():
            x = layer(x)
            if name in self.return_layers:
                maps[self.return_layers[name]] = x
        return maps


def body_of(detector: nn.Module) -> nn.Module:
    """Return the part of a detector that ImageNet weights cover: its backbone without the pyramid."""
    backbone = getattr(detector, "backbone", nn.Identity())
    return getattr(backbone, "body", backbone)


def train_last_stages(body: nn.Module, count: int) -> None:
    """Let only the last `count` stages learn. `body.stage_ends` names their last layers; else each child is one."""
    names = [name for name, _ in body.named_parameters()]
    ends = getattr(body, "stage_ends", None) or [name for name, _ in body.named_children()]
    # A stage may end in a layer without parameters, so go by the order of the modules.
    order = {name: place for place, (name, _) in enumerate(body.named_modules())}
    limits = sorted({max(p for n, p in order.items() if f"{n}.".startswith(f"{end}.")) for end in ends if end in order})
    if not 0 <= count <= max(5, len(limits)):
        raise ValueError(f"trainable_layers must be between 0 and {max(5, len(limits))}, not {count}")
    last_frozen = len(order) if count == 0 else limits[-count - 1] if count < len(limits) else -1
    for name, parameter in zip(names, body.parameters(), strict=True):
        parameter.requires_grad_(order[name.rpartition(".")[0]] > last_frozen)
