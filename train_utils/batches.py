"""Which images make up each step. That follows from the seed and the step's number, so a run can resume anywhere."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np


def seed_for(*parts: int) -> int:
    """A seed of its own for every combination of numbers."""
    return int(np.random.SeedSequence([len(parts), *parts]).generate_state(1)[0])


@dataclass(frozen=True)
class Part:
    """One forward pass of one process."""

    epoch: int
    indices: list[int]
    share: float  # of the step's whole batch; 0 for a stand-in that only keeps the processes in step


@dataclass(frozen=True)
class BatchPlan:
    """Every image once an epoch. Images of like shape go together, which saves padding.

    `group_factor` k sorts aspect ratios between 1/2 and 2 into 2k + 2 groups; -1 turns grouping off.
    """

    sizes: np.ndarray  # [images, 2] width and height
    total_batch: int
    group_factor: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.sizes) / self.total_batch)

    def epoch(self, epoch: int) -> list[np.ndarray]:
        random = np.random.default_rng(seed_for(self.seed, epoch))
        order = random.permutation(len(self.sizes))
        if self.group_factor >= 0:
            edges = 2 ** np.linspace(-1, 1, 2 * self.group_factor + 1) if self.group_factor else np.ones(1)
            groups = np.digitize(self.sizes[order, 0] / self.sizes[order, 1], edges)
            order = order[groups.argsort(kind="stable")]
        starts = random.permutation(self.steps_per_epoch) * self.total_batch
        return [order[start : start + self.total_batch] for start in starts]

    def parts(self, first_step: int, most_at_once: int, rank: int, processes: int) -> Iterator[list[Part]]:
        """Without end, one process's passes for each step. The processes share a batch however many they are."""
        first_epoch, skipped = divmod(first_step, self.steps_per_epoch)
        for epoch in count(first_epoch):
            for batch in self.epoch(epoch)[skipped if epoch == first_epoch else 0 :]:
                passes = math.ceil(len(batch) / (most_at_once * processes))
                mine = np.array_split(batch, passes * processes)[rank::processes]
                yield [Part(epoch, part.tolist() or [int(batch[0])], len(part) / len(batch)) for part in mine]
