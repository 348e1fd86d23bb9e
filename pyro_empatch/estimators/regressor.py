"""``EnsemblePatchRegressor``, with its likelihood."""

import math

import numpy as np
import pandas as pd
import pyro.distributions as dist
import torch
from sklearn.base import RegressorMixin
from sklearn.preprocessing import StandardScaler
from torch import Tensor
from torch.distributions import Distribution
from torch.nn import functional

from .._core.distributions import LOG_TEMPERATURES, best_on_grid
from .._core.tensors import Data
from ..network.likelihood import Likelihood
from ..prediction.predicting import sample_outputs
from .base import BATCH_SIZE, RandomState, TableEstimator
from .columns import numbers
from .rows import Rows
from .search import Found, Pair

_FREEDOMS = (3.0, 4.0, 6.0, 10.0, 30.0)
_NARROWER, _WIDER = 0.25, 1.0
_FINEST = 1e-3


class TableNoise(Likelihood):
    """A mean and a scale for each row and target. No scale is below its target's ``floor``.

    It trains as a normal, whose location is the mean even for skewed targets. It predicts as a
    Student t, since errors on new rows have heavier tails.
    """

    name, tempers = "table", "scale"
    floor: Tensor
    freedom: Tensor

    def __init__(self, floor: Tensor) -> None:
        super().__init__()
        self.register_buffer("floor", floor)
        self.register_buffer("freedom", torch.full_like(floor, _FREEDOMS[-1]))

    def _parameters_of(self, output: Tensor, factor: Tensor | float) -> tuple[Tensor, Tensor]:
        loc, raw = output.chunk(2, -1)
        return loc, ((_softplus(raw) * factor).square() + self.floor.square()).sqrt()

    def base(self, output: Tensor) -> Distribution:
        loc, scale = (each.squeeze(1) for each in self._parameters_of(output, self.factor))
        if isinstance(self.factor, Tensor):
            return dist.StudentT(self.freedom, loc, scale, validate_args=False)
        return dist.Normal(loc, scale, validate_args=False)

    def calibrate(self, outputs: Tensor, y: Tensor, weights: Tensor) -> float:
        """Set each target's factor and tails by the mixture's likelihood, and return its NLL.

        ``outputs`` are every component's, [K, rows, 2 · targets]. A prior keeps the trained
        variance, firmly from below: on few rows, narrow components that happen to hit the targets
        look good.
        """
        y, shares = y.reshape(len(y), -1), weights / weights.sum()
        grid, found = self.floor.new_tensor(LOG_TEMPERATURES)[:, None], []
        loc, scale = self._parameters_of(outputs, grid.exp()[:, None, None])
        for freedom in _FREEDOMS:
            each = dist.StudentT(freedom, loc, scale, validate_args=False).log_prob(y)
            off = grid - math.log(1 - 2 / freedom) / 2
            prior = (off / torch.where(off < 0, _NARROWER, _WIDER)).square() / 2
            nll = (
                math.log(len(outputs)) - shares @ each.logsumexp(1) + prior * shares.square().sum()
            )
            found.append([best_on_grid(column.double().numpy()) for column in nll.T])
        factors, nll = self.floor.new_tensor(found).unbind(-1)  # [tails, targets]
        lowest, index = nll.min(0)
        self.freedom = self.floor.new_tensor(_FREEDOMS)[index]
        self.temperature = factors.gather(0, index[None])[0]
        return float(lowest.mean())


def _softplus(x: Tensor) -> Tensor:
    """log(1 + eˣ), in operations that ONNX Runtime has in double precision."""
    return x.clamp_min(0) + (1 + (-x.abs()).exp()).log()


def log_scales(output: Tensor) -> Tensor:
    """The noise's log scales as they were trained, before any factor or floor."""
    return functional.softplus(output.chunk(2, -1)[1]).clamp_min(1e-6).log()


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
        x, targets = self.encode(X, y)
        return self._predict(x).log_prob(targets).numpy() - np.log(self._scaler.scale_).sum()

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

    def _head(self) -> tuple[int, TableNoise, None]:
        return 2 * self.n_outputs_, TableNoise(torch.from_numpy(self._floor).float()), None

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


def _noise(pair: Pair) -> TableNoise:
    assert isinstance(pair[0].likelihood, TableNoise)
    return pair[0].likelihood


def _rounding(column: np.ndarray) -> float:
    """The step of targets that are rounded, such as grades, or else 0.

    Their noise is at least that of the rounding. Spikes on the grades would have any density.
    """
    values = np.unique(column)
    return float(np.quantile(np.diff(values), 0.25)) if 1 < len(values) <= len(column) / 2 else 0.0
