"""The few numbers a datum from which every metric follows, and the metrics."""

import torch
from torch import Tensor

from .prediction import ClassPrediction, Prediction
from .targets import Targets, leading
from .tensors import Data

ECE_BINS = 15
COVERAGE = 0.9

Scores = dict[str, Tensor]
"""Flat, on the CPU. Under ``WEIGHT + name`` are the weights of ``name``, if rows have any."""
WEIGHT = "weight of "


def score_prediction(prediction: Prediction, y: Data) -> Scores:
    scores, targets = {"log_prob": prediction.log_prob(y)}, prediction.read(y)
    if isinstance(prediction, ClassPrediction):
        probs, wanted = prediction.log_probs.exp(), targets.values
        confidence, guess = probs.max(-1)
        if targets.soft:
            wanted = torch.stack([1 - wanted, wanted], -1) if prediction.is_binary else wanted
            brier, wanted = (probs - wanted).square().sum(-1), wanted.argmax(-1)
        else:
            brier = probs.square().sum(-1) - 2 * scores["log_prob"].exp() + 1
        scores["brier"] = brier / 2 if prediction.is_binary else brier
        scores["confidence"] = confidence
        scores["correct"] = guess == wanted.to(guess)
    else:
        lower, upper = prediction.interval(COVERAGE)
        scores["error"] = prediction.mean - targets.values
        scores["covered"] = (lower <= targets.values) & (targets.values <= upper)
    return scores


def observed_only(scores: Scores, targets: Targets) -> Scores:
    """``scores`` without the missing targets, or any row whose targets are all missing."""
    kept = {}
    for name, each in scores.items():
        seen = torch.ones_like(each, dtype=torch.bool)
        if targets.seen is not None:
            present = targets.seen
            seen = leading(
                present.reshape(*present.shape[: each.dim()], -1).any(-1), each
            ).expand_as(each)
        kept[name] = each[seen].cpu()
        if targets.weights is not None:
            kept[WEIGHT + name] = leading(targets.weights, each).expand_as(each)[seen].cpu()
    return kept


def join_scores(parts: list[Scores]) -> Scores:
    parts = [part for part in parts if part]
    if len({frozenset(part) for part in parts}) > 1:
        raise ValueError("Some batches have row weights and others do not. Give them to all.")
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]} if parts else {}


def metrics_of(scores: Scores) -> dict[str, float]:
    if not scores["log_prob"].numel():
        raise ValueError("Every target is missing, so there is nothing to score.")

    def weights(name: str) -> Tensor:
        return scores.get(WEIGHT + name, torch.ones_like(scores[name])).double()

    def mean(name: str, power: int = 1) -> Tensor:
        return (scores[name].double() ** power * weights(name)).sum() / weights(name).sum()

    metrics = {"nll": -mean("log_prob")}
    if "correct" in scores:
        confidence = scores["confidence"].double()
        excess = (confidence - scores["correct"].double()) * weights("correct")
        bins = (confidence * ECE_BINS).long().clamp_max(ECE_BINS - 1)
        ece = bins.flatten().bincount(excess.flatten()).abs().sum() / weights("correct").sum()
        metrics |= {"accuracy": mean("correct"), "ece": ece, "brier": mean("brier")}
    elif "error" in scores:
        metrics |= {"rmse": mean("error", 2).sqrt(), "coverage": mean("covered")}
    usual = ("log_prob", "confidence", "correct", "brier", "error", "covered")
    metrics |= {n: mean(n) for n in scores if n not in usual and not n.startswith(WEIGHT)}
    return {name: float(value) for name, value in metrics.items()}


def paired_log_probs(scores: list[Scores]) -> Tensor:
    """The log densities as [fits, data], for comparing fits datum by datum."""
    if len({each["log_prob"].shape for each in scores}) > 1:
        raise ValueError("The fits score different numbers of data points, so cannot be paired.")
    if WEIGHT + "log_prob" in scores[0]:
        raise ValueError("Fits are compared on rows that count alike. Leave the row weights out.")
    return torch.stack([each["log_prob"] for each in scores]).double()


def stacking_weights(log_probs: Tensor) -> Tensor:
    """argmax_w mean_i log Σ_k w_k p_ki for ``log_probs`` [K, N].

    Subtracting Σw frees the weights to be any positive numbers: they sum to 1 at the optimum.
    """
    from scipy.optimize import minimize

    densities = (log_probs.double() - log_probs.amax(0)).exp().nan_to_num(1.0)

    def loss(given: Data) -> tuple[float, Data]:
        weights = torch.from_numpy(given)
        mixed = (weights @ densities).clamp_min(1e-100)
        gradient = 1 - densities @ mixed.reciprocal() / len(mixed)
        return float(weights.sum() - mixed.log().mean()), gradient.numpy()

    count, options = len(densities), {"ftol": 1e-14, "gtol": 1e-7}
    bounds = [(1e-12, None)] * count
    best = minimize(loss, [1 / count] * count, jac=True, bounds=bounds, options=options)
    return torch.from_numpy(best.x / best.x.sum())
