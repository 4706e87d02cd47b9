"""What both stages share: the box coder, the matcher, the sampler, and the check of their scores.

Shapes: N images, G ground-truth boxes, A candidates (anchors or proposals), S sampled candidates.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from network_files.boxes import pairwise_iou, sides
from network_files.tensors import constant

MAX_LOG_GROWTH = math.log(1000 / 16)  # keeps exp() finite while the network is still guessing
MAX_PAIRS = 2**22  # overlaps held at once: all of them would take gigabytes on a crowded image


@dataclass(frozen=True)
class BoxCoder:
    """The box parameterisation of Ren et al. (2015), equation 2.

    A box with centre (x, y) and size (w, h) is given by four deltas from a reference box a, an anchor or a proposal:

        t_x = (x - x_a) / w_a        t_w = log(w / w_a)
        t_y = (y - y_a) / h_a        t_h = log(h / h_a)

    They are relative to the reference's size, so one regressor serves all sizes. `weights` multiply them, towards
    unit variance.
    """

    weights: tuple[float, float, float, float] = (1.0, 1.0, 1.0, 1.0)

    def encode(self, boxes: Tensor, references: Tensor) -> Tensor:
        """Compute the [..., 4] deltas that move the references onto the ground-truth boxes."""
        size, reference_size = sides(boxes), sides(references)
        shift = (boxes[..., :2] + size / 2 - (references[..., :2] + reference_size / 2)) / reference_size
        deltas = torch.cat([shift, (size / reference_size).log()], dim=-1)
        return deltas * constant(tuple(self.weights), deltas)

    def decode(self, deltas: Tensor, references: Tensor) -> Tensor:
        """Move the references by [..., 4] predicted deltas: x = x_a + t_x w_a, and w = w_a exp(t_w)."""
        deltas = deltas.float() / constant(tuple(self.weights), deltas)
        reference_size = sides(references)
        centre = references[..., :2] + reference_size / 2 + deltas[..., :2] * reference_size
        size = deltas[..., 2:].clamp(max=MAX_LOG_GROWTH).exp() * reference_size
        return torch.cat([centre - size / 2, centre + size / 2], dim=-1)


@dataclass
class Matches:
    target: Tensor  # [N, A]: the ground-truth box that each candidate overlaps most
    positive: Tensor  # [N, A]
    negative: Tensor  # [N, A]; a candidate that is neither is ignored


@dataclass(frozen=True)
class Matcher:
    """Decides which ground-truth box, if any, each anchor or proposal should learn to predict.

    A candidate is positive from an IoU of `high`, and negative below `low`. With `keep_best`, the candidates that
    overlap a box most are positive too, so that every box has one.
    """

    high: float
    low: float
    keep_best: bool = False

    def __call__(self, targets: Tensor, candidates: Tensor) -> Matches:
        """Match [N, A, 4] candidates, or [A, 4] for all images, to [N, G, 4] boxes that are padded with empty ones."""
        best_iou, best_target, best_for_a_box = self.best_overlaps(targets, candidates)
        positive = ((best_iou >= self.high) & (best_iou > 0)) | best_for_a_box
        return Matches(best_target, positive, negative=(best_iou < self.low) & ~positive)

    def best_overlaps(self, targets: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Find each candidate's highest IoU, the box that it has it with, and whether it is some box's best."""
        best_iou = targets.new_zeros(len(targets), candidates.shape[-2])
        best_target = torch.zeros_like(best_iou, dtype=torch.int64)
        best_for_a_box = torch.zeros_like(best_iou, dtype=torch.bool)
        step = max(1, MAX_PAIRS // best_iou.numel())
        for start in range(0, targets.shape[1], step):
            iou = pairwise_iou(targets[:, start : start + step], candidates)  # [N, step, A]
            chunk_iou, chunk_target = iou.max(dim=1)
            best_target = torch.where(chunk_iou > best_iou, chunk_target + start, best_target)  # ties: the first box
            best_iou = torch.maximum(best_iou, chunk_iou)
            if self.keep_best:
                # Padding overlaps nothing, which would make every candidate its best: hence the floor.
                best_for_a_box |= (iou >= iou.amax(dim=2, keepdim=True).clamp(min=1e-30)).any(dim=1)
        return best_iou, best_target, best_for_a_box


@dataclass
class Sample:
    index: Tensor  # [N, S]: the chosen candidates
    valid: Tensor  # [N, S]: False where an image had too few to fill its row
    positive: Tensor  # [N, S]


@dataclass(frozen=True)
class BalancedSampler:
    """Draws the candidates that the losses use, since nearly all candidates are background.

    Each image gives up to `size` of them: positives up to `positive_fraction` of that, and negatives for the rest.
    """

    size: int
    positive_fraction: float

    def __call__(self, positive: Tensor, negative: Tensor) -> Sample:
        """Sample from two [N, A] masks. The k largest of random keys are a random choice of k."""
        candidates = positive.shape[1]
        keys = torch.rand(positive.shape, device=positive.device)
        most_positives = min(int(self.size * self.positive_fraction), candidates)
        drawn = keys.where(positive, -1).topk(most_positives, sorted=False).indices
        chosen = torch.zeros_like(positive).scatter_(1, drawn, True) & positive
        # The chosen positives come first with 2, then the negatives by their keys, and last all others with -1.
        priorities = keys.where(negative, -1).masked_fill_(chosen, 2)
        priority, index = priorities.topk(min(self.size, candidates))
        return Sample(index, valid=priority >= 0, positive=priority == 2)


class NotFinite(FloatingPointError):
    """Inference has met NaN or infinity, as when float16 overflows."""


def check_scores(scores: Tensor) -> None:
    """Refuse NaN scores. They are below every threshold, and so would pass for an image without objects."""
    if scores.isnan().any():
        raise NotFinite("The detector's features or scores are not finite.")
