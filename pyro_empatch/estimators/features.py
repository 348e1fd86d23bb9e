"""``Features``: from a table's numbers and levels to the network's inputs."""

import numpy as np
import pandas as pd

from .pooling import Pooled, evidence, pool
from .screening import Screen
from .table import Table

IMPUTATIONS = 16
_NORMAL_RANGE, _SOFT_LIMIT, _FAR = 3.29, 3.0, 9.0
_MOST_STRETCH = 30.0
"""A scale is at most so many median deviations, however many values are extreme."""
_MOST_FLAGGED, _WELL_FILLED, _FOLDS = 64, 10, 5
_MOST_LINEAR, _KNOTS = 50, np.linspace(0, 1, 9)[1:-1]
_FEWEST_VALUES, _MOST_REPEATED, _CLEAR = 20, 8, 5.0


class Scaler:
    """Scales numbers by their quantiles, and draws in the tails. A missing one gets a flag.

    What is constant in training is left out, so that it can never move a prediction.

    :ivar quantiles: [IMPUTATIONS, numbers], each column in an order of its own.
    """

    def __init__(self, numbers: np.ndarray) -> None:
        missing = np.isnan(numbers)
        self.flagged, self.medians = np.flatnonzero(missing.any(0)), np.median(numbers, 0)
        for column in self.flagged:
            present = numbers[~missing[:, column], column]
            self.medians[column] = np.median(present) if len(present) else 0
        filled = self._filled(numbers)
        self.kept = np.flatnonzero(np.ptp(filled, axis=0) > 0)
        levels = np.append((np.arange(IMPUTATIONS) + 0.5) / IMPUTATIONS, [0.05, 0.5, 0.95])
        quantiles = np.quantile(filled, levels, axis=0)
        self.quantiles = np.random.default_rng(0).permuted(
            quantiles[:-3, : numbers.shape[1]], axis=0
        )
        low, self.centre, high = quantiles[-3:, self.kept]
        bulk = _MOST_STRETCH * np.median(abs(quantiles[:-3, self.kept] - self.centre), 0)
        self.scale = np.minimum((high - low) / _NORMAL_RANGE, np.where(bulk > 0, bulk, np.inf))
        for column in np.flatnonzero(low == high):  # It is mostly one value.
            distances = abs(filled[:, self.kept[column]] - low[column])
            self.scale[column] = np.median(distances[distances > 0]) / 3

    def __call__(self, numbers: np.ndarray) -> np.ndarray:
        scaled = (self._filled(numbers)[:, self.kept] - self.centre) / self.scale
        scaled = _SOFT_LIMIT * np.arcsinh(scaled / _SOFT_LIMIT)
        far = abs(scaled) > _FAR
        scaled[far] = np.sign(scaled[far]) * (_FAR + np.log1p(abs(scaled[far]) - _FAR))
        return scaled

    def first_missing(self, numbers: np.ndarray) -> np.ndarray:
        """The cells that are missing in a column which never was in training."""
        missing = np.isnan(numbers)
        missing[:, self.flagged] = False
        return missing

    def _filled(self, numbers: np.ndarray) -> np.ndarray:
        missing = np.isnan(numbers)
        return np.hstack([np.where(missing, self.medians, numbers), missing[:, self.flagged]])


