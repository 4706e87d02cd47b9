"""Labels and detections -> scores, and the reasons behind them. Nothing here needs torch."""

from train_utils.metrics.results_file import read_coco_results, write_coco_results
from train_utils.metrics.score_files import write_scores
from train_utils.metrics.scores import ClassScores, Scores, detection_cap, score

__all__ = [
    "ClassScores",
    "Scores",
    "detection_cap",
    "read_coco_results",
    "score",
    "write_coco_results",
    "write_scores",
]
