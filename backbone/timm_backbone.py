"""Any of timm's feature extractors under the feature pyramid. Importing this module needs timm."""

import math
from typing import Any

import timm
from timm.layers import freeze_batch_norm_2d
from torch import Tensor, nn
from torch.nn import functional as F

from backbone.pretrained import hub_file

STRIDES = (4, 8, 16, 32)
# Transformers are built for one input size unless told otherwise, each family in its own words.
ANY_SIZE: tuple[dict[str, Any], ...] = ({"dynamic_img_size": True, "dynamic_img_pad": True}, {"strict_img_size": False})


class TimmBody(nn.Module):
    """Returns maps of stride 4, 8, 16 and 32. Where the network has none of a stride, its nearest is resampled."""

    def __init__(self, name: str, frozen_norm: bool, pretrained: bool = False) -> None:
        super().__init__()
        self.timm_name, network = name, _feature_extractor(name, pretrained)
        self.network = freeze_batch_norm_2d(network) if frozen_norm else network
        self.channels_last = getattr(network, "output_fmt", None) == "NHWC"
        strides, channels = network.feature_info.reduction(), network.feature_info.channels()
        deepest_first = range(len(strides) - 1, -1, -1)
        self.chosen = [min(deepest_first, key=lambda i: abs(math.log(strides[i] / stride))) for stride in STRIDES]
        self.resampled = [strides[index] != stride for index, stride in zip(self.chosen, STRIDES, strict=True)]
        modules = network.feature_info.module_name()  # timm may have flattened blocks.2 to blocks_2
        self.stage_ends = [f"network.{spelling}" for end in modules for spelling in (end, end.replace(".", "_"))]
        self.channels = [channels[index] for index in self.chosen]

    def forward(self, x: Tensor) -> list[Tensor]:
        outputs = self.network(x)
        maps = []
        for index, stride, resampled in zip(self.chosen, STRIDES, self.resampled, strict=True):
            level = outputs[index].permute(0, 3, 1, 2) if self.channels_last else outputs[index]
            size = (x.shape[2] // stride, x.shape[3] // stride)
            maps.append(F.interpolate(level, size, mode="bilinear") if resampled else level)
        return maps


def _feature_extractor(name: str, pretrained: bool) -> Any:
    if not timm.is_model(name):
        raise ValueError(f"timm has no model called {name}; timm.list_models() lists them")
    config = timm.get_pretrained_cfg(name)
    source = {}
    if pretrained and config and config.hf_hub_id and not config.hf_hub_filename:
        source = {"file": hub_file(config.hf_hub_id)}  # with our messages for what can go wrong
    for options in ANY_SIZE if config and config.fixed_input_size else ({},):
        try:
            return timm.create_model(name, pretrained, pretrained_cfg_overlay=source, features_only=True, **options)
        except TypeError:  # another family's words
            continue
    raise ValueError(f"timm's {name} takes images of one size only, and a detector needs any size")
