"""Run by test_kernels.py in a process of their own, since Triton's interpreter leaves Triton changed."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision import ops

from network_files.boxes import survivors
from network_files.det_utils import Matcher
from network_files.fast import kernels, matcher
from network_files.fast import nms as fast_nms
from network_files.fast.fixed_shapes import fixed_shapes

kernels.TILE, kernels.SPAN, kernels.CANDIDATES = 8, 16, 32  # so that small cases have several of each
examples = settings(max_examples=30, deadline=None, derandomize=True, database=None)


def grid_boxes(*shape):
    """On a coarse grid, many boxes are equal or empty, and many overlaps lie exactly on a threshold."""
    corner = torch.randint(6, (*shape, 2))
    return torch.cat([corner, corner + torch.randint(5, (*shape, 2))], dim=-1).float()


@examples
@given(
    st.integers(0, 999),
    st.integers(1, 70),
    st.sampled_from([0, 0.25, 0.5, 1]),
    st.sampled_from([0, 0.6, 1]),
    st.integers(1, 3),
)
def test_every_nms_is_torchvisions(seed, width, threshold, share, classes):
    torch.manual_seed(seed)
    boxes, groups = grid_boxes(2, width), torch.randint(classes, (2, width))
    valid, expected = torch.rand(2, width) < share, torch.zeros(2, width, dtype=torch.bool)
    for row in range(2):
        index = valid[row].nonzero()[:, 0]
        expected[row, index[ops.batched_nms(boxes[row, index], -index.float(), groups[row, index], threshold)]] = True
    assert torch.equal(kernels.survivors(boxes, valid, groups, threshold), expected)
    assert torch.equal(survivors(boxes, valid, threshold, groups), expected)
    with fixed_shapes() as fixed:
        assert torch.equal(fast_nms.quickest_survivors(boxes, valid, threshold, groups), expected)
    assert fixed.assumptions == [True]


def test_a_long_chain_of_boxes_is_beyond_the_matrices_and_they_say_so():
    boxes, valid = (
        torch.tensor([[[x, 0.0, x + 10, 10] for x in range(0, 200, 2)]]),
        torch.ones(1, 100, dtype=torch.bool),
    )
    assert kernels.survivors(boxes, valid, valid.long(), 0.5).tolist() == [[True, False] * 50]
    with fixed_shapes() as fixed:
        fast_nms.quickest_survivors(boxes, valid, 0.5)
    assert fixed.assumptions == [False]


@examples
@given(st.integers(0, 999), st.integers(1, 6), st.integers(1, 80), st.booleans(), st.booleans())
def test_the_matchers_kernel_is_the_plain_code(seed, count, candidates, shared, keep_best):
    torch.manual_seed(seed)
    targets = grid_boxes(3, count) * (torch.arange(count) < torch.tensor([[count], [count // 2], [0]]))[..., None]
    boxes = grid_boxes(candidates) if shared else grid_boxes(3, candidates)
    expected = Matcher(0.7, 0.3, keep_best).best_overlaps(targets, boxes)
    torch.testing.assert_close(kernels.best_overlaps(targets, boxes, keep_best), expected, rtol=0, atol=0)


def test_the_models_calls_reach_the_kernels(tried_on_the_cpu):
    boxes = grid_boxes(2, 20)
    for _ in range(4):
        fast_nms.quickest_survivors(boxes, torch.ones(2, 20, dtype=torch.bool), 0.5)
        matcher.AcceleratedMatcher(0.7, 0.3, keep_best=True)(boxes[:, :3], boxes[0])
    assert [*fast_nms.TRIAL.verdicts.values(), *matcher.TRIAL.verdicts.values()] == [True, True]