class Features:
    """Lays a row out as its numbers, its levels' flags and effects, and what the likelihood reads.

    That last part is the log exposure; for each target the variance of the row's unseen levels;
    the same for its numbers that are missing for the first time; and how far ahead it lies. The
    last two are left at 0 here.

    A number whose repeated values stray from a smooth curve, as days or shops' numbers do, counts
    as a column of levels too.

    :param sizes: the number of levels in each column of categories.
    :param work: the targets [rows, targets], on the scale on which effects add.
    :ivar bounded: the selected numbers that do not, like a trend, leave their range in a forecast.
    :ivar nested: for each column of levels, whether a new group brings new ones.
    """

    def __init__(
        self,
        table: Table,
        sizes: list[int],
        work: np.ndarray,
        groups: np.ndarray | None,
        times: np.ndarray | None,
    ) -> None:
        self.scaler, self.usual_exposure = Scaler(table.numbers), table.exposure.mean()
        self.screen = Screen(scaled := self.scaler(table.numbers), work)
        numbers, self.num_targets = self.screen(scaled), work.shape[1]
        covariances = abs(numbers.T @ (work - work.mean(0))).sum(1)
        self.linear = np.sort(np.argsort(-covariances, kind="stable")[:_MOST_LINEAR])
        later = np.zeros(len(work), bool) if times is None else times > np.quantile(times, 0.8)
        beyond = (numbers[later] > numbers[~later].max(0)).sum(0) > later.sum() / 2
        self.bounded = [i for i in np.flatnonzero(self.screen.selected).tolist() if not beyond[i]]
        sources = self.scaler.kept[self.screen.columns]
        repeated = [i for i in self.linear if i < len(sources) and _repeats(numbers[:, i], later)]
        self.knots = {i: np.unique(np.quantile(numbers[:, i], _KNOTS)) for i in repeated}
        left = pool(self._basis(numbers), table.codes, sizes, work, np.ones(len(work)))[1]
        value_codes = {i: np.unique(numbers[:, i], return_inverse=True)[1] for i in repeated}
        clarity = {
            i: max(evidence(value_codes[i], residuals) for residuals in left.T) for i in repeated
        }
        clearest = sorted(repeated, key=lambda i: -clarity[i])[:_MOST_REPEATED]
        raw = [sources[i] for i in clearest if clarity[i] > _CLEAR]
        self.values = {i: pd.Index(np.unique(table.numbers[:, i])) for i in raw}
        self.sizes, codes = (
            sizes + [len(distinct) for distinct in self.values.values()],
            self._codes(table),
        )
        self.nested = np.array([_is_nested(column, groups) for column in codes.T], bool)
        self.flagged = []
        for column, nested in enumerate(self.nested):
            counts = np.bincount(codes[:, column])
            most = _MOST_FLAGGED if column < len(sizes) and not nested else 0
            commonest = np.argsort(-counts, kind="stable")[:most]
            self.flagged.append(commonest[counts[commonest] >= _WELL_FILLED])

    @property
    def num_carried(self) -> int:
        return 2 + 2 * self.num_targets

    def learn(
        self, table: Table, work: np.ndarray, weights: np.ndarray, copies: np.ndarray
    ) -> tuple[list[Pooled], np.ndarray]:
        """The levels' effects on ``work``, and these rows' inputs for training.

        A row's effects come from other folds, or the network would trust them too much. A level
        with a flag keeps one effect, since the two together would reveal its fold's targets.
        """
        numbers, codes = self.screen(self.scaler(table.numbers)), self._codes(table)
        basis, weights = self._basis(numbers), weights * table.exposure
        pooled = pool(basis, codes, self.sizes, work, weights := weights / weights.mean())[0]
        effects, crossed = self._look_up(codes, pooled), np.zeros(codes.shape, bool)
        for column, flagged in enumerate(self.flagged):
            crossed[:, column] = ~np.isin(codes[:, column], flagged)
        folds = np.random.default_rng(0).permutation(copies.max() + 1)[copies] % _FOLDS
        for fold in range(_FOLDS if crossed.any() and len(np.unique(folds)) > 2 else 0):
            others = pool(basis, codes, self.sizes, work, weights * (folds != fold))[0]
            cells = crossed & (folds == fold)[:, None]
            effects[cells] = self._look_up(codes, others)[cells]
        return pooled, self._laid_out(table, numbers, codes, pooled, effects, np.float32)

    def __call__(self, table: Table, pooled: list[Pooled]) -> np.ndarray:
        numbers, codes = self.screen(self.scaler(table.numbers)), self._codes(table)
        return self._laid_out(table, numbers, codes, pooled, self._look_up(codes, pooled), float)

    def _basis(self, numbers: np.ndarray) -> np.ndarray:
        """What the hierarchical model is linear in: some numbers, and hinges of repeated ones."""
        hinges = ((numbers[:, i, None] - knots).clip(0) for i, knots in self.knots.items())
        return np.column_stack([numbers[:, self.linear], *hinges])

    def _codes(self, table: Table) -> np.ndarray:
        more = (values.get_indexer(table.numbers[:, i]) for i, values in self.values.items())
        return np.column_stack([table.codes, *more])

    def _look_up(self, codes: np.ndarray, pooled: list[Pooled]) -> np.ndarray:
        """The trust in each row's levels, and then their effects: [rows, columns, 1 + targets]."""
        effects = np.zeros((*codes.shape, 1 + self.num_targets))
        for column, own in enumerate(pooled):
            effects[:, column] = np.column_stack([own.trust, own.effects])[codes[:, column]]
        return effects

    def _laid_out(
        self,
        table: Table,
        numbers: np.ndarray,
        codes: np.ndarray,
        pooled: list[Pooled],
        effects: np.ndarray,
        dtype: type,
    ) -> np.ndarray:
        parts, variance = [numbers], np.zeros((len(numbers), self.num_targets))
        for column, (flagged, size) in enumerate(zip(self.flagged, self.sizes, strict=True)):
            own, levels, trust = pooled[column], codes[:, column, None], effects[:, column, :1]
            parts.append(np.where(levels < 0, np.float32(1 / size), levels == flagged))
            if size > 2 or len(flagged) < size:
                parts.append(2 * effects[:, column, 1:])
            if size - len(flagged) > _WELL_FILLED:
                parts.append(trust.clip(own.trust[own.trust > 0].min()))
            variance += (trust == 0) * own.variance
        offset = np.log(table.exposure / self.usual_exposure)[:, None]
        return np.concatenate([*parts, offset, variance, 0 * variance, 0 * offset], 1, dtype=dtype)


def _repeats(column: np.ndarray, later: np.ndarray) -> bool:
    """Whether a number has many values that recur, in any ``later`` rows too."""
    if not _FEWEST_VALUES < len(np.unique(column)) <= len(column) / 2:
        return False
    return not later.any() or bool(np.isin(column[later], column[~later]).mean() > 0.5)


def _is_nested(codes: np.ndarray, groups: np.ndarray | None) -> bool:
    """Whether most rows have a level that occurs in one group alone."""
    if groups is None:
        return False
    return bool((pd.Series(groups).groupby(codes).transform("nunique") == 1).mean() > 0.5)
