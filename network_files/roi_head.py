"""The second stage: what is in each proposal, and where exactly?

Shapes: N images, P proposals per image, R RoIs in the whole batch, K classes with the background.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from backbone.fast.fixed_shapes import entries, holds, shapes_are_fixed
from network_files.boxes import BoxCoder, PaddedBoxes, Targets, clip, sides, take
from network_files.image_list import ImageList
from network_files.inputs import check_scores
from network_files.losses import class_loss, delta_loss
from network_files.matching import Matcher
from network_files.nms import best_first, survivors, voted
from network_files.roi_pooling import pool_rois
from network_files.sampling import BalancedSampler

MIN_DETECTION_SIDE = 1e-2
FEW_CANDIDATES = 2048


class RoIHeads(nn.Module):
    """Fast R-CNN (Girshick, 2015): classifies each proposal, and regresses its box.

    `FasterRCNN` describes the arguments, with the prefix `box_`. The last three are from Gidaris and Komodakis (2015);
    refinement and voting act in inference only.

    Args:
        context: a RoI's features are pooled from a box with this many times its sides, so that the heads see what
            lies just outside it.
        refinements: how many times the heads move the proposals before they classify them.
        voting_thresh: the IoU for box voting, in which a detection becomes the mean of those that it has suppressed.
    """

    def __init__(
        self,
        box_roi_pool: nn.Module,
        box_head: nn.Module,
        box_predictor: nn.Module,
        fg_iou_thresh: float,
        bg_iou_thresh: float,
        batch_size_per_image: int,
        positive_fraction: float,
        bbox_reg_weights: tuple[float, float, float, float] | None,
        score_thresh: float,
        nms_thresh: float,
        detections_per_img: int,
        *,
        box_loss_weight: float = 1,
        context: float = 1,
        refinements: int = 0,
        voting_thresh: float | None = None,
    ) -> None:
        super().__init__()
        self.box_roi_pool = box_roi_pool
        self.box_head = box_head
        self.box_predictor = box_predictor
        self.box_coder = BoxCoder(bbox_reg_weights or (10.0, 10.0, 5.0, 5.0))
        self.matcher = Matcher(fg_iou_thresh, bg_iou_thresh)
        self.sampler = BalancedSampler(batch_size_per_image, positive_fraction)
        self.score_thresh = score_thresh
        self.nms_thresh = nms_thresh
        self.detections_per_img = detections_per_img
        self.box_loss_weight = box_loss_weight
        self.context = context
        self.refinements = refinements
        self.voting_thresh = voting_thresh

    def forward(
        self, features: Mapping[str, Tensor], proposals: PaddedBoxes, images: ImageList, targets: Targets | None = None
    ) -> tuple[list[dict[str, Tensor]], dict[str, Tensor]]:
        """Detections in evaluation, and the two losses if there are targets."""
        detections = [] if self.training else self.detect(features, proposals, images)
        return detections, self.losses(features, proposals, images, targets) if targets is not None else {}

    def predict(
        self, features: Mapping[str, Tensor], rois: Tensor, image: Tensor, images: ImageList
    ) -> tuple[Tensor, Tensor]:
        """[R, K] logits and [R, K, 4] deltas for [R, 4] RoIs, each in its `image`."""
        crops = pool_rois(self.box_roi_pool, features, self.with_context(rois), image, images)  # [R, C, 7, 7]
        logits, deltas = self.box_predictor(self.box_head(crops))
        return logits, deltas.unflatten(1, (-1, 4))

    def with_context(self, rois: Tensor) -> Tensor:
        if self.context == 1:
            return rois
        margin = sides(rois) * ((self.context - 1) / 2)
        return rois + torch.cat([-margin, margin], dim=1)

    def losses(
        self, features: Mapping[str, Tensor], proposals: PaddedBoxes, images: ImageList, targets: Targets
    ) -> dict[str, Tensor]:
        # The ground-truth boxes join the proposals, so there are positives to learn from before the RPN finds any.
        candidates = torch.cat([proposals.boxes, targets.boxes], dim=1)
        valid = torch.cat([proposals.valid, targets.valid], dim=1)
        matches = self.matcher(targets.boxes, candidates)
        sample = self.sampler(matches.positive & valid, matches.negative & valid)

        image, slot = sample.valid.nonzero(as_tuple=True)  # from here on, [R]
        candidate, positive = sample.index[image, slot], sample.positive[image, slot]
        rois, target = candidates[image, candidate], matches.target[image, candidate]
        labels = targets.labels[image, target].where(positive, 0)
        regression_targets = self.box_coder.encode(targets.boxes[image, target], rois)

        logits, deltas = self.predict(features, rois, image, images)
        own_deltas = take(deltas, labels[:, None])[:, 0]  # each class has its own; only the right one's learn
        return {
            "loss_classifier": class_loss(logits, labels),
            "loss_box_reg": self.box_loss_weight * delta_loss(own_deltas, regression_targets, positive, len(labels)),
        }

    def detect(
        self, features: Mapping[str, Tensor], proposals: PaddedBoxes, images: ImageList
    ) -> list[dict[str, Tensor]]:
        image, slot = entries(proposals.valid)
        rois = proposals.boxes[image, slot]
        for _ in range(self.refinements):
            rois = self.refined(rois, *self.predict(features, rois, image, images), images.limits[image])
            proposals = PaddedBoxes(proposals.boxes.index_put((image, slot), rois), proposals.valid)
        logits, deltas = self.predict(features, rois, image, images)

        def by_image(values: Tensor) -> Tensor:
            """[R, K, ...] -> [N, P * (K - 1), ...]: each pair of a proposal and a class is a detection of its own."""
            table = values.new_zeros(*proposals.valid.shape, values.shape[1] - 1, *values.shape[2:])
            return table.index_put_((image, slot), values[:, 1:]).flatten(1, 2)

        classes, scores, deltas = logits.shape[1] - 1, by_image(logits.float().softmax(dim=1)), by_image(deltas)
        check_scores(scores)
        likely = (scores > self.score_thresh) & proposals.valid[..., None].expand(-1, -1, classes).flatten(1)
        # Only better boxes decide whether one survives NMS, so the best few are usually enough to look at.
        for most in (max(FEW_CANDIDATES, 4 * self.detections_per_img), scores.shape[1]):
            pair, valid = best_first(scores, likely, most)
            boxes = self.box_coder.decode(take(deltas, pair), take(proposals.boxes, pair // classes))
            detections = self.suppress(
                clip(boxes, images.limits[:, None]), take(scores, pair), pair % classes + 1, valid
            )
            if holds((likely.sum(dim=1) <= most) | (detections["labels"][:, -1] > 0)):
                break
        counts = [None] * len(scores) if shapes_are_fixed() else detections["labels"].count_nonzero(dim=1).tolist()
        return [{key: rows[image, :count] for key, rows in detections.items()} for image, count in enumerate(counts)]

    def refined(self, rois: Tensor, logits: Tensor, deltas: Tensor, limits: Tensor) -> Tensor:
        """[R, 4]: each RoI moved by the deltas of its likeliest class."""
        own_deltas = deltas.gather(1, (logits[:, 1:].argmax(dim=1) + 1)[:, None, None].expand(-1, 1, 4))[:, 0]
        own_deltas = own_deltas.masked_fill(own_deltas.isnan(), 0)  # a NaN box would pool from no level
        return clip(self.box_coder.decode(own_deltas.detach(), rois), limits)

    def suppress(self, boxes: Tensor, scores: Tensor, labels: Tensor, valid: Tensor) -> dict[str, Tensor]:
        """Each image's best detections, without those that repeat a better one of their class; then rows of zeros."""
        valid = valid & (sides(boxes) >= MIN_DETECTION_SIDE).all(dim=-1)
        index, kept = best_first(scores, survivors(boxes, valid, self.nms_thresh, labels), self.detections_per_img)
        best = take(boxes, index)
        if self.voting_thresh:
            best = voted(best, take(labels, index), boxes, labels, scores.where(valid, 0), self.voting_thresh)
        return {
            "boxes": best.where(kept[..., None], 0),
            "labels": take(labels, index) * kept,
            "scores": take(scores, index).where(kept, 0),
        }
