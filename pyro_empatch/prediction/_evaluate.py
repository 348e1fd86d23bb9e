"""``evaluate``: scores on data with targets."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._data.batches import Batches, Shard
from .._data.processes import from_each_process, join_processes, shared_seed
from ..network._calling import Model, placement_of
from ._draws import Draws
from ._predict import held_out_batches, predict_batch, require_targets
from ._result import ClassPrediction, Prediction
from ._running import predicting

ECE_BINS = 15
COVERAGE = 0.9

Scores = dict[str, Tensor]


def evaluate(
    model: Model,
    guide: Any,
    data: Any,
    *,
    num_samples: int | None = None,
    batch_size: int | None = None,
    site: str | None = None,
    distributed: bool = True,
) -> dict[str, float]:
    """Score the prediction that ``predict`` would make, a batch at a time.

    Returns ``nll`` per datum; for classes also ``accuracy``, ``ece`` (top label, 15 bins) and
    ``brier``; otherwise also ``rmse`` and the ``coverage`` of the central 90% interval.

    :param distributed: under ``torchrun``, share the data between the processes, which must all
        make this call. Each example counts once, and every process gets the result.
    """
    shard = join_processes(distributed, placement_of(model).device)
    draws = Draws(model, guide, num_samples, shared_seed(shard))
    batches = held_out_batches(model, data, batch_size, shard)
    if getattr(batches, "batch_size", 0) is None:
        shard = Shard()  # The data cannot be split, so each process scores them all.
    return summarise(join_scores(from_each_process(score([draws], batches, site)[0], shard)))


def score(sources: Sequence[Draws], batches: Batches, site: str | None = None) -> list[Scores]:
    """For each source of draws, the few numbers a datum from which every metric follows.

    The data are read once, so the rows line up even if a loader shuffles them.
    """
    parts: list[list[Scores]] = [[] for _ in sources]
    for batch in batches.epoch():
        for draws, own in zip(sources, parts, strict=True):
            with predicting(draws.model, draws.guide):
                prediction, y = predict_batch(draws, batch.args, site)
                own.append(score_prediction(prediction, require_targets(y)))
    return [join_scores(own) for own in parts]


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
    return {name: value.flatten().cpu() for name, value in scores.items()}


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
    return {name: float(value) for name, value in metrics.items()}
