"""How the learning rate, the frozen layers and the input size change over a run.

All of them are functions of the position in the run, counted in epochs. Under a time limit the position follows the
clock, so the same schedule fits any budget.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

WARM_UP_FROM = 0.001
WARM_UP_SHARE = 0.1  # of the run, at most
COSINE_FLOOR = 0.01
SMALL_PASSES = 6


@dataclass(frozen=True)
class Schedule:
    epochs: int
    decay: Literal["steps", "cosine"] = "steps"
    lr_steps: tuple[float, ...] = ()  # the positions at which the rate is multiplied by lr_gamma
    lr_gamma: float = 0.1
    warm_up_steps: int = 1000
    frozen_until: float = 0  # before this position, no layer of the backbone learns
    first_size: float = 1  # the input's size starts at this share of the model's, and grows to all of it

    def scaled_to(self, epochs: int) -> "Schedule":
        """The same shape at another length."""
        steps = tuple(step * epochs / self.epochs for step in self.lr_steps)
        return replace(self, epochs=epochs, lr_steps=steps, frozen_until=self.frozen_until * epochs / self.epochs)

    def lr_factor(self, position: float, step: int) -> float:
        """`step` counts the updates so far."""
        warmth = min(1, max(step / self.warm_up_steps, position / self.epochs / WARM_UP_SHARE))
        if self.decay == "cosine":
            decay = COSINE_FLOOR + (1 - COSINE_FLOOR) * (1 + math.cos(math.pi * min(1, position / self.epochs))) / 2
        else:
            decay = self.lr_gamma ** sum(position >= milestone for milestone in self.lr_steps)
        return (WARM_UP_FROM + (1 - WARM_UP_FROM) * warmth) * decay

    def size_factor(self, position: float, passes: float) -> float:
        """Small images are cheap, and enough for the rough work of the start; but they teach the wrong scale.

        So the size is full for the last fifth of the run, and once it has made a few `passes` over the data.
        """
        grown = max(position / self.epochs / 0.8, passes / SMALL_PASSES)
        return self.first_size + (1 - self.first_size) * min(1, grown) ** 2
