"""From the draws' distributions to a prediction, and from that to scores."""

from .chunks import per_row, stacked_normals
from .result import ClassPrediction, Prediction, average, class_log_probs, concatenate
from .scores import ECE_BINS, Scores, join_scores, score_prediction, stacking_weights, summarise
from .targets import check_labels, match_targets, unwrap
