"""An observed site whose rows have masks, weights or a loss of their own."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import Distribution
from torch.distributions.constraints import Constraint

from .._predictive import Targets


class Scored(TorchDistribution):
    """``predicted``, but for its ``value``, at which the rows' log-likelihoods are ``rows``."""

    arg_constraints: ClassVar[dict[str, Constraint]] = {}

    def __init__(self, predicted: Distribution, targets: Targets, rows: Tensor) -> None:
        self.predicted, self.targets, self.rows = predicted, targets, rows
        own = targets.values
        self.value = own if isinstance(own, Tensor) else rows.new_zeros(rows.shape[-1])
        super().__init__(rows.shape, self.value.shape[1:], validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "Scored":
        twin = Scored(self.predicted, self.targets, self.rows.expand(torch.Size(batch_shape)))
        twin.value = self.value
        return twin

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.predicted.sample(torch.Size(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return self.rows if value is self.value else self.predicted.log_prob(value)
