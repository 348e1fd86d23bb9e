"""The regressor's likelihood, and its calibration."""

import math

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.nn import functional

from .._data import Data
from .._model import Likelihood
from .._predictive import Weighted

_FREEDOMS = (3.0, 4.0, 6.0, 10.0, 30.0)
_NARROWER, _WIDER = 0.25, 1.0


class Noise(Likelihood):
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
        return loc, torch.hypot(functional.softplus(raw) * factor, self.floor)

    def base(self, output: Tensor) -> Distribution:
        loc, scale = (each.squeeze(1) for each in self._parameters_of(output, self.factor))
        if isinstance(self.factor, Tensor):
            return dist.StudentT(self.freedom, loc, scale, validate_args=False)
        return dist.Normal(loc, scale, validate_args=False)

    def nll(self, output: Tensor, y: Data, weights: Tensor | None = None) -> Tensor:
        """The same as the base class's, in a third of the operations."""
        values, own = y if isinstance(y, Weighted) else (y, None)
        if weights is not None or isinstance(self.factor, Tensor) or values.isnan().any():
            return super().nll(output, y, weights)
        loc, scale = self._parameters_of(output, 1.0)
        terms = ((values.view_as(loc) - loc) / scale).square().add(scale.log(), alpha=2)
        terms = terms + math.log(2 * math.pi)
        return (terms if own is None else terms * own[:, None]).sum() / (2 * len(loc))

    def calibrate(self, outputs: Tensor, y: Tensor, weights: Tensor) -> float:
        """Set each target's factor and tails by the mixture's likelihood, and return its NLL.

        ``outputs`` are every component's, [K, rows, 2 · targets]. A prior keeps the trained
        variance, firmly from below: on few rows, narrow components that happen to hit the targets
        look good.
        """
        y, shares = y.reshape(len(y), -1), weights / weights.sum()
        freedoms = self.floor.new_tensor(_FREEDOMS)
        usual = (1 - 2 / freedoms).log().view(-1, 1, 1) / 2
        centres = usual.expand(-1, 1, y.shape[1])
        for step in (1.5, 0.5, 0.15, 0.05):
            grid = centres + step * torch.arange(-2, 3).to(centres)[:, None]  # [tails, 5, targets]
            loc, scale = self._parameters_of(outputs, grid.exp()[:, :, None, None])
            each = dist.StudentT(freedoms.view(-1, 1, 1, 1, 1), loc, scale, validate_args=False)
            nll = math.log(len(outputs)) - shares @ each.log_prob(y).logsumexp(2)
            prior = ((grid - usual) / torch.where(grid < usual, _NARROWER, _WIDER)).square() / 2
            lowest, index = (nll + prior * shares.square().sum()).min(1)
            centres = grid.gather(1, index[:, None])
        lowest, index = lowest.min(0)
        self.freedom = freedoms[index]
        self.temperature = centres[:, 0].gather(0, index[None])[0].exp()
        return float(lowest.mean())


def log_scales(output: Tensor) -> Tensor:
    """Of the noise as it was trained, before any factor or floor."""
    return functional.softplus(output.chunk(2, -1)[1]).clamp_min(1e-6).log()
