"""Which rows to train on, with what weights, and which of them to hold out."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from .._core.targets import Weighted
from .._core.tensors import Data

_NUM_FOLDS, _MOST_HELD = 5, 4000
_FEW, _MOST_REPEATS = 10, 100_000


class Rows(NamedTuple):
    x: Tensor
    y: Tensor
    weights: Tensor

    def take(self, which: Tensor) -> "Rows":
        return Rows(*(part[which] for part in self))

    @property
    def data(self) -> tuple[Tensor, Tensor | Weighted]:
        """The rows as ``fit`` takes them.

        As ``fit`` takes them. The weights' mean is 1, so their scale does not move the prior.
        """
        if (self.weights == self.weights[0]).all():
            return self.x, self.y
        return self.x, Weighted(self.y, self.weights / self.weights.mean())


def read_weights(given: Data, rows: int) -> np.ndarray:
    weights = np.asarray(1.0 if given is None else given, dtype=np.float64)
    weights = np.full(rows, weights) if weights.ndim == 0 else weights
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight has shape {weights.shape}, but X has {rows} rows.")
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError("sample_weight must be finite and not negative.")
    if not weights.any():
        raise ValueError("sample_weight must not all be zero.")
    return weights


def canonical(
    frame: pd.DataFrame, y: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Rows and their weights, the same in whatever order or however repeated they were given.

    Copies become one row, since a held-out copy would flatter the fit. Equal rows are separate
    observations only where inputs and targets are both so coarse that rows coincide by chance.
    """
    inputs = _ranks(frame)
    whole = _ranks(pd.DataFrame(np.column_stack([inputs, y])))
    first, totals = np.unique(whole, return_index=True)[1], np.bincount(whole, weights)
    recur = inputs.max() + 1 < 0.9 * len(first) and len(np.unique(y, axis=0)) <= len(first) / 2
    if len(first) >= _FEW and not recur:
        return first, totals
    if (weights % 1 == 0).all() and totals.sum() <= max(len(y), _MOST_REPEATS):
        return first.repeat(totals.astype(int)), np.ones(int(totals.sum()))
    order = np.lexsort((weights, whole))
    return order, weights[order]


def _ranks(frame: pd.DataFrame) -> np.ndarray:
    """Each row's place among the distinct rows, sorted."""
    return frame.groupby(list(frame), dropna=False).ngroup().to_numpy()


def folds(rows: Rows) -> Iterator[tuple[Rows, Rows]]:
    """Rows to train on and to hold out. Each fifth is spread evenly over the first target."""
    count, order = min(_NUM_FOLDS, len(rows.y)), torch.randperm(len(rows.y))
    order = order[rows.y[order].reshape(len(order), -1)[:, 0].argsort(stable=True)]
    labels = torch.rand(len(order) // count + 1, count).argsort(1).flatten()[: len(order)]
    for fold in range(count):
        members, held = order[labels == fold], torch.zeros(len(order), dtype=torch.bool)
        held[members[torch.randperm(len(members))[:_MOST_HELD]]] = True
        yield rows.take(~held), rows.take(held)
