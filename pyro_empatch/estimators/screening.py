"""``Screen``: what a network is shown of a table with many numbers."""

import numpy as np
from scipy import linalg, stats
from sklearn.utils.extmath import randomized_svd

_NARROW, _MOST_CHOSEN, _MOST_AXES, _ALWAYS_KEPT = 64, 40, 24, 256
_SAMPLE, _FALSE_CHOICES, _CHORUS = 20_000, 0.2, 8


class Screen:
    """Turns many scaled ``numbers`` into those that bear on ``work``, and principal components.

    The other columns stay if there are the rows to learn from them, or if they clearly add to the
    chosen ones. Together they start only as loud as a few. A narrow table is left as it is.

    :ivar columns: the columns that stay. The components follow them.
    :ivar loud: which of the results are not turned down.
    """

    def __init__(self, numbers: np.ndarray, work: np.ndarray) -> None:
        (rows, count), self.mean = numbers.shape, numbers.mean(0)
        chosen, others, self.axes = np.ones(count, bool), np.zeros(0, int), np.zeros((count, 0))
        if count > _NARROW:
            every = rows // _SAMPLE + 1
            some = np.subtract(numbers[::every], self.mean, dtype=np.float32)
            (chosen, clear), self.axes = _forward_selection(some, work[::every]), _shared_axes(some)
            others = np.flatnonzero(~chosen) if count <= max(rows, _ALWAYS_KEPT) else clear[:rows]
        self.columns = np.union1d(np.flatnonzero(chosen), others)
        self.volumes = np.where(chosen, 1, (_CHORUS / max(len(others), _CHORUS)) ** 0.5)
        self.loud = np.append(chosen[self.columns], np.ones(self.axes.shape[1], bool))

    def __call__(self, numbers: np.ndarray) -> np.ndarray:
        """The columns that stay and the components, or one column of zeros if there are none."""
        if not len(self.loud):
            return np.zeros((len(numbers), 1))
        kept = numbers[:, self.columns] * self.volumes[self.columns]
        return np.hstack([kept, numbers @ self.axes - self.mean @ self.axes])


def _forward_selection(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A mask of the columns that explain ``y`` [rows, targets], and the runners-up, best first.

    They are chosen one after another, by their values or squares. Each must add more clearly than
    the luckiest of all would by chance. So held-out rows, which have had their say in the choice,
    hardly flatter it.
    """
    terms = np.hstack([x, np.square(x)])
    terms -= terms.mean(0)
    terms /= np.linalg.norm(terms, axis=0) + 1e-20
    least = stats.norm.isf(_FALSE_CHOICES / (2 * terms.shape[1] * y.shape[1]))
    chosen, left = np.zeros(x.shape[1], bool), (y := y - y.mean(0))
    while True:
        bounded = (left / (left.std(0) + 1e-12)).clip(-3, 3).astype(np.float32)
        scores = abs(bounded.T @ terms).reshape(-1, len(chosen)).max(0) * ~chosen
        if scores.max() < least or chosen.sum() >= min(_MOST_CHOSEN, len(x) // 8):
            return chosen, np.argsort(-scores, kind="stable")[: (scores >= least).sum()]
        chosen[scores.argmax()] = True
        basis = terms[:, np.tile(chosen, 2)]
        left = y - basis @ linalg.lstsq(basis, y, cond=1e-4)[0]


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
