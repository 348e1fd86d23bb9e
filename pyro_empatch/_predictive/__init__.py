"""Targets, the mixture of the draws' predictive distributions, and its scores."""

from .chunks import per_row
from .conformal import Conformal, conformal_quantile
from .result import ClassPrediction, Prediction, average, class_log_probs, concatenate, padded
from .scores import (
    ECE_BINS,
    Scores,
    join_scores,
    observed_only,
    paired_log_probs,
    score_prediction,
    stacking_weights,
    summarise,
)
from .targets import (
    IGNORED,
    Targets,
    Weighted,
    check_labels,
    check_probabilities,
    filler_for,
    is_soft,
    leading,
    read_targets,
    split_weights,
    unwrap,
)
from .tempering import cdf_of, tempered
