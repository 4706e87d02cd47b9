"""Seeding the global random generators, and leaving them as the caller had them."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_cpu_generators(seed: int) -> None:
    """Seed Python's, NumPy's and torch's generator, from which data sets and transforms draw."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@contextmanager
def keeping_random_state() -> Iterator[None]:
    """Put those generators back afterwards, so that the caller's next shuffle does not depend on what ran inside."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
