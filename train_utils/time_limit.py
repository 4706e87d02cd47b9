"""Fitting a whole run, its evaluations included, into a given time."""

from dataclasses import dataclass

EVALUATION_SHARE = 0.05  # of the time so far, for the evaluations before the last
ONE_EVALUATION_SHARE = 0.02  # of the limit; a larger validation split is scored on a fixed sample
FEW_IMAGES = 100  # a sample this small may take up to ten times that share
SECONDS_TO_SAVE = 5  # a first guess for the checkpoints and the report


@dataclass(frozen=True)
class TimeLimit:
    seconds: float

    def images_to_score(self, available: int, seconds_an_image: float) -> int:
        affordable = ONE_EVALUATION_SHARE * self.seconds / seconds_an_image
        return max(1, min(available, int(max(affordable, min(FEW_IMAGES, 10 * affordable)))))

    def left_for_training(self, spent: float, ending: float) -> float:
        """`ending` is what the last evaluation is expected to take. The rest is a margin for a machine's moods."""
        return 0.995 * self.seconds - spent - 1.3 * ending - 2

    def share_of_the_rest(self, spent: float, ending: float, step: float) -> float:
        """How much of the remaining schedule a step of `step` seconds must cover for the schedule to end on time."""
        left = self.left_for_training(spent, ending)
        return step / left if left > 2 * step else 1

    def may_evaluate(self, spent: float, ending: float, spent_evaluating: float) -> bool:
        affordable = spent_evaluating + ending <= EVALUATION_SHARE * spent
        return affordable and self.left_for_training(spent, ending) > 0.1 * self.seconds
