"""Find the few targets that are far from all others, and that no input explains."""

import numpy as np
from sklearn.tree import DecisionTreeClassifier

from .table import Table

_GAP, _SHARE, _FEWEST_ROWS = 10, 0.02, 20


def wild_rows(table: Table, y: np.ndarray) -> np.ndarray:
    """Which rows have a wild target, among ``y`` [rows, targets]."""
    wild = np.any([_beyond_a_gap(column) for column in y.T], 0)
    if wild.sum() < 3:
        return wild
    x = np.nan_to_num(np.column_stack([table.numbers, table.codes]), nan=-1e30).clip(-1e30, 1e30)
    tree = DecisionTreeClassifier(max_depth=3, min_samples_leaf=3, random_state=0).fit(x, wild)
    return wild if tree.predict(x)[wild].mean() < 0.7 else np.zeros_like(wild)


def _beyond_a_gap(column: np.ndarray) -> np.ndarray:
    """The few values that are ten times as far from the median as any of the rest."""
    distances = abs(column - np.median(column))
    ordered = np.sort(distances[distances > 0])
    if len(ordered) < _FEWEST_ROWS:
        return np.zeros(len(column), bool)
    top = ordered[-int(_SHARE * len(ordered)) - 2 :]
    return distances >= top[1:][top[1:] > _GAP * top[:-1]].min(initial=np.inf)
