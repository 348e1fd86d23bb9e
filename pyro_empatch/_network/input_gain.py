"""A layer that gives tabular networks something cheap to patch."""

import torch
from torch import Tensor, nn


class InputGain(nn.Module):
    """Multiply each feature by a learned gain that starts at 1.

    Put it first in a network without normalisation layers. It is part of the default patch.
    """

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(num_features))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight

    def extra_repr(self) -> str:
        return str(len(self.weight))
