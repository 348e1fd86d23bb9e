"""The regressor's likelihoods."""

import copy
from collections.abc import Callable
from functools import partial

import numpy as np
import pyro.distributions as dist
import torch
from scipy import special
from sklearn.preprocessing import StandardScaler
from torch import Tensor
from torch.distributions import Distribution
from torch.nn import functional

from .._core.tensors import Nest
from ..network import Likelihood
from .distributions import Count, Positive

Family = tuple[Callable[..., Distribution], list[Tensor]]
_FINEST, _SURPRISE, _NEVER, _SLIGHT = 1e-3, 12.0, -30.0, 0.1


class TableNoise(Likelihood):
    """Reads ``num_parts`` outputs a target, and then what ``Features`` carries past the network.

    The first output times ``unit``, plus ``centre``, is the mean on the ``link``'s scale. The
    second sets the spread, which is never below ``floor``. Calibration multiplies it by a factor,
    and ``blend``s it with the ``usual`` one, since a network overfits its spreads before its means.
    A forecast h ahead gets the variance ``walk`` · h + ``drift`` · h² too.
    """

    name, num_parts = "table", 2
    tails: tuple[float, ...] = (1.0,)
    centre: Tensor
    unit: Tensor
    floor: Tensor
    tail: Tensor
    doubt: Tensor
    blend: Tensor
    usual: Tensor
    walk: Tensor
    drift: Tensor

    def __init__(self, y: np.ndarray, exposure: np.ndarray) -> None:
        """Measure the targets [rows, targets], with exposures whose mean is 1."""
        super().__init__()
        ones = np.ones(y.shape[1])
        buffers = {
            "temperature": ones,
            "doubt": ones,
            "blend": 0 * ones,
            "usual": ones,
            "walk": 0 * ones,
            "drift": 0 * ones,
            "tail": self.tails[0] * ones,
        }
        for name, values in (buffers | self._measure(y, exposure)).items():
            self.register_buffer(name, torch.tensor(values))

    def _measure(self, y: np.ndarray, exposure: np.ndarray) -> dict[str, np.ndarray]:
        raise NotImplementedError

    def link(self, y: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        """The targets on the scale of the first output, on which effects add."""
        raise NotImplementedError

    def for_training(self) -> "TableNoise":
        """A copy in single precision, for ``standardised`` targets."""
        return copy.deepcopy(self).float()

    def standardised(self, y: np.ndarray) -> np.ndarray:
        return y

    def family(self, output: Tensor) -> Family:
        """A kind of distribution, and its arguments [..., targets] for ``output``."""
        raise NotImplementedError

    def by_target(self, output: Tensor) -> Distribution:
        """The distribution of each target, with a last dimension for them even if there is one."""
        kind, arguments = self.family(output)
        return kind(*arguments)

    def base(self, output: Tensor) -> Distribution:
        kind, arguments = self.family(output)
        return kind(*(argument.squeeze(-1) for argument in arguments))

    def log_spread(self, output: Tensor) -> Tensor:
        """The log spreads as they were trained, before any factor or floor."""
        return _softplus(output.split(len(self.unit), -1)[1]).clamp_min(1e-6).log()

    def on_new_levels(self, output: Tensor) -> Tensor:
        """Whether each row has a level that training did not see."""
        return output[..., -2 - len(self.unit)] > 0

    def _split(self, output: Tensor) -> tuple[list[Tensor], Tensor, Tensor]:
        """The parts, of which the second is the squared spread; the offset; and the variance."""
        count = len(self.unit)
        *parts, offset, variance, unknown, ahead = output.split(
            [*[count] * self.num_parts, 1, count, count, 1], -1
        )
        square = _softplus(parts[1].contiguous()).square()
        if isinstance(self.factor, Tensor):
            square = self.factor**2 * (square + self.blend * (self.usual**2 - square))
            variance = variance * self.doubt + unknown + (self.walk + self.drift * ahead) * ahead
        parts[1] = square + self.floor.square()
        return parts, offset, variance

    def nll(self, output: Tensor, y: Nest, weights: Tensor | None = None) -> Tensor:
        """The training loss, in which a very surprising row has a bounded pull.

        A row counts more by its deviation above the median, as in β-NLL (Seitzer and others, 2022).
        Otherwise a wide spread would excuse a wrong mean for good. A deviation that is ``_SLIGHT``
        beside that of the means excuses little, so precise fits end on the likelihood itself.
        """
        distribution = self(output)
        targets = self.targets(y, distribution)
        losses = targets.counted(softened(-targets.log_prob(distribution)))
        deviation = distribution.variance.detach().sqrt()
        slight = _SLIGHT * distribution.mean.detach().std(0, correction=0)
        pull = (deviation / deviation.median(0).values.maximum(slight)).clamp(1, 1e3)
        rows = (losses * pull / pull.mean(0)).reshape(len(losses), -1).sum(1)
        return (rows if weights is None else rows * weights).mean()

    def log_widening(self) -> Tensor | float:
        """The log of the factor by which the tails alone raise the standard deviation."""
        return 0.0


class RealNoise(TableNoise):
    """Trains as a normal, whose location is the mean even for skewed targets.

    It predicts as a Student t, since errors on new rows have heavier tails.
    """

    tempers, tails = "scale", (30.0, 10.0, 6.0, 4.0, 3.0)

    def _measure(self, y: np.ndarray, exposure: np.ndarray) -> dict[str, np.ndarray]:
        centre, unit = y.mean(0), y.std(0)
        unit = np.where(
            np.ptp(y, axis=0) > 0, unit, _FINEST * np.where(centre, abs(centre), _FINEST)
        )
        return {"centre": centre, "unit": unit, "floor": np.maximum(_rounding(y) / unit, _FINEST)}

    def link(self, y: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        return self.standardised(y)

    def standardised(self, y: np.ndarray) -> np.ndarray:
        return (y - self.centre.numpy()) / self.unit.numpy()

    def for_training(self) -> TableNoise:
        noise = super().for_training()
        noise.centre, noise.unit = torch.zeros_like(noise.unit), torch.ones_like(noise.unit)
        return noise

    def family(self, output: Tensor) -> Family:
        (loc, square), _, variance = self._split(output)
        if not isinstance(self.factor, Tensor):
            kind, tail = dist.Normal, []
        else:
            kind, tail, variance = dist.StudentT, [self.tail], variance * (1 - 2 / self.tail)
        arguments = [*tail, self.centre + self.unit * loc, self.unit * (square + variance).sqrt()]
        return partial(kind, validate_args=False), arguments

    def log_widening(self) -> Tensor:
        return -(1 - 2 / self.tail).log() / 2


class CountNoise(TableNoise):
    """The outputs are a log rate, its spread, and the log odds of a further zero."""

    name, num_parts = "table of counts", 3
    zero_logit: Tensor
    shift: Tensor

    def _measure(self, y: np.ndarray, exposure: np.ndarray) -> dict[str, np.ndarray]:
        ones = np.ones(y.shape[1])
        return self._measure_rate(y, exposure, ones / 2) | {
            "floor": _FINEST * ones,
            "zero_logit": np.where((y == 0).any(0), -3.0, _NEVER),
        }

    def _measure_rate(
        self, y: np.ndarray, exposure: np.ndarray, shift: np.ndarray
    ) -> dict[str, np.ndarray]:
        """``shift`` is added to a rate before its logarithm is taken."""
        mean = y.mean(0)
        unit = StandardScaler().fit(np.log(y / exposure[:, None] + shift)).scale_
        return {
            "centre": np.log(mean),
            "unit": (unit * (1 + shift / mean)).clip(max=2),
            "shift": shift,
        }

    def link(self, y: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        shift, mean = self.shift.numpy(), self.centre.exp().numpy()
        logs = np.log(y / exposure[:, None] + shift) * (1 + shift / mean)
        return (logs - logs.mean(0)) / self.unit.numpy()

    def family(self, output: Tensor) -> Family:
        (rate, square, logit), offset, variance = self._split(output)
        variance = (variance * self.unit.square()).clamp_max(4)
        mean = (self.centre + (self.unit * rate).clamp(-30, 30) + offset + variance / 2).exp()
        return self._around(mean, square, variance, self.zero_logit + logit, offset)

    def _around(
        self, mean: Tensor, square: Tensor, variance: Tensor, logit: Tensor, offset: Tensor
    ) -> Family:
        zero, square = logit.clamp(-80, 12).sigmoid(), square + (1 + square) * (variance.exp() - 1)
        return Count, [mean / (1 - zero), square.sqrt(), zero, self.tail]


class PositiveNoise(CountNoise):
    """Trains as a gamma, whose mean is right whatever the shape. Zeros are rarer with exposure."""

    name, tails = "table of positives", Positive.POWERS

    def _measure(self, y: np.ndarray, exposure: np.ndarray) -> dict[str, np.ndarray]:
        zeros = (y == 0).mean(0)
        return self._measure_rate(
            y, exposure, (zeros > 0) * y.mean(0) * np.maximum(zeros, 0.05)
        ) | {
            "floor": np.maximum(_rounding(y) / y.mean(0) * (1 - zeros), _FINEST),
            "zero_logit": special.logit(zeros).clip(_NEVER),
        }

    def _around(
        self, mean: Tensor, square: Tensor, variance: Tensor, logit: Tensor, offset: Tensor
    ) -> Family:
        zero = (logit - offset).clamp(-80, 12).sigmoid()
        power = self.tail if isinstance(self.factor, Tensor) else torch.ones_like(self.tail)
        return Positive, [mean / (1 - zero), (square + variance).sqrt(), zero, power]


NOISES = {"real": RealNoise, "count": CountNoise, "positive": PositiveNoise}


def _softplus(x: Tensor) -> Tensor:
    """log(1 + eˣ), written out in double precision, in which ONNX Runtime lacks it."""
    if x.dtype != torch.float64:
        return functional.softplus(x)
    return x.clamp_min(0) + (1 + (-x.abs()).exp()).log()


def softened(nll: Tensor) -> Tensor:
    """``nll`` [rows, ...], which grows only as a logarithm from ``_SURPRISE`` above its median."""
    limit = nll.detach().median(0).values + _SURPRISE
    return nll.minimum(limit) + _SURPRISE * ((nll - limit).relu() / _SURPRISE).log1p()


def _rounding(y: np.ndarray) -> np.ndarray:
    """The noise of rounding, for each target that has steps, as grades do; or else 0.

    Spikes on the steps would have any density.
    """
    steps = [np.diff(np.unique(column)) for column in y.T]
    return (
        np.array([np.quantile(d, 0.25) if 0 < len(d) < len(y) / 2 else 0 for d in steps]) / 12**0.5
    )
