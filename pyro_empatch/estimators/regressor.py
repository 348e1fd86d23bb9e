"""``EnsemblePatchRegressor``."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Literal, cast

import numpy as np
import pandas as pd
import torch
from sklearn.base import RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn
from torch.nn import functional

from .._core.tensors import Data
from ..prediction import sample_outputs
from ..prediction.draws import Draws
from ..prediction.kinds import resolve
from ..training import measure_doubt
from .base import BATCH_SIZE, TableEstimator, Validation
from .calibration import Calibration
from .columns import UNSEEN, numbers
from .distributions import WithZeros, interval, quantile
from .extremes import Excess, Fitted, drawn_in
from .forecasting import persistent
from .frames import require_present
from .noise import NOISES, RealNoise, TableNoise
from .plots import Curves
from .rows import Rows, joined
from .search import Pair, Winner
from .seeding import RandomState, on_the_cpu
from .table import Table

_LAPLACE_ROWS, _FEWEST_REORDERED, _NEW_GROUPS = 512, 200, 4
_MOSTLY, _ROWS_AT_ONCE = 0.6, 2**16


class EnsemblePatchRegressor(RegressorMixin, TableEstimator):
    """A patched network for a table, which stops and calibrates by itself.

    Results are in the targets' own units. Several targets make a second dimension.

    :param num_components: the number of networks in the mixture, which share their matrices.
        By default it is 16, or 8 from 2,500 rows.
    :param distribution: ``"real"``, ``"count"`` or ``"positive"``. The last two allow many zeros.
    :param exposure: a column of ``X``, such as the days insured, to which the mean of a count or of
        a positive target is proportional.
    :param validation: hold out ``"random"`` rows, or the ``"latest"`` for a forecast.
    :param time: the column that says which are latest. By default it is the only column of dates,
        or else the rows' order.
    :param width: with ``depth``, the size and the number of the hidden layers.
    :param max_steps: the longest stretch of training that is tried. By default it follows the rows.
    :param progress: show a bar once a fit has taken ten seconds.
    :ivar model_: the lifted model, in the targets' units. ``encode`` gives its arguments.
    :ivar guide_: its ``EnsemblePatchGuide``.
    :ivar n_steps_: the length of the stretch that held-out rows chose.
    """

    _kind = "EnsemblePatchRegressor"

    def __init__(
        self,
        num_components: int | None = None,
        *,
        distribution: Literal["real", "count", "positive"] = "real",
        exposure: Hashable | None = None,
        validation: Validation = "random",
        time: Hashable | None = None,
        width: int = 96,
        depth: int = 3,
        max_steps: int | None = None,
        progress: bool = True,
        random_state: RandomState = None,
    ) -> None:
        super().__init__(
            num_components,
            validation=validation,
            time=time,
            width=width,
            depth=depth,
            max_steps=max_steps,
            progress=progress,
            random_state=random_state,
        )
        self.distribution, self.exposure = distribution, exposure

    def predict(
        self, X: Data, return_std: bool = False
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """The predictive mean, and with ``return_std`` a new target's standard deviation."""
        prediction = self._predict(*self.encode(X))
        mean, variance = self._excess.added_to(prediction.mean, prediction.uncertainty)
        if return_std:
            return self._shaped(mean), self._shaped(variance.sqrt())
        return self._shaped(mean)

    def predict_interval(self, X: Data, prob: float = 0.9) -> np.ndarray:
        """The central interval that holds a new target with probability ``prob``: [rows, 2].

        Where single values have mass, as counts do, it is the one that comes nearest to ``prob``.
        """
        if np.ndim(prob) or not 0 < prob < 1:
            raise ValueError(f"prob must be one number between 0 and 1, as in 0.9, not {prob!r}.")
        (x,) = self.encode(X)
        if isinstance(self._noise, RealNoise):
            return np.stack([self._shaped(end) for end in self._predict(x).interval(prob)], -1)
        return self._of_mixtures(x, lambda components: interval(components, prob))

    def predict_quantiles(
        self, X: Data, quantiles: float | Sequence[float] = (0.05, 0.5, 0.95)
    ) -> np.ndarray:
        """The predictive ``quantiles``, as [rows, quantiles], or as [rows] for one number."""
        levels = np.atleast_1d(quantiles).astype(float)
        if levels.ndim > 1 or not levels.size or not ((levels > 0) & (levels < 1)).all():
            raise ValueError(f"quantiles must lie between 0 and 1, not {quantiles!r}.")
        (x,) = self.encode(X)
        if isinstance(self._noise, RealNoise):
            lower, upper = self._predict(x).interval(abs(2 * levels - 1).clip(1e-15).tolist())
            ends = [(lower if level < 0.5 else upper)[i] for i, level in enumerate(levels)]
            values = np.stack([self._shaped(end) for end in ends], -1)
        else:
            values = self._of_mixtures(
                x, lambda components: [quantile(components, q) for q in levels.tolist()]
            )
        return values if np.ndim(quantiles) else values[..., 0]

    def log_prob(self, X: Data, y: Data) -> np.ndarray:
        """Each row's log predictive density, or probability of its count, over all its targets."""
        x, targets = self.encode(X, y)
        return self._predict(x).log_prob(targets).numpy()

    def sample(self, X: Data, n_samples: int = 1, random_state: RandomState = None) -> np.ndarray:
        """``n_samples`` new targets for each row, as [rows, n_samples].

        In a forecast, each draw is a path whose errors persist from one date to the next.
        """
        draws = self._draws(X, n_samples, random_state)
        return draws[:, 0] if self._is_flat else draws

    def score(self, X: Data, y: Data, sample_weight: Data = None) -> float:
        """R², with targets matched as in ``fit``."""
        check_is_fitted(self, "model_")
        return super().score(X, self._as_numbers(self._targets(X, y, sample_weight)), sample_weight)

    def _shaped(self, values: Tensor) -> np.ndarray:
        """``values`` as [rows, targets], or as [rows] if y was flat."""
        return values.reshape(-1 if self._is_flat else (len(values), -1)).numpy()

    def _of_mixtures(
        self, x: Tensor, function: Callable[[WithZeros], Sequence[Tensor]]
    ) -> np.ndarray:
        """``function`` of the components' distributions, with its results last."""
        draws, parts = Draws(resolve(self.model_, self.guide_)), []
        with on_the_cpu(), torch.no_grad():
            for rows in x.split(BATCH_SIZE):
                components = [
                    cast(WithZeros, draw.distribution) for draw in draws.conditionals((rows,))
                ]
                parts.append(function(WithZeros.stacked(components)))
        return np.stack(
            [self._shaped(torch.cat(by_batch)) for by_batch in zip(*parts, strict=True)], -1
        )

    def _sample(self, x: Tensor, count: int) -> Tensor:
        if not x[:, -1].any():
            return super()._sample(x, count)
        prediction, noise = self._predict(x), _noise_of((self.model_, self.guide_))
        shape = len(x), self.n_outputs_
        draws = prediction.sample(max(count, _FEWEST_REORDERED)).reshape(-1, *shape)
        today = self._predict(functional.pad(x[:, :-1], (0, 1)))
        lasting = (1 - today.noise / prediction.uncertainty).clamp(0, 1).reshape(shape)
        shares = lasting * (x[:, -1:] > 0)
        return persistent(draws, x[:, -1], shares, noise.walk, noise.drift)[:count]

    def _carried_variance(self, moves: Tensor) -> Tensor:
        return moves[..., : self.n_outputs_].square().mean(0)

    def _restore(self) -> None:
        self._noise = NOISES[self.distribution](np.ones((2, self.n_outputs_)), np.ones(2))

    def _check_options(self) -> None:
        super()._check_options()
        if self.distribution not in list(NOISES):
            raise ValueError(f"distribution must be in {list(NOISES)}, not {self.distribution!r}.")
        if self.exposure is not None and self.distribution == "real":
            raise ValueError("An exposure needs distribution='count' or distribution='positive'.")

    def _as_numbers(self, targets: pd.DataFrame) -> np.ndarray:
        by_target = []
        for name, column in targets.items():
            by_target.append(y := numbers(column, exact=True))
            require_present(np.isnan(y), f"The target {name!r}")
            bad = (y < 0) | ((y % 1 > 0) & (self.distribution == "count"))
            if self.distribution != "real" and bad.any():
                raise ValueError(
                    f"The target {name!r} is {y[bad][0]:g} in row {bad.argmax()}, which "
                    f"distribution={self.distribution!r} rules out. A count is a whole number from "
                    "0, 'positive' takes any number from 0, and 'real' any at all."
                )
        return np.column_stack(by_target)

    def _for_training(self, table: Table, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.distribution != "real" and not numbers.any(0).all():
            raise ValueError("A target is 0 in every row, so it has no rate to learn.")
        bulk, exposure = drawn_in(table, numbers), table.exposure / table.exposure.mean()
        if self.distribution == "real":
            _warn_if_mostly_zero(numbers, self._target_names)
        self._noise = NOISES[self.distribution](bulk, exposure)
        return self._noise.standardised(numbers), self._noise.link(bulk, exposure)

    def _head(self) -> tuple[int, TableNoise, nn.Module]:
        return self._noise.num_parts * self.n_outputs_, self._noise.for_training(), nn.Identity()

    def _calibrate(self, pair: Pair, held: Rows) -> float:
        return Calibration(_noise_of(pair), _outputs(pair, held.x), held).tune_spreads()

    def _carry_over(self, winner: Winner, *, grouped: bool) -> None:
        """Calibrate on every trial's held-out rows, and keep the size that their noise then has.

        More rows are overfitted less, so the trained noise grows although the errors do not.
        """
        noise, outputs, held, growth = _noise_of(winner.pair), [], [], []
        for trial in winner.trials:
            outputs.append(_outputs(trial.pair, trial.held.x))
            held.append(trial.held)
            x = trial.train.x[torch.randperm(len(trial.train.x))[:BATCH_SIZE]]
            before, after = (noise.log_spread(_outputs(p, x)) for p in (trial.pair, winner.pair))
            growth.append((after - before).mean((0, 1)))
        calibration = Calibration(noise, torch.cat(outputs, 1), rows := joined(held))
        calibration.tune_all()
        calibration.allow_for_few(len(rows.units.unique()) if grouped else None, len(held))
        grown = torch.stack(growth).mean(0).exp()
        noise.temperature, noise.usual = noise.temperature / grown, noise.usual * grown

    def _finish(
        self, table: Table, numbers: np.ndarray, weights: np.ndarray, groups: np.ndarray | None
    ) -> None:
        noise = _noise_of((self.model_, self.guide_))
        noise.centre, noise.unit = self._noise.centre, self._noise.unit
        x, y = map(torch.from_numpy, (self._features(table, self._pooled), numbers))
        parts = ((p.mean, p.uncertainty) for p in map(self._predict, x.split(_ROWS_AT_ONCE)))
        mean, variance = (
            torch.cat(part).reshape(y.shape).numpy() for part in zip(*parts, strict=True)
        )
        is_relative = self.distribution != "real"
        rows = Fitted(numbers, weights, mean, variance)
        self._excess, lacking = Excess.of(rows, self._target_names, is_relative)
        noise.centre = noise.centre + torch.from_numpy(
            np.log1p(lacking) if is_relative else lacking
        )
        if groups is None:
            measure_doubt(self.model_, self.guide_, (x, y.squeeze(1)), max_rows=_LAPLACE_ROWS)
        else:
            self._widen_beyond_new_groups(table, x, y.squeeze(1), groups % _NEW_GROUPS == 0)

    def _widen_beyond_new_groups(self, table: Table, x: Tensor, y: Tensor, new: np.ndarray) -> None:
        """Widen away from the data, but not for ``new`` groups, which calibration has seen to."""
        table = table.take(np.flatnonzero(new)[:: int(new.sum()) // BATCH_SIZE + 1])
        table.codes[:, self._features.nested[: table.codes.shape[1]]] = UNSEEN
        held = torch.from_numpy(self._features(table, self._pooled))
        noise = _noise_of((self.model_, self.guide_))

        def variance() -> Tensor:
            return self._predict(held).uncertainty.reshape(len(held), -1).median(0).values

        calibrated, doubt = variance(), noise.doubt
        measure_doubt(self.model_, self.guide_, (x[~new], y[~new]), held, max_rows=_LAPLACE_ROWS)
        widened, noise.doubt = variance(), doubt / 2
        per_half = (widened - variance()).clamp_min(1e-300)
        noise.doubt = doubt * (1 - ((widened - calibrated) / per_half).clamp(0, 1) / 2)

    def _curves(self, frame: pd.DataFrame) -> Curves:
        means = (
            _noise_of((self.model_, self.guide_)).by_target(self._outputs(*self.encode(frame))).mean
        )
        ends = self.predict_interval(frame).reshape(len(frame), -1, 2)
        return Curves(list(map(str, self._target_names)), means.numpy(), ends)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.distribution != "real"
        return tags


def _outputs(pair: Pair, x: Tensor) -> Tensor:
    return sample_outputs(*pair, x, batch_size=BATCH_SIZE)


def _noise_of(pair: Pair) -> TableNoise:
    assert isinstance(pair[0].likelihood, TableNoise)
    return pair[0].likelihood


def _warn_if_mostly_zero(numbers: np.ndarray, names: Sequence[Hashable]) -> None:
    for name, y in zip(names, numbers.T, strict=True):
        if (y >= 0).all() and (y == 0).mean() > _MOSTLY and len(np.unique(y)) > 2:
            better = "positive" if (y % 1).any() else "count"
            warnings.warn(
                f"The target {name!r} is mostly 0 and never negative, which a symmetric noise "
                f"describes badly. Pass distribution={better!r}.",
                stacklevel=6,
            )
