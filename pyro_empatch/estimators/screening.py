"""``Screen``: what a network is shown of a table with many numbers."""

import numpy as np
from scipy import linalg, stats
from sklearn.utils.extmath import randomized_svd

_NARROW, _MOST_SELECTED, _MOST_CHOSEN, _MOST_AXES, _ALWAYS_KEPT = 64, 40, 1000, 24, 256
_SAMPLE, _FALSE_CHOICES, _UNSELECTED_INPUTS = 20_000, 0.2, 8


class Screen:
    """Turns many scaled ``numbers`` into those that bear on ``work``, and principal components.

    The other columns stay if there are the rows to learn from them, or if they clearly add to the
    chosen ones. Their input scale makes them together as large as a few. A narrow table is left as
    it is.

    :ivar columns: the columns that stay. The components follow them.
    :ivar selected: which of the results keep an input scale of 1.
    """

    def __init__(self, numbers: np.ndarray, work: np.ndarray) -> None:
        (rows, count), self.mean = numbers.shape, numbers.mean(0)
        selected = self.columns = np.arange(count)
        self.axes = np.zeros((count, 0))
        if count > _NARROW:
            every, all_stay = rows // _SAMPLE + 1, count <= max(rows, _ALWAYS_KEPT)
            some = np.subtract(numbers[::every], self.mean, dtype=np.float32)
            most = min(_MOST_SELECTED if all_stay else _MOST_CHOSEN, len(some) // 8)
            chosen, self.axes = _forward_selection(some, work[::every], most), _shared_axes(some)
            selected, self.columns = (
                chosen[:_MOST_SELECTED],
                self.columns if all_stay else np.sort(chosen),
            )
        is_selected = np.isin(self.columns, selected)
        self.input_scales = np.where(
            is_selected,
            1,
            (_UNSELECTED_INPUTS / max((~is_selected).sum(), _UNSELECTED_INPUTS)) ** 0.5,
        )
        self.selected = np.append(is_selected, np.ones(self.axes.shape[1], bool))

    def __call__(self, numbers: np.ndarray) -> np.ndarray:
        """The columns that stay and the components, or one column of zeros if there are none."""
        if not len(self.selected):
            return np.zeros((len(numbers), 1))
        kept = numbers[:, self.columns] * self.input_scales
        return np.hstack([kept, numbers @ self.axes - self.mean @ self.axes])


def _forward_selection(x: np.ndarray, y: np.ndarray, most: int) -> np.ndarray:
    """Up to ``most`` columns whose values or squares explain ``y`` [rows, targets], best first.

    The first few are chosen one at a time, and the rest many at once. Each must add more clearly
    than the luckiest of all would by chance. So held-out rows, which have had their say in the
    choice, hardly flatter it.
    """
    terms = np.hstack([x, np.square(x)])
    terms -= terms.mean(0)
    terms /= np.linalg.norm(terms, axis=0) + 1e-20
    least = stats.norm.isf(_FALSE_CHOICES / (2 * terms.shape[1] * y.shape[1]))
    chosen, left = np.zeros(0, int), (y := y - y.mean(0))
    while len(chosen) < most:
        bounded = (left / (left.std(0) + 1e-12)).clip(-3, 3).astype(np.float32)
        scores = abs(bounded.T @ terms).reshape(-1, x.shape[1]).max(0)
        scores[chosen] = 0
        if not (clear := (scores >= least).sum()):
            break
        best = np.argsort(-scores, kind="stable")[: 1 if len(chosen) < _MOST_SELECTED else clear]
        chosen = np.append(chosen, best)[:most]
        basis = terms[:, np.append(chosen, chosen + x.shape[1])]
        left = y - basis @ linalg.lstsq(basis, y, cond=1e-4)[0]
    return chosen


def _shared_axes(x: np.ndarray) -> np.ndarray:
    """The leading principal axes [columns, axes], scaled to give components a variance of 1.

    They are as many as, when found on half of the rows, stand out in the other half too.
    """
    most = min(_MOST_AXES, len(x) // 8)
    if not most:
        return np.zeros((x.shape[1], 0))
    first, second = x[::2], x[1::2]
    _, roots, axes = randomized_svd(first, most, random_state=0)
    held = np.square(second @ axes.T).mean(0)
    rest = (np.square(second).sum(1).mean() - held.cumsum()) / (x.shape[1] - most)
    clear = (held > 2 * rest) & (held > roots**2 / len(first) / 3) & (roots > 1e-3 * roots[0])
    _, roots, axes = randomized_svd(x, most, random_state=0)
    return (axes[: clear.sum()].T / roots[: clear.sum()]).astype(float) * len(x) ** 0.5
