"""What extreme targets add to the mean and the variance, beyond a fit that they barely pull."""

import warnings
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from sklearn.tree import DecisionTreeRegressor
from torch import Tensor

from .table import Table

_CLEAR, _EXTREME = 3.0, 20.0
"""A shortfall of the means counts from so many standard errors, and an extreme row from so many."""
_TAIL, _BULK_RANGES, _FEWEST_ALIKE = 0.025, 3.0, 5


def drawn_in(table: Table, y: np.ndarray) -> np.ndarray:
    """The targets [rows, targets] within a few ranges of their bulk, to measure their units by.

    The bulk takes in any extreme values that the inputs explain, as a small tree finds them.
    """
    low, high = np.quantile(y, [_TAIL, 1 - _TAIL], axis=0)
    reach = np.where(high > low, _BULK_RANGES * (high - low), np.inf)
    if ((low - reach <= y) & (y <= high + reach)).all():
        return y
    x = np.nan_to_num(np.column_stack([table.numbers, table.codes]), nan=-1e30).clip(-1e30, 1e30)
    tree = DecisionTreeRegressor(max_depth=3, min_samples_leaf=_FEWEST_ALIKE, random_state=0)
    leaves = tree.fit(x, (y > high + reach) * 1.0 - (y < low - reach)).apply(x)
    medians = np.array([np.median(y[leaves == leaf], 0) for leaf in np.unique(leaves)])
    return y.clip(np.minimum(low, medians.min(0)) - reach, np.maximum(high, medians.max(0)) + reach)


class Fitted(NamedTuple):
    """The training rows' targets [rows, targets] and weights, and their predicted moments."""

    y: np.ndarray
    weights: np.ndarray
    mean: np.ndarray
    variance: np.ndarray


class Excess(NamedTuple):
    """What each target's extreme values add on average: in proportion, if ``is_relative``."""

    mean: np.ndarray
    variance: np.ndarray
    is_relative: bool

    @classmethod
    def of(
        cls, rows: Fitted, names: Sequence[Hashable], is_relative: bool
    ) -> tuple["Excess", np.ndarray]:
        """The excess, and what the means clearly lack besides, in the same terms."""
        y, weights, mean, variance = rows
        shares, errors = weights / weights.sum(), y - mean
        is_clear = (shares @ errors) ** 2 > _CLEAR**2 * (shares**2 @ variance)
        extreme = errors * (errors**2 > _EXTREME**2 * variance) * is_clear
        for target in np.flatnonzero(extreme.any(0)).tolist():
            values = y[extreme[:, target] != 0, target]
            warnings.warn(
                f"The target {names[target]!r} has {len(values)} extreme value(s) that no input "
                f"explains, such as {values[0]:g}. They move the means of predict, by "
                f"{shares @ extreme[:, target]:.3g} on average, and no interval. Correct any that "
                "are mistakes.",
                stacklevel=5,
            )
        rest = is_clear * (shares @ (errors - extreme))
        unit, square = (shares @ mean, shares @ mean**2) if is_relative else (1, 1)
        growth = 1 + rest / unit if is_relative else 1
        more = shares @ extreme / (unit * growth), shares @ extreme**2 / (square * growth**2)
        return cls(*more, is_relative), rest / unit

    def added_to(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        unit = mean if self.is_relative else 1
        more_mean, more_variance = torch.from_numpy(self.mean), torch.from_numpy(self.variance)
        return mean + unit * more_mean, variance + unit**2 * more_variance
