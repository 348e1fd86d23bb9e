"""Score any method from its log probabilities: clean, corrupted, and on unfamiliar inputs."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torchmetrics.functional import classification

from .corruptions import CORRUPTIONS, SEVERITIES, corrupt
from .data import Splits, batches

LogProbs = Callable[[Tensor], Tensor]
CELLS = list(itertools.product(CORRUPTIONS, SEVERITIES))


def metrics(log_probs: Tensor, y: Tensor) -> dict[str, float]:
    probs, classes = log_probs.double().softmax(1), log_probs.shape[1]
    return {
        "accuracy": float(classification.multiclass_accuracy(probs, y, classes, average="micro")),
        "nll": float(functional.nll_loss(log_probs, y)),
        "ece": float(classification.multiclass_calibration_error(probs * (1 - 1e-6), y, classes)),
        "brier": float((probs - functional.one_hot(y, classes)).square().sum(1).mean()),
    }


def run(method: LogProbs, data: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    with torch.no_grad():
        log_probs, labels = zip(*((method(x).cpu(), y) for x, y in data), strict=True)
    return torch.cat(log_probs), torch.cat(labels)


def corrupted(data: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Every image once, each under one of the 50 pairs of corruption and severity in turn."""
    for number, (x, y) in enumerate(batches(data, 5 * len(CELLS))):
        x = x.clone()
        for i, (name, level) in enumerate(CELLS[: len(x)]):
            x[i :: len(CELLS)] = corrupt(x[i :: len(CELLS)], name, level, number * len(CELLS) + i)
        yield x, y


def unfamiliar(splits: Splits) -> Iterator[tuple[Tensor, Tensor]]:
    """scikit-learn's handwritten digits, brought to the data's size."""
    from sklearn.datasets import load_digits

    count = min(len(splits.test), 1500)
    for x in (torch.tensor(load_digits().images[:count, None]).float() / 16).split(250):
        x = functional.interpolate(x, splits.size, mode="bilinear")
        yield x.expand(-1, splits.channels, -1, -1).contiguous(), torch.zeros(len(x))


def score_validation(method: LogProbs, splits: Splits) -> dict[str, float]:
    return metrics(*run(method, batches(splits.validation)))


def score_test(method: LogProbs, splits: Splits) -> dict[str, Any]:
    start = time.process_time()
    clean, y = run(method, batches(splits.test))
    seconds = time.process_time() - start
    shifted, _ = run(method, corrupted(splits.test))
    kind, severity = divmod(torch.arange(len(y)).numpy() % len(CELLS), len(SEVERITIES))
    strange, _ = run(method, unfamiliar(splits))
    entropy = torch.special.entr(torch.cat([clean, strange]).exp()).sum(1)
    is_strange = torch.arange(len(entropy)) >= len(clean)
    return {
        "clean": metrics(clean, y),
        "corrupted": metrics(shifted, y),
        "auroc": float(classification.binary_auroc(entropy / entropy.max(), is_strange)),
        "predict_seconds": seconds,
        "by_severity": [
            metrics(shifted[severity == i], y[severity == i]) for i in sorted(set(severity))
        ],
        "nll_by_corruption": {
            name: metrics(shifted[kind == i], y[kind == i])["nll"]
            for i, name in enumerate(CORRUPTIONS)
            if (kind == i).any()
        },
    }
