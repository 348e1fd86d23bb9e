"""Which rows to train on, with what weights, and which of them to hold out."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..network import Weighted
from .table import Table

_NUM_FOLDS, _MOST_HELD = 5, 4000
ORIGINS, _AHEAD = (0.8, 0.9, 0.7, 0.6, 0.5), 0.2
"""The shares of the rows before each origin. The first chooses the network."""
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


class Ordered(NamedTuple):
    """The numbers of the ``rows``, their ``weights``, and which are ``copies`` of each other."""

    rows: np.ndarray
    weights: np.ndarray
    copies: np.ndarray


def canonical(table: Table, y: np.ndarray, weights: np.ndarray) -> Ordered:
    """Every row, in an order that does not depend on the one that they came in.

    Copies share a number, since a held-out copy would flatter the fit. In a table so coarse that
    rows coincide by chance, none is a copy, and a whole weight stands for so many rows.
    """
    inputs = _ranks(np.column_stack([table.codes, table.numbers, table.exposure]))
    whole = _ranks(np.column_stack([inputs, y]))
    order, first = np.lexsort((weights, whole)), np.unique(whole, return_index=True)[1]
    has_one_target = (np.bincount(inputs[first])[inputs] == 1)[order]
    is_coarse = len(first) < _FEW or _fill_a_grid(table.take(first)) or has_one_target.mean() < 0.5
    weights = weights[order]
    if not is_coarse:
        own = np.where(has_one_target, whole[order], len(order) + np.arange(len(order)))
        return Ordered(order, weights, np.unique(own, return_inverse=True)[1])
    if (
        (weights % 1 == 0).all()
        and weights.sum() <= _MOST_REPEATS
        and _ranks(y).max() < max(len(first) / 2, _FEW)
    ):
        order, weights = order.repeat(weights.astype(int)), np.ones(int(weights.sum()))
    return Ordered(order, weights, np.arange(len(order)))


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
    score: np.ndarray,
    groups: np.ndarray | None,
    times: np.ndarray | None,
    copies: np.ndarray | None = None,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The rows to train on and to hold out, with each group or set of copies on one side.

    Without ``times`` there are five folds, each spread evenly over the ``score``. With them each
    trains up to one of several origins, and holds out the next fifth.
    """
    together = next(own for own in (groups, copies, np.arange(len(score))) if own is not None)
    units = np.unique(together, return_inverse=True)[1]
    sizes = np.bincount(units)
    if len(sizes) < 2:
        raise ValueError("groups has only one group, but at least one has to be held out.")
    shuffled, count = torch.randperm(len(sizes)).numpy(), min(_NUM_FOLDS, len(sizes))
    if times is not None:
        yield from _rolling_origins(times, None if groups is None else shuffled[units])
        return
    order = shuffled[(np.bincount(units, score) / sizes)[shuffled].argsort(kind="stable")]
    labels = torch.rand(len(order) // count + 1, count).argsort(1).flatten()[: len(order)].numpy()
    for fold in range(count):
        members = shuffled[np.isin(shuffled, order[labels == fold])]
        enough = sizes[members].cumsum() > _MOST_HELD
        enough[: 0 if groups is None else _MANY] = False
        held = np.isin(units, members[~enough])
        yield np.flatnonzero(~held), _thinned(np.flatnonzero(held))


def _rolling_origins(
    times: np.ndarray, units: np.ndarray | None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """With groups, the later rows of some are held out, and the others' earlier rows trained on."""
    if times.min() == times.max():
        raise ValueError("All rows have the same time, so none is latest. Use validation='random'.")
    starts = np.quantile(times, ORIGINS, method="higher").clip(times[times > times.min()].min())
    ends = np.quantile(times, np.add(ORIGINS, _AHEAD).clip(max=1), method="higher")
    for start, end in dict(zip(starts, ends, strict=True)).items():
        train, held = times < start, (start <= times) & (times <= max(start, end))
        if units is not None:
            later = np.unique(units[held])
            later = later[np.isin(later, units[train]).argsort(kind="stable")]
            chosen = np.isin(units, later[: max((units.max() + 1) // _NUM_FOLDS, 1)])
            train, held = train & ~chosen, held & chosen
        if train.any():
            yield np.flatnonzero(train), _thinned(np.flatnonzero(held))
        elif start == starts[0]:
            raise ValueError(
                "No earlier rows are left outside the latest groups. Leave out groups."
            )


def _thinned(rows: np.ndarray) -> np.ndarray:
    return rows[torch.randperm(len(rows))[:_MOST_HELD].numpy()]
