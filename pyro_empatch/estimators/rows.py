"""Which rows to train on, with what weights, and which of them to hold out."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..network import Weighted
from .table import Table

_NUM_FOLDS, _MOST_HELD = 5, 4000
_FEW, _MANY, _MOST_REPEATS = 10, 50, 100_000


class Rows(NamedTuple):
    """Encoded rows. Those of one of the ``units`` are not independent."""

    x: Tensor
    y: Tensor
    weights: Tensor
    units: Tensor

    def take(self, which: Tensor | np.ndarray) -> "Rows":
        return Rows(*(part[which] for part in self))

    @property
    def data(self) -> tuple[Tensor, Tensor | Weighted]:
        """The rows as ``fit`` takes them. The weights' mean is 1, so that they move no prior."""
        if (self.weights == self.weights[0]).all():
            return self.x, self.y
        return self.x, Weighted(self.y, self.weights / self.weights.mean())


def joined(parts: list[Rows]) -> Rows:
    return Rows(*map(torch.cat, zip(*parts, strict=True)))


def canonical(table: Table, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows and their weights, the same in whatever order or however repeated they were given.

    Copies become one row, since a held-out copy would flatter the fit. Equal rows are separate
    observations only where inputs and targets are both so coarse that rows coincide by chance.
    """
    inputs = _ranks(np.column_stack([table.codes, table.numbers, table.exposure]))
    whole = _ranks(np.column_stack([inputs, y]))
    first, totals = np.unique(whole, return_index=True)[1], np.bincount(whole, weights)
    recurring = totals[np.bincount(inputs[first])[inputs[first]] > 1].sum() / totals.sum()
    coarse = (
        _fill_a_grid(table.take(first)) if recurring < 0.2 else _ranks(y).max() < len(first) / 2
    )
    if len(first) >= _FEW and not coarse:
        return first, totals
    if (weights % 1 == 0).all():
        counts = totals.astype(int)
        counts //= np.gcd.reduce(counts) if len(first) >= _MANY else 1
        if counts.sum() <= max(len(y), _MOST_REPEATS):
            return first.repeat(counts), np.ones(counts.sum())
    order = np.lexsort((weights, whole))
    return order, weights[order]


def _fill_a_grid(table: Table) -> bool:
    """Whether these rows are a good part of all that their levels and few numbers can make."""
    cells = np.prod(table.codes.max(0) + 1.0)
    for column in table.numbers.T:
        cells *= (count := len(np.unique(column)))
        if count > 2 * _FEW or cells > _FEW * len(column):
            return False
    return True


def _ranks(values: np.ndarray) -> np.ndarray:
    """Each row's place among the distinct rows, sorted."""
    values = np.nan_to_num(values, nan=np.inf)
    order, ranks = np.lexsort(values.T[::-1]), np.zeros(len(values), int)
    ranks[order[1:]] = (values[order[1:]] != values[order[:-1]]).any(1).cumsum()
    return ranks


def folds(
    score: np.ndarray, groups: np.ndarray | None, times: np.ndarray | None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The numbers of rows to train on and to hold out, with each group on one side.

    Without ``times`` there are five folds, each spread evenly over the ``score``. With them there
    is one, which holds out the latest fifth.
    """
    units = np.unique(np.arange(len(score)) if groups is None else groups, return_inverse=True)[1]
    sizes = np.bincount(units)
    if len(sizes) < 2:
        raise ValueError("groups has only one group, but at least one has to be held out.")
    shuffled, count = torch.randperm(len(sizes)).numpy(), min(_NUM_FOLDS, len(sizes))
    if times is not None:
        yield _latest(times, None if groups is None else shuffled[units])
        return
    order = shuffled[(np.bincount(units, score) / sizes)[shuffled].argsort(kind="stable")]
    labels = torch.rand(len(order) // count + 1, count).argsort(1).flatten()[: len(order)].numpy()
    for fold in range(count):
        members = shuffled[np.isin(shuffled, order[labels == fold])]
        enough = sizes[members].cumsum() > _MOST_HELD
        enough[: 0 if groups is None else _MANY] = False
        held = np.isin(units, members[~enough])
        yield np.flatnonzero(~held), _thinned(np.flatnonzero(held))


def _latest(times: np.ndarray, units: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """With groups, the later rows of some are held out, and the others' earlier rows trained on."""
    if times.min() == times.max():
        raise ValueError("All rows have the same time, so none is latest. Use validation='random'.")
    start = max(np.quantile(times, 0.8, method="higher"), times[times > times.min()].min())
    train, held = times < start, times >= start
    if units is not None:
        later = np.unique(units[held])
        later = later[np.isin(later, units[train]).argsort(kind="stable")]
        chosen = np.isin(units, later[: max((units.max() + 1) // _NUM_FOLDS, 1)])
        train, held = train & ~chosen, held & chosen
        if not train.any():
            raise ValueError(
                "No earlier rows are left outside the latest groups. Leave out groups."
            )
    return np.flatnonzero(train), _thinned(np.flatnonzero(held))


def _thinned(rows: np.ndarray) -> np.ndarray:
    return rows[torch.randperm(len(rows))[:_MOST_HELD].numpy()]
