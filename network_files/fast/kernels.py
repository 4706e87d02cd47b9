"""NMS and the anchor matcher as Triton kernels. Importing this module needs Triton.

They compute an IoU by the same float32 operations as the plain code, so that ties fall alike.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE, SPAN = 32, 128  # NMS settles so many boxes at a time, and holds them against so many later ones
CANDIDATES = 512  # for each program of the matcher
OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}


@triton.jit
def _corners(boxes: tl.tensor, index: tl.tensor, inside: tl.tensor) -> tl.tensor:
    at = boxes + 4 * index
    return (
        tl.load(at, inside, 0.0),
        tl.load(at + 1, inside, 0.0),
        tl.load(at + 2, inside, 0.0),
        tl.load(at + 3, inside, 0.0),
    )


@triton.jit
def _iou(
    ax1: tl.tensor,
    ay1: tl.tensor,
    ax2: tl.tensor,
    ay2: tl.tensor,
    bx1: tl.tensor,
    by1: tl.tensor,
    bx2: tl.tensor,
    by2: tl.tensor,
) -> tl.tensor:
    width = tl.maximum(tl.minimum(ax2, bx2) - tl.maximum(ax1, bx1), 0.0)
    overlap = width * tl.maximum(tl.minimum(ay2, by2) - tl.maximum(ay1, by1), 0.0)
    union = (ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - overlap
    return tl.div_rn(overlap, tl.maximum(union, 1e-12))


@triton.jit
def _repeats(
    boxes: tl.tensor, groups: tl.tensor, better: tl.tensor, worse: tl.tensor, end: tl.tensor, threshold: tl.tensor
) -> tl.tensor:
    """Compute a [better, worse] table that is 1 where the first box would suppress the second."""
    row, column = better[:, None], worse[None, :]
    ax1, ay1, ax2, ay2 = _corners(boxes, row, row < end)
    bx1, by1, bx2, by2 = _corners(boxes, column, column < end)
    is_rival = (tl.load(groups + row, row < end, 0) == tl.load(groups + column, column < end, 0)) & (row < column)
    return (is_rival & (_iou(ax1, ay1, ax2, ay2, bx1, by1, bx2, by2) > threshold)).to(tl.int32)


@triton.jit(do_not_specialize=["width"])
def nms_kernel(
    boxes: tl.tensor,
    groups: tl.tensor,
    alive: tl.tensor,
    ends: tl.tensor,
    width: tl.tensor,
    threshold: tl.tensor,
    TILE: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """Go through one row tile by tile, and clear `alive` where a box is suppressed."""
    offset = tl.program_id(0) * width
    boxes, groups, alive = boxes + 4 * offset, groups + offset, alive + offset
    end = tl.load(ends + tl.program_id(0))
    first = 0
    while first < end:
        tile = first + tl.arange(0, TILE)
        candidates = tl.load(alive + tile, tile < end, 0)
        repeats = _repeats(boxes, groups, tile, tile, end, threshold)
        kept, unsettled = candidates, 1
        while unsettled > 0:  # each round settles at least one more box of the tile
            now = candidates * (1 - tl.max(repeats * kept[:, None], axis=0))
            unsettled = tl.sum(now ^ kept, axis=0)
            kept = now
        tl.debug_barrier()  # every thread has read the tile
        tl.store(alive + tile, kept, tile < end)
        first += TILE
        start = first
        while start < end:
            later = start + tl.arange(0, SPAN)
            is_lost = tl.max(_repeats(boxes, groups, tile, later, end, threshold) * kept[:, None], axis=0) > 0
            tl.store(alive + later, 0, is_lost & (later < end))
            start += SPAN
        tl.debug_barrier()  # and the next tile is read after all of this is written


@triton.jit(do_not_specialize=["target_count", "count", "image_step"])
def match_kernel(
    targets: tl.tensor,
    candidates: tl.tensor,
    best_iou: tl.tensor,
    best_target: tl.tensor,
    highest: tl.tensor,
    is_best: tl.tensor,
    target_count: tl.tensor,
    count: tl.tensor,
    image_step: tl.tensor,
    SECOND_PASS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Find each candidate's best target and each target's `highest` IoU; or, in the second pass, who has that IoU."""
    image, index = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x1, y1, x2, y2 = _corners(candidates, image * image_step + index, index < count)
    best, chosen = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.int32)
    target = 0
    while target < target_count:
        at = image * target_count + target
        tx1, ty1, tx2, ty2 = _corners(targets, at, target < target_count)
        if tx2 > tx1:  # or it is padding
            iou = _iou(tx1, ty1, tx2, ty2, x1, y1, x2, y2)
            if SECOND_PASS:
                chosen |= ((iou >= tl.load(highest + at)) & (iou > 0)).to(tl.int32)
            else:
                chosen = tl.where(iou > best, target, chosen)
                best = tl.maximum(best, iou)
                top = tl.max(iou, axis=0)
                tl.atomic_max(highest + at, top, top > 0)
        target += 1
    if SECOND_PASS:
        tl.store(is_best + image * count + index, chosen > 0, index < count)
    else:
        tl.store(best_iou + image * count + index, best, index < count)
        tl.store(best_target + image * count + index, chosen, index < count)


def survivors(boxes: Tensor, valid: Tensor, groups: Tensor, threshold: float) -> Tensor:
    """Compute `network_files.boxes.survivors` by the kernel."""
    rows, width = valid.shape
    alive = valid.int().contiguous()
    ends = (alive * torch.arange(1, width + 1, dtype=torch.int32, device=alive.device)).amax(dim=1)
    with torch.cuda.device_of(boxes):
        nms_kernel[(rows,)](
            boxes.contiguous(), groups.contiguous(), alive, ends, width, float(threshold), TILE, SPAN, **OPTIONS
        )
    return alive.bool()


def best_overlaps(targets: Tensor, candidates: Tensor, keep_best: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Compute `Matcher.best_overlaps` by the kernel."""
    (images, target_count, _), count = targets.shape, candidates.shape[-2]
    best_iou, highest = targets.new_empty(images, count), targets.new_zeros(images, target_count)
    best_target, is_best = torch.empty_like(best_iou, dtype=torch.int64), torch.zeros_like(best_iou, dtype=torch.bool)
    tensors = targets.contiguous(), candidates.contiguous(), best_iou, best_target, highest, is_best
    sizes = target_count, count, count if candidates.ndim == 3 else 0
    with torch.cuda.device_of(targets):
        for second_pass in (False, True)[: 1 + keep_best]:
            match_kernel[(triton.cdiv(count, CANDIDATES), images)](*tensors, *sizes, second_pass, CANDIDATES, **OPTIONS)
    return best_iou, best_target, is_best
