"""The models that `--model` names, as plain settings. A checkpoint stores these, so it outlives changes to a preset."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from data_utils.errors import UserError

Norm = Literal["frozen", "live"]
RoIPool = Literal["align", "align-max", "pool"]
TIMM = "timm:"


@dataclass(frozen=True)
class ModelSettings:
    """The defaults are torchvision's."""

    name: str
    min_size: tuple[int, ...] = (800,)  # training draws one; evaluation takes the last
    max_size: int = 1333
    norm: Norm = "frozen"  # the backbone's batch norm
    norm_eps: float = 1e-5
    fpn_channels: int = 256
    anchor_sizes: tuple[tuple[int, ...], ...] = ((32,), (64,), (128,), (256,), (512,))
    pre_nms_proposals: tuple[int, int] = (2000, 1000)  # a level: in training, in evaluation
    proposals: tuple[int, int] = (2000, 1000)  # an image: in training, in evaluation
    rois: int = 512  # an image, sampled for the loss
    roi_pool: RoIPool = "align"
    head_width: int = 1024
    min_score: float = 0.05
    max_detections: int = 100

    def changed(self, **changes: Any) -> "ModelSettings":
        """With those of `changes` that are not None."""
        changes = {key: value for key, value in changes.items() if value is not None}
        if sizes := changes.get("min_size"):
            changes["min_size"] = sizes = (sizes,) if isinstance(sizes, int) else tuple(sizes)
            # The longer side keeps its room, or its limit would quietly undo a larger min_size.
            changes.setdefault("max_size", max(self.max_size, round(self.max_size * max(sizes) / max(self.min_size))))
        return replace(self, **changes)


PRESETS = {
    settings.name: settings
    for settings in (
        ModelSettings(
            "mobilenet_v2_fpn",
            min_size=(320, 352, 384),
            max_size=640,
            fpn_channels=64,
            anchor_sizes=((20, 32), (48, 72), (104, 150), (210, 300)),
            pre_nms_proposals=(1000, 500),
            proposals=(500, 300),
            rois=128,
            head_width=512,
        ),
        ModelSettings("mobilenet_v2", norm="live", anchor_sizes=((32, 64, 128, 256, 512),)),
        ModelSettings("resnet50_fpn"),
        ModelSettings("resnet50_fpn_v2", norm="live"),
        ModelSettings("resnet50_fpn_detectron", proposals=(1000, 1000)),
    )
}


def preset(name: str, **changes: Any) -> ModelSettings:
    """The named model's settings, with those of `changes` that are not None."""
    if name not in PRESETS and not name.startswith(TIMM):
        raise UserError(f"There is no model called {name}. Choose one of {', '.join(PRESETS)}, or timm:NAME.")
    return (PRESETS.get(name) or ModelSettings(name)).changed(**changes)
