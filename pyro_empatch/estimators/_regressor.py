"""``EnsemblePatchRegressor``."""

import numpy as np
import pandas as pd
import torch
from sklearn.base import RegressorMixin
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from .._data import Data
from ..prediction import sample_outputs
from ._base import BATCH_SIZE, RandomState, TableEstimator
from ._columns import numbers
from ._noise import Noise, log_scales
from ._rows import Rows
from ._search import Found, Pair

_FINEST = 1e-3


class EnsemblePatchRegressor(RegressorMixin, TableEstimator):
    """A patched network for a table, which stops and calibrates by itself.

    Results are in the targets' own units. Several targets make a second dimension.

    :param num_components: the number of networks in the mixture, which share their matrices.
        By default it is 16, or 8 from 2,500 rows.
    :param width: with ``depth``, the size and the number of the hidden layers.
    :param max_steps: the longest stretch of training that is tried. By default it follows the rows.
    :ivar model_: the lifted model, of standardised targets. ``encode`` gives its arguments.
    :ivar guide_: its ``EnsemblePatchGuide``.
    :ivar n_steps_: the length of the stretch that held-out rows chose.
    """

    def predict(
        self, X: Data, return_std: bool = False
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """The predictive mean, and the standard deviation of a new target, noise included."""
        prediction = self._predict(*self.encode(X))
        mean = self._shaped(self._in_units(prediction.mean))
        spread = prediction.uncertainty.sqrt().reshape(len(mean), -1).numpy() * self._scaler.scale_
        return (mean, self._shaped(spread)) if return_std else mean

    def predict_interval(self, X: Data, prob: float = 0.9) -> np.ndarray:
        """The central interval that holds a new target with probability ``prob``: [rows, 2]."""
        if np.ndim(prob):
            raise ValueError(f"prob must be one number between 0 and 1, as in 0.9, not {prob!r}.")
        ends = self._predict(*self.encode(X)).interval(prob)
        return self._shaped(np.stack([self._in_units(end) for end in ends], -1))

    def log_prob(self, X: Data, y: Data) -> np.ndarray:
        """Each row's log predictive density, jointly over its targets."""
        x, own = self.encode(X, y)
        return self._predict(x).log_prob(own).numpy() - np.log(self._scaler.scale_).sum()

    def sample(self, X: Data, n_samples: int = 1, random_state: RandomState = None) -> np.ndarray:
        """New targets, as [rows, n_samples], like the ``sample_y`` of a Gaussian process."""
        draws = self._draws(X, n_samples, random_state).numpy()
        return self._shaped(draws * self._scaler.scale_[:, None] + self._scaler.mean_[:, None])

    def _in_units(self, values: Tensor) -> np.ndarray:
        return values.reshape(len(values), -1).numpy() * self._scaler.scale_ + self._scaler.mean_

    def _as_numbers(self, targets: pd.DataFrame) -> np.ndarray:
        return np.column_stack([numbers(column) for _, column in targets.items()])

    def _measure_targets(self, numbers: np.ndarray) -> None:
        self._scaler = StandardScaler().fit(numbers)
        steps = np.array([_rounding(column) for column in numbers.T])
        self._floor = np.maximum(steps / np.sqrt(12) / self._scaler.scale_, _FINEST)

    def _as_tensor(self, numbers: np.ndarray) -> Tensor:
        return super()._as_tensor((numbers - self._scaler.mean_) / self._scaler.scale_)

    def _head(self) -> tuple[int, Noise, None]:
        return 2 * self.n_outputs_, Noise(torch.from_numpy(self._floor).float()), None

    def _calibrate(self, pair: Pair, held: Rows) -> float:
        return _noise(pair).calibrate(_outputs(pair, held.x), held.y, held.weights)

    def _carry_over(self, found: Found) -> None:
        """Calibrate on every trial's held-out rows, and keep the size that their noise then has.

        More rows are overfitted less, so the trained noise grows although the errors do not.
        """
        outputs, held, growth = [], [], []
        for trial in found.trials:
            outputs.append(_outputs(trial.pair, trial.held.x))
            held.append(trial.held)
            x = trial.train.x[torch.randperm(len(trial.train.x))[:BATCH_SIZE]]
            before, after = (log_scales(_outputs(pair, x)) for pair in (trial.pair, found.pair))
            growth.append((after - before).mean((0, 1)))
        noise, pooled = _noise(found.pair), Rows(*map(torch.cat, zip(*held, strict=True)))
        noise.calibrate(torch.cat(outputs, 1), pooled.y, pooled.weights)
        noise.temperature /= torch.stack(growth).mean(0).exp()


def _outputs(pair: Pair, x: Tensor) -> Tensor:
    return sample_outputs(*pair, x, batch_size=BATCH_SIZE)


def _noise(pair: Pair) -> Noise:
    assert isinstance(pair[0].likelihood, Noise)
    return pair[0].likelihood


def _rounding(column: np.ndarray) -> float:
    """The step of targets that are rounded, such as grades, or else 0.

    Their noise is at least that of the rounding. Spikes on the grades would have any density.
    """
    values = np.unique(column)
    return float(np.quantile(np.diff(values), 0.25)) if 1 < len(values) <= len(column) / 2 else 0.0
