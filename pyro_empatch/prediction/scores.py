"""The few numbers a datum from which every metric follows, and the metrics."""

import torch
from torch import Tensor

from .._core.targets import Targets, leading

ECE_BINS = 15

Scores = dict[str, Tensor]
"""Flat, on the CPU. Under ``WEIGHT + name`` are the weights of ``name``, if rows have any."""
WEIGHT = "weight of "


def observed_only(scores: Scores, targets: Targets) -> Scores:
    """``scores`` without the missing targets, or any row whose targets are all missing."""
    kept = {}
    for name, values in scores.items():
        seen = torch.ones_like(values, dtype=torch.bool)
        if targets.seen is not None:
            present = targets.seen
            seen = leading(
                present.reshape(*present.shape[: values.dim()], -1).any(-1), values
            ).expand_as(values)
        kept[name] = values[seen].cpu()
        if targets.weights is not None:
            kept[WEIGHT + name] = leading(targets.weights, values).expand_as(values)[seen].cpu()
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
    if len({of_fit["log_prob"].shape for of_fit in scores}) > 1:
        raise ValueError("The fits score different numbers of data points, so cannot be paired.")
    if WEIGHT + "log_prob" in scores[0]:
        raise ValueError("Fits are compared on rows that count alike. Leave the row weights out.")
    return torch.stack([of_fit["log_prob"] for of_fit in scores]).double()
