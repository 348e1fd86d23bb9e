"""The few numbers a datum from which every metric follows, and the metrics."""

import torch
from torch import Tensor

from .result import ClassPrediction, Prediction

ECE_BINS = 15
COVERAGE = 0.9

Scores = dict[str, Tensor]
_STANDARD = ("log_prob", "confidence", "correct", "brier", "error", "covered")


def score_prediction(prediction: Prediction, y: Tensor) -> Scores:
    scores = {"log_prob": prediction.log_prob(y)}
    if isinstance(prediction, ClassPrediction):
        probs, truth = prediction._log_probs.exp(), scores["log_prob"].exp()
        confidence, guess = probs.max(-1)
        brier = probs.square().sum(-1) - 2 * truth + 1
        scores["brier"] = brier / 2 if prediction._class_dim is None else brier
        scores["confidence"] = confidence
        scores["correct"] = guess == y.to(guess).view_as(guess)
    else:
        y = y.to(prediction.mean).view_as(prediction.mean)
        lower, upper = prediction.interval(COVERAGE)
        scores["error"] = prediction.mean - y
        scores["covered"] = (lower <= y) & (y <= upper)
    return scores


def join_scores(parts: list[Scores]) -> Scores:
    parts = [part for part in parts if part]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]} if parts else {}


def summarise(scores: Scores) -> dict[str, float]:
    from torchmetrics.functional import classification, mean_squared_error

    metrics = {"nll": -scores["log_prob"].double().mean()}
    if "correct" in scores:
        correct = scores["correct"].long()
        # torchmetrics gives a confidence of exactly 1 a bin of its own, and reads more as logits.
        confidence = scores["confidence"].double().clamp_max(1 - 1e-12)
        metrics["accuracy"] = correct.double().mean()
        metrics["ece"] = classification.binary_calibration_error(confidence, correct, ECE_BINS)
        metrics["brier"] = scores["brier"].double().mean()
    else:
        error = scores["error"].double()
        metrics["rmse"] = mean_squared_error(error, torch.zeros_like(error), squared=False)
        metrics["coverage"] = scores["covered"].double().mean()
    metrics |= {
        name: each.double().mean() for name, each in scores.items() if name not in _STANDARD
    }
    return {name: float(value) for name, value in metrics.items()}


def stacking_weights(log_probs: Tensor, tolerance: float = 1e-6) -> Tensor:
    """argmax_w mean_i log Σ_k w_k p_ki for ``log_probs`` [K, N], by expectation-maximisation."""
    densities = (log_probs.double() - log_probs.amax(0)).exp().nan_to_num(1.0)
    weights = torch.full((len(densities),), 1 / len(densities), dtype=torch.float64)
    for _ in range(20_000):
        gradient = (densities / (weights @ densities)).mean(1)
        weights = weights * gradient
        if gradient.max() - 1 < tolerance:  # This bounds the distance from the optimum.
            break
    return weights / weights.sum()
